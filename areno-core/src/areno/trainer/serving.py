"""The driver of a model that only generates."""

import sys
from pathlib import Path
from typing import Any

from areno.base.choices import Hub
from areno.base.config import InferenceConfig, LoraConfig
from areno.base.errors import ArenoError
from areno.base.records import checkpoint_of, named_checkpoint
from areno.checkpoint.build import build_skeleton
from areno.checkpoint.source import Source
from areno.lora.lookup import find_model
from areno.trainer.driver import Driver


def inference_driver(path: str, hub: Hub, adapter: Path | None = None, **settings: Any) -> Driver:
    """Returns a driver whose model's files are checked, and whose weights are not yet loaded.

    `path` is a model, a LoRA adapter or a run. `settings` are fields of `ArenoConfig`.
    """
    if (checkpoint := checkpoint_of(folder := Path(path).expanduser())) != folder:
        print(f"Using {named_checkpoint(checkpoint)}", file=sys.stderr)
    name, found = find_model(path, hub)
    adapter = adapter and checkpoint_of(adapter.expanduser())
    if adapter and found:
        raise ArenoError(f"{path} has an adapter of its own. Drop --lora-adapter-path.")
    lora = LoraConfig(adapter_path=adapter or found) if adapter or found else None
    config = InferenceConfig(lora=lora, **settings)
    build_skeleton(source := Source(name, hub, config.runtime.model_impl))
    config.check_sizes()
    return Driver(source, config)
