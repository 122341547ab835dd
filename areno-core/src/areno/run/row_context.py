"""What an algorithm may ask about while it adapts a dataset's rows."""

from collections.abc import Callable
from functools import cached_property

from areno.chat.chat import Chat
from areno.checkpoint.build import build_skeleton
from areno.checkpoint.source import Source
from areno.data.layouts import ColumnMapper
from areno.settings.run import RunConfig


class RowContext:
    """The checkpoint is opened only if it is asked about."""

    def __init__(self, config: RunConfig, model: Callable[[], Source]) -> None:
        self.columns = ColumnMapper(config.column_keys())
        self._model = model

    @cached_property
    def chat(self) -> Chat:
        return Chat(self._model().tokenizer)

    @cached_property
    def model_context_len(self) -> int:
        return build_skeleton(self._model()).config.context_len
