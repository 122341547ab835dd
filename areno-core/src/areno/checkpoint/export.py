"""Saves a model to a folder that `transformers` loads as it is."""

import json
import shutil
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Set
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import split_torch_state_dict_into_shards
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from areno.base.errors import ArenoError
from areno.base.files import scratch_in, staged
from areno.base.records import FORMAT_VERSION, refuse_inside_run
from areno.checkpoint.model_files import is_loaded, is_weights_file
from areno.checkpoint.source import ADAPTER_FILE, INDEX_FILE, STAMP_FILE, Source, read_json
from areno.checkpoint.weights import stored_tensors
from areno.nn.model import Model

_LARGEST_FILE, _SMALLEST_FILE = 5 * 10**9, 1 << 28


def is_writer(model: Model) -> bool:
    """Returns whether this rank writes the files, of the ranks that hold one copy of `model`."""
    return not (model.tp.rank or model.weight_sharding.group.rank)


def export_model(
    model: Model,
    source: Source,
    folder: Path,
    shard_size: str | None = None,
    is_merge: bool = False,
) -> None:
    """Writes one file at a time, so that no rank holds more than its own share and one file."""
    tensors = stored_tensors(model, source.adapter)
    try:
        if is_writer(model):
            _write_model(model, source, tensors, folder, shard_size, is_merge)
    except (ArenoError, OSError):
        deque(tensors, maxlen=0)  # the other ranks are still gathering
        raise
    deque(tensors, maxlen=0)


