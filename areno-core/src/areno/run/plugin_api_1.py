"""This module keeps four column flags for plugins of API 1, where every algorithm had them."""

from functools import cache
from typing import Self

from pydantic import model_validator

from areno.run.config import RunConfig
from areno.run.settings import ModelSettings, SamplingSettings


class _Columns(ModelSettings):
    response_key: str | None = None
    """The column with the response to imitate."""
    chosen_key: str | None = None
    """The column with the preferred response."""
    rejected_key: str | None = None
    """The column with the other response."""
    text_key: str | None = None
    """The column with plain text to imitate."""

    @model_validator(mode="after")
    def _refuse_columns_when_sampling(self) -> Self:
        if isinstance(self, SamplingSettings):
            self.refuse_given(
                "when sampling", "response_key", "chosen_key", "rejected_key", "text_key"
            )
        return self


@cache
def with_column_flags(config_type: type[RunConfig]) -> type[RunConfig]:
    return type(config_type.__name__, (config_type, _Columns), {"__module__": __name__})
