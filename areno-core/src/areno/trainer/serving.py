"""Opens a model to generate with, for a plugin that serves it."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from areno.base.choices import Hub
from areno.base.config import InferenceConfig, LoraConfig, RuntimeConfig
from areno.base.errors import ArenoError
from areno.chat.chat import Chat
from areno.checkpoint.build import build_skeleton
from areno.checkpoint.chat import chat_of, customise_chat
from areno.checkpoint.lookup import find_model
from areno.checkpoint.source import Source
from areno.engine.service import EngineService
from areno.trainer.driver import Driver


@dataclass(frozen=True)
class Servable:
    """A model whose files have been checked, and whose weights are not loaded yet."""

    chat: Chat
    _source: Source
    _lora: LoraConfig | None

    @classmethod
    def open(
        cls,
        path: str,
        hub: Hub = "hf",
        adapter: Path | None = None,
        chat_template: Path | None = None,
        system_prompt: str | None = None,
        disable_thinking: bool = False,
    ) -> "Servable":
        """`path` is a model, a LoRA adapter or a run."""
        name, found = find_model(path)
        if adapter and found:
            raise ArenoError(f"{path} has an adapter of its own. Drop --lora-adapter-path.")
        source, adapter = Source(name, hub), adapter or found
        build_skeleton(source)
        customise_chat(source, chat_template, system_prompt, adapter)
        options = {"enable_thinking": False} if disable_thinking else {}
        chat = chat_of(source, **options)
        return cls(chat, source, LoraConfig(adapter_path=adapter) if adapter else None)

    @contextmanager
    def load(
        self, max_running_prompts: int, world_size: int = 1, tp_size: int = 1, **runtime: Any
    ) -> Iterator[EngineService]:
        """`runtime` has the fields of `areno.RuntimeConfig`."""
        try:
            config = InferenceConfig(
                world_size=world_size,
                tp_size=tp_size,
                lora=self._lora,
                runtime=RuntimeConfig(**runtime),
                max_running_prompts=max_running_prompts,
            )
        except ValidationError as error:
            raise ArenoError(error.errors()[0]["msg"].removeprefix("Value error, ")) from error
        with closing(Driver(self._source, config, None)) as worker:
            worker.engine.records_routes = False  # nothing will train on these tokens
            yield worker.service