def _write_model(
    model: Model,
    source: Source,
    tensors: Iterator[tuple[str, Tensor]],
    folder: Path,
    shard_size: str | None,
    is_merge: bool,
) -> None:
    # The library counts views of one storage as one tensor, so it is given new, empty ones.
    shapes = stored_tensors(model, source.adapter, shapes_only=True)
    blanks = {name: torch.empty_like(tensor, device="meta") for name, tensor in shapes}
    ranks = model.tp.size * model.weight_sharding.group.size
    share = max(_SMALLEST_FILE, sum(each.nbytes for each in blanks.values()) // ranks)
    most = min(_LARGEST_FILE, share) if ranks > 1 else _LARGEST_FILE
    split = split_torch_state_dict_into_shards(blanks, max_shard_size=shard_size or most)
    # The weights keep their compute dtype, because rounding them would undo small updates.
    kept = dict.fromkeys(
        ("dtype", "torch_dtype"), str(model.placement.dtype).removeprefix("torch.")
    )
    parts = {
        k: v | kept
        for k, v in source.config.items()
        if isinstance(v, dict) and kept.keys() & v.keys()
    }
    config = source.config | parts | kept
    for each in (config, *parts.values()):  # a quantized checkpoint has been dequantized
        each.pop("quantization_config", None)

    with saving(folder, source, is_merge) as stage:
        waiting: dict[str, dict[str, Tensor]] = defaultdict(dict)
        for key, tensor in tensors:
            refuse_non_finite([] if key in model.unused_tensors else [tensor])
            waiting[name := split.tensor_to_filename[key]][key] = tensor.cpu()
            if len(waiting[name]) == len(split.filename_to_tensors[name]):
                save_file(waiting.pop(name), stage / name, {"format": "pt"})
        if split.is_sharded:
            index = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
            write_json(stage / INDEX_FILE, index)
        write_json(stage / "config.json", config)


def are_finite(tensors: Iterable[Tensor]) -> bool:
    """Scalars are not checked, because a model may store an infinite clipping bound."""
    extremes = (torch.stack(each.detach().aminmax()) for each in tensors if each.numel() > 1)
    return all(pair.isfinite().all() for pair in extremes)


def refuse_non_finite(tensors: Iterable[Tensor]) -> None:
    if not are_finite(tensors):
        raise ArenoError(
            "The weights are not finite, so nothing was saved. Lower the learning rate."
        )


def output_path(path: Path) -> Path:
    """Returns the real place of an output that the user named. It may be a link to a folder."""
    refuse_inside_run(path)
    if path.is_symlink() and not path.is_dir():
        raise ArenoError(f"{path} is a link, and is left as it is. Choose another name.")
    return path.resolve()


def check_target(folder: Path, source: Source, is_merge: bool) -> bool:
    """Raises unless a model may be saved as `folder`, and returns whether one is there already."""
    if (folder := output_path(folder)) == source.folder:
        raise ArenoError(f"{folder} is the checkpoint being trained. Save to another folder.")
    occupied = folder.exists() and (folder.is_file() or any(folder.iterdir()))
    if occupied and not (folder / STAMP_FILE).is_file():
        raise ArenoError(f"{folder} holds files that AReno did not save. Choose another folder.")
    # A merge can be made again, and trained weights cannot. Older stamps do not say which they are.
    if is_merge and occupied:
        is_trained = read_json(folder / STAMP_FILE).get("is_merge") is False
        if is_trained or (folder / ADAPTER_FILE).exists():
            raise ArenoError(f"{folder} holds trained weights. Choose another folder.")
    return occupied


def write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")


@contextmanager
def saving(folder: Path, source: Source, is_merge: bool = False) -> Iterator[Path]:
    """Yields a scratch folder that starts with the side files of `source`. Its contents move to
    `folder` only once they are all written, and the stamp lists them."""
    occupied, folder = check_target(folder, source, is_merge), folder.resolve()
    folder.parent.mkdir(parents=True, exist_ok=True)
    with scratch_in(folder) if occupied else staged(folder) as stage:
        stage.mkdir(exist_ok=True)
        for path, content in source.side_files.items():
            (stage / path).parent.mkdir(exist_ok=True)
            (stage / path).write_bytes(content)
        write_json(stage / STAMP_FILE, {"format_version": FORMAT_VERSION, "is_merge": is_merge})
        try:
            yield stage
        except SafetensorError as error:  # safetensors wraps I/O errors
            raise OSError(f"Cannot write {folder}: {error}") from error
        for path in stage.glob("*.safetensors"):  # the library ignores the umask
            with suppress(OSError):  # some file systems have no modes
                shutil.copymode(stage / STAMP_FILE, path)
        names = sorted(str(path.relative_to(stage)) for path in stage.rglob("*") if path.is_file())
        write_json(stage / STAMP_FILE, read_json(stage / STAMP_FILE) | {"files": names})
        if occupied:
            _replace_model(stage, folder, names)


def superseded_files(present: Set[str], new: Set[str]) -> list[str]:
    """Returns the `present` files that must go when a model's `new` files are put among them. A
    single-file format, such as GGUF, conflicts with nothing."""
    left = sorted(present - new) if any(map(is_weights_file, new)) else []
    return [name for name in left if is_loaded(name) or name == STAMP_FILE]


def _replace_model(stage: Path, folder: Path, names: list[str]) -> None:
    """Replaces the files of the earlier save, and keeps whatever else the user put beside them."""

    def is_direct(name: str) -> bool:
        path = folder / name
        return path.is_relative_to(folder) and path.parent.resolve() == path.parent

    ours = {*read_json(folder / STAMP_FILE).get("files", names)}  # older stamps list none
    ours |= {path.name for path in folder.iterdir() if is_weights_file(path.name)}
    for name in names:
        if not is_direct(name) or (name not in ours and (folder / name).exists()):
            raise ArenoError(
                f"{folder / name} is not a file that AReno saved, so nothing was replaced. Move "
                "it, or choose another folder."
            )
    for name in names:
        (folder / name).parent.mkdir(exist_ok=True)
        with staged(folder / name, overwrite=True) as draft:
            (stage / name).rename(draft)
    for name in filter(is_direct, ours - {*names}):
        (folder / name).unlink(missing_ok=True)
