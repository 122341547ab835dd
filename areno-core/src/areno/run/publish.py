"""`areno export` writes a model for use elsewhere, with its card, and can upload it."""

import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch

from areno.base.device import HOST, Placement
from areno.base.errors import ArenoError
from areno.base.plugins.registry import installed
from areno.base.records import checkpoint_of, named_checkpoint, refuse_inside_run
from areno.checkpoint.build import load_model
from areno.checkpoint.chat import stop_at_end_of_turn
from areno.checkpoint.export import export_model
from areno.checkpoint.lookup import find_model
from areno.checkpoint.merge import export_merged
from areno.checkpoint.source import INDEX_FILE, Source
from areno.run.model_card import CARD_FILE, model_card

Say = Callable[[str], None]


@dataclass(frozen=True)
class ExportOptions:
    kind: str
    merge: bool
    ckpt: str | None
    quantize: str | None
    dtype: str | None
    outtype: str | None


def export(name: str, output: Path, options: ExportOptions, say: Say) -> dict[str, Path]:
    """Returns the files that were written, by the name that each has in a repository."""
    local = Path(name).expanduser()
    if (checkpoint := checkpoint_of(local)) != local:
        say(f"Exporting {named_checkpoint(checkpoint)}")
    if options.ckpt and checkpoint == local:  # the adapter need not name its base
        model, adapter = options.ckpt, local if local.exists() else find_model(name)[1]
    else:
        model, adapter = find_model(name)
    _refuse_idle_options(name, adapter, options)
    card = model_card(
        adapter or Path(model).expanduser(),
        output,
        is_adapter=bool(adapter) and not options.merge and options.kind == "hf",
    )
    if options.kind != "hf":
        return _in_another_format(name, model, adapter, output, options, card, say)
    if adapter and options.merge:
        _merge(name, adapter, output, options, say)
    else:
        with _new_folder(output) as stage:
            _copy_adapter(adapter, stage) if adapter else _copy_model(
                Source(model), stage, options.dtype
            )
    if not (output / CARD_FILE).exists():  # a merge may replace an earlier one, whose card stays
        (output / CARD_FILE).write_text(card, encoding="utf-8")
    return {
        path.relative_to(output).as_posix(): path for path in output.rglob("*") if path.is_file()
    }


def push(files: dict[str, Path], repository: str) -> str:
    from huggingface_hub import CommitOperationAdd, HfApi

    try:
        api = HfApi()
        made = api.create_repo(repository, private=True, exist_ok=True)
        additions = [CommitOperationAdd(name, path) for name, path in sorted(files.items())]
        api.create_commit(made.repo_id, additions, commit_message="Upload the model")
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        raise ArenoError(
            f"The export is saved, but {repository} did not take it: {cause}\nCheck `hf auth "
            "login`, and send it with `hf upload`."
        ) from error
    return str(made)


def _refuse_idle_options(name: str, adapter: Path | None, options: ExportOptions) -> None:
    merges = adapter and (options.merge or options.kind != "hf")
    if not adapter and options.merge:
        raise ArenoError(f"{name} is not a LoRA adapter, so there is nothing to merge.")
    if not merges and (options.ckpt or options.quantize or (adapter and options.dtype)):
        raise ArenoError("--ckpt, --quantize and an adapter's --dtype are for --merge.")
    if options.kind == "hf" and options.outtype:
        raise ArenoError("--outtype is for another --format. Use --dtype.")
    if options.kind != "hf" and options.dtype and not adapter:
        raise ArenoError(f"With --format {options.kind}, use --outtype and not --dtype.")


def _merge(name: str, adapter: Path, folder: Path, options: ExportOptions, say: Say) -> None:
    dtype = getattr(torch, options.dtype or "float32")
    base = export_merged(adapter, folder, options.ckpt, options.quantize, dtype)
    say(f"Merged {name} into {base}.")


def _copy_adapter(adapter: Path, stage: Path) -> None:
    stage.mkdir()
    for path in adapter.glob("[!.]*"):
        if path.is_file() and path.suffix not in (".pt", ".pth", ".bin"):  # another trainer's state
            shutil.copyfile(path, stage / path.name)


def _copy_model(source: Source, stage: Path, dtype: str | None) -> None:
    if dtype:
        model = load_model(source, placement=Placement(HOST, getattr(torch, dtype)))
        export_model(model, source, stage)
        return
    stage.mkdir()
    for path in (*source.weight_files, *source.folder.glob(INDEX_FILE)):
        shutil.copyfile(path, stage / path.name)
    for path, content in source.side_files.items():
        (stage / path).parent.mkdir(exist_ok=True)
        (stage / path).write_bytes(content)


def _in_another_format(
    name: str,
    model: str,
    adapter: Path | None,
    output: Path,
    options: ExportOptions,
    card: str,
    say: Say,
) -> dict[str, Path]:
    """`output` is a folder, unless it ends like the format. Its other files then lie beside it."""
    writer = installed().load("export_formats", options.kind)(
        Source(options.ckpt or model), options.outtype
    )
    is_file = output.suffix == f".{options.kind}"
    main = output.name if is_file else f"model.{options.kind}"
    with _scratch_beside(output) if is_file else _new_folder(output) as stage:
        stage.mkdir()
        if adapter:
            _merge(name, adapter, stage.with_name("merged"), options, say)
        source = Source(stage.with_name("merged") if adapter else model)
        stop_at_end_of_turn(source)
        writer.write(source, stage / main, say)
        (stage / CARD_FILE).write_text(card, encoding="utf-8")
        names = [path.name for path in stage.iterdir()]
        if not is_file:
            return {each: output / each for each in names}
        places = {
            each: output if each == main else output.with_suffix(f".{each}") for each in names
        }
        for place in places.values():
            _refuse_if_taken(place)
        return {each: (stage / each).replace(place) for each, place in places.items()}


@contextmanager
def _new_folder(folder: Path) -> Iterator[Path]:
    """Yields a path for the caller to make a folder at, which then becomes `folder` in one move."""
    with _scratch_beside(folder) as stage:
        yield stage
        stage.replace(folder.resolve())


@contextmanager
def _scratch_beside(output: Path) -> Iterator[Path]:
    _refuse_if_taken(output)
    (parent := output.resolve().parent).mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{output.name}.", dir=parent) as scratch:
        yield Path(scratch, "export")


def _refuse_if_taken(path: Path) -> None:
    refuse_inside_run(path)
    if path.exists() and (path.is_file() or any(path.iterdir())):
        raise ArenoError(f"{path} exists, and an export overwrites nothing. Choose another name.")
