"""Writes an export: a copied or merged Hugging Face folder, or another format, with its card."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path

import torch

from areno.internal import (
    Source,
    checkpoint_of,
    export_copy,
    export_merged,
    find_model,
    installed,
    named_checkpoint,
    output_path,
    refuse_taken,
    scratch_in,
    stop_at_end_of_turn,
)
from areno.plugin import ArenoError, staged, write_file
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
        names = _merge(name, adapter, output, options, say)
        _replace_card(output / CARD_FILE, card, say)
    else:
        with _new_output(output) as stage:
            dtype = getattr(torch, options.dtype) if options.dtype else None
            export_copy(adapter or Source(model), stage, dtype, say)
            (stage / CARD_FILE).write_bytes(card)
            names = _files_in(stage)
    return {**{each: output / each for each in names}, CARD_FILE: card}


def _refuse_idle_options(name: str, adapter: Path | None, options: ExportOptions) -> None:
    merges = adapter and (options.merge or options.kind != "hf")
    if not adapter and options.merge:
        raise ArenoError(f"{name} is not a LoRA adapter, so there is nothing to merge.")
    if not merges and (options.ckpt or options.quantize or (adapter and options.dtype)):
        raise ArenoError("--ckpt, --quantize and an adapter's --dtype are for --merge.")
    if options.quantize in ("int8", "int4"):
        raise ArenoError(f"A merge cannot be into {options.quantize} weights. Drop --quantize.")
    if options.kind == "hf" and options.outtype:
        raise ArenoError("--outtype is for another --format. Use --dtype.")
    if options.kind != "hf" and options.dtype and not adapter:
        raise ArenoError(f"With --format {options.kind}, use --outtype and not --dtype.")


def _merge(name: str, adapter: Path, folder: Path, options: ExportOptions, say: Say) -> list[str]:
    dtype = getattr(torch, options.dtype or "float32")
    base, names = export_merged(adapter, folder, options.ckpt, options.quantize, dtype)
    say(f"Merged {name} into {base}.")
    return names


def _replace_card(path: Path, card: bytes, say: Say) -> None:
    if path.is_symlink() or (path.exists() and not is_unedited(path.read_bytes())):
        say(f"{path} is yours, and is left as it is.")
    else:
        write_file(path, card, overwrite=True)


def _files_in(folder: Path) -> list[str]:
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())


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
            return {each: output / each for each in _files_in(stage)}
        (stage / main).rename(draft)
        beside = {each: output.with_suffix(f".{each}") for each in _files_in(stage)}
        for place in beside.values():
            refuse_taken(place)
        for each, place in beside.items():
            write_file(place, (stage / each).read_bytes())
        return {main: output, **beside}


def _new_output(output: Path) -> AbstractContextManager[Path]:
    output.parent.mkdir(parents=True, exist_ok=True)
    return staged(output)
