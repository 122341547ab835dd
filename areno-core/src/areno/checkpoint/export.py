"""This module exports a model to a folder that `transformers` loads as it is."""

import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from huggingface_hub import split_torch_state_dict_into_shards
from safetensors import SafetensorError
from safetensors.torch import save_file

from areno.base.errors import ArenoError
from areno.base.records import FORMAT_VERSION
from areno.checkpoint.source import ADAPTER_FILE, INDEX_FILE, STAMP_FILE, Source
from areno.checkpoint.weights import stored_tensors
from areno.nn.decoder import Decoder


def export_model(model: Decoder, source: Source, folder: Path, shard_size: str = "5GB") -> None:
    tensors = stored_tensors(model, source.adapter)
    if model.tp.rank:
        return
    split = split_torch_state_dict_into_shards(
        # The library counts views of one storage as one tensor, so it is given shapes alone.
        {name: tensor.to("meta") for name, tensor in tensors.items()},
        max_shard_size=shard_size,
    )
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

    with staged(folder, source) as stage:
        for name, keys in split.filename_to_tensors.items():
            save_file({key: tensors[key] for key in keys}, stage / name, {"format": "pt"})
        if split.is_sharded:
            index = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
            write_json(stage / INDEX_FILE, index)
        write_json(stage / "config.json", config)


def write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")


@contextmanager
def staged(folder: Path, source: Source) -> Iterator[Path]:
    """Yields a scratch folder that starts with the side files of `source`. Its contents move to
    `folder` only once they are all written."""
    folder = folder.resolve()
    if folder == source.folder:
        raise ArenoError(f"{folder} is the checkpoint being trained. Save to another folder.")
    occupied = folder.exists() and (folder.is_file() or any(folder.iterdir()))
    if occupied and not (folder / STAMP_FILE).is_file():
        raise ArenoError(f"{folder} holds files that AReno did not save. Choose another folder.")
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{folder.name}.", dir=folder.parent) as scratch:
        stage = Path(scratch, "checkpoint")
        stage.mkdir()
        for path, content in source.side_files.items():
            (stage / path).parent.mkdir(exist_ok=True)
            (stage / path).write_bytes(content)
        write_json(stage / STAMP_FILE, {"format_version": FORMAT_VERSION})
        try:
            yield stage
        except SafetensorError as error:  # safetensors wraps I/O errors
            raise OSError(f"Cannot write {folder}: {error}") from error
        if not occupied:
            stage.replace(folder)
            return
        # Saving again replaces the model and keeps whatever else the user put beside it.
        stale = {*folder.glob("model*.safetensors"), *folder.glob("adapter_model.safetensors")}
        stale |= {folder / INDEX_FILE, folder / ADAPTER_FILE, folder / "config.json"}
        for path in sorted(stage.rglob("*")):
            target = folder / path.relative_to(stage)
            stale.discard(target)
            if path.is_dir():
                target.mkdir(exist_ok=True)
            else:
                path.replace(target)
        for path in stale:
            path.unlink(missing_ok=True)
