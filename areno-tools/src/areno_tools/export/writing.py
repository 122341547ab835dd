"""`areno export` writes a model for use elsewhere, with its card, and can upload it."""

import shutil
import tempfile
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path

import torch

from areno.base.errors import ArenoError
from areno.base.files import refuse_taken, scratch_in, staged, write_file
from areno.base.records import checkpoint_of, named_checkpoint
from areno.checkpoint.build import load_model
from areno.checkpoint.chat import stop_at_end_of_turn
from areno.checkpoint.export import export_model, files_in, output_path
from areno.checkpoint.model_files import is_inside, is_loaded, is_weights_file, side_paths
from areno.checkpoint.source import ADAPTER_FILE, INDEX_FILE, STAMP_FILE, Source, read_json
from areno.hardware.device import HOST, Placement
from areno.lora.export import export_merged
from areno.lora.lookup import find_model
from areno.lora.plan import WEIGHTS_FILE
from areno.plugins.registry import installed
from areno_tools.export.card import CARD_FILE, is_unedited, model_card

Say = Callable[[str], None]


@dataclass(frozen=True)
class ExportOptions:
    kind: str
    merge: bool
    ckpt: str | None
    quantize: str | None
    dtype: str | None
    outtype: str | None


def export(name: str, output: Path, options: ExportOptions, say: Say) -> Mapping[str, Path | bytes]:
    """Returns this export's files and its card, by the name that each has in a repository."""
    output = output_path(output)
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
        names = read_json(output / STAMP_FILE)["files"]
        _replace_card(output / CARD_FILE, card, say)
    else:
        with _new_output(output) as stage:
            if adapter:
                _copy(adapter, [adapter / ADAPTER_FILE, adapter / WEIGHTS_FILE], stage, say)
            else:
                _copy_model(Source(model), stage, options.dtype, say)
            (stage / CARD_FILE).write_bytes(card)
            names = files_in(stage)
    return {**{each: output / each for each in names}, CARD_FILE: card}


def push(files: Mapping[str, Path | bytes], repository: str, say: Say) -> str:
    """Uploads `files` in one commit, which also deletes what would load in their place."""
    from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi

    try:
        api = HfApi()
        made = api.create_repo(repository, private=True, exist_ok=True)
        present, names = {*api.list_repo_files(made.repo_id)}, {*files}
        if CARD_FILE in present:
            with tempfile.TemporaryDirectory() as cache:
                card = api.hf_hub_download(made.repo_id, CARD_FILE, cache_dir=cache)
                if not is_unedited(Path(card).read_bytes()):
                    names.remove(CARD_FILE)
                    say(f"The {CARD_FILE} of {repository} is yours, and is left as it is.")
        is_folder = any(map(is_weights_file, names))  # a single-file format conflicts with nothing
        left = sorted(present - names) if is_folder else []
        stale = [name for name in left if is_loaded(name) or name == STAMP_FILE]
        changes: list[CommitOperationAdd | CommitOperationDelete] = [
            *(CommitOperationAdd(name, files[name]) for name in sorted(names)),
            *map(CommitOperationDelete, stale),
        ]
        api.create_commit(made.repo_id, changes, commit_message="Upload the model")
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        raise ArenoError(
            f"The export is saved, but {repository} did not take it: {cause}\nCheck `hf auth "
            "login`, and send the model's files with `hf upload`."
        ) from error
    if stale:
        say(f"Removed the earlier model's {', '.join(stale)} from {repository}.")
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


def _replace_card(path: Path, card: bytes, say: Say) -> None:
    if path.is_symlink() or (path.exists() and not is_unedited(path.read_bytes())):
        say(f"{path} is yours, and is left as it is.")
    else:
        write_file(path, card, overwrite=True)


def _copy_model(source: Source, stage: Path, dtype: str | None, say: Say) -> None:
    if dtype:
        model = load_model(source, placement=Placement(HOST, getattr(torch, dtype)))
        export_model(model, source, stage)
        return
    folder, weights = source.folder, source.weight_files
    index = [] if (folder / "model.safetensors").is_file() else [folder / INDEX_FILE]
    _copy(folder, [folder / "config.json", *weights, *index], stage, say)


def _copy(folder: Path, needed: list[Path], stage: Path, say: Say) -> None:
    """Copies the `needed` files and the side files, but nothing from outside `folder`."""
    stamp = folder.glob(STAMP_FILE) if folder / ADAPTER_FILE in needed else ()
    for path in dict.fromkeys((*needed, *side_paths(folder), *stamp)):
        if is_inside(path, folder):
            (copy := stage / path.relative_to(folder)).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, copy)
        elif path in needed:
            raise ArenoError(f"{path} leads out of its folder. Export a copy made with `cp -rL`.")
        else:
            say(f"{path} links out of its folder, and is left out.")


def _in_another_format(
    name: str,
    model: str,
    adapter: Path | None,
    output: Path,
    options: ExportOptions,
    card: bytes,
    say: Say,
) -> dict[str, Path]:
    """`output` is a folder, unless it ends like the format. Its other files then lie beside it."""
    writer = installed().load("export_formats", options.kind)(
        Source(options.ckpt or model), options.outtype
    )
    is_file = output.suffix == f".{options.kind}"
    main = output.name if is_file else f"model.{options.kind}"
    with _new_output(output) as draft, scratch_in(draft.parent) as scratch:
        (stage := scratch / "export" if is_file else draft).mkdir()
        if adapter:
            _merge(name, adapter, scratch / "merged", options, say)
        source = Source(scratch / "merged" if adapter else model)
        stop_at_end_of_turn(source)
        writer.write(source, stage / main, say)
        (stage / CARD_FILE).write_bytes(card)
        if not is_file:
            return {each: output / each for each in files_in(stage)}
        (stage / main).rename(draft)
        beside = {each: output.with_suffix(f".{each}") for each in files_in(stage)}
        for place in beside.values():
            refuse_taken(place)
        for each, place in beside.items():
            write_file(place, (stage / each).read_bytes())
        return {main: output, **beside}


def _new_output(output: Path) -> AbstractContextManager[Path]:
    output.parent.mkdir(parents=True, exist_ok=True)
    return staged(output)
