"""A model that is opened only to generate, for commands such as `areno serve`."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from areno.engine.service import EngineService
from areno.run.inputs import open_chat
from areno.settings.groups import EngineSettings
from areno.trainer.serving import inference_driver


class InferenceModel:
    def __init__(
        self, path: str, settings: EngineSettings, adapter: Path | None = None, **sizes: int
    ) -> None:
        """Checks the files at `path`, which is a model, a LoRA adapter or a run. Loads no weights.

        `sizes` may be `world_size`, `tp_size` and `max_running_prompts`.
        """
        runtime = settings.runtime_config()
        self._driver = inference_driver(path, settings.model_hub, adapter, runtime=runtime, **sizes)
        self.chat = open_chat(self._driver, settings)

    @contextmanager
    def loaded(self) -> Iterator[EngineService]:
        """Loads the weights, and yields the engine. Step it on the thread that calls this."""
        with closing(self._driver):
            self._driver.start()
            yield self._driver.service
