"""Opens a model only to generate, for commands such as `areno serve` and `areno eval`."""

import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from areno.base.config import Hub, InferenceConfig, LoraConfig
from areno.base.errors import ArenoError
from areno.base.records import checkpoint_of, named_checkpoint
from areno.checkpoint.build import build_skeleton
from areno.checkpoint.source import Source
from areno.engine.service import EngineService
from areno.lora.adopt import find_model
from areno.run.inputs import open_chat
from areno.settings.groups import EngineSettings
from areno.trainer.driver import Driver


class InferenceModel:
    def __init__(
        self, path: str, settings: EngineSettings, adapter: Path | None = None, **sizes: int
    ) -> None:
        """Checks the files at `path`, which is a model, a LoRA adapter or a run. Loads no weights.

        `sizes` may be `world_size`, `tp_size` and `max_running_prompts`.
        """
        runtime = settings.runtime_config()
        self.driver = inference_driver(path, settings.model_hub, adapter, runtime=runtime, **sizes)
        self.chat = open_chat(self.driver, settings)

    @contextmanager
    def loaded(self) -> Iterator[EngineService]:
        """Loads the weights, and yields the engine. Step it on the thread that calls this."""
        with closing(self.driver):
            self.driver.start()
            yield self.driver.service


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
