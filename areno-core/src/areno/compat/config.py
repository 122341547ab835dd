"""The original's configuration objects."""

import warnings
from typing import Any, Literal, Self

from pydantic import model_validator

from areno.base import config

# They tune the original's GPU runtime and logging, and can change no result.
_WITHOUT_EFFECT = {
    "": ("devices", "decode_progress_interval_s"),
    "optimizer": ("fp32_master_bucket_numel",),
    "runtime": ("keep_rollout_state", "decode_graph_buckets"),
}


class Areno:
    """Names the one backend, for `Trainer(backend_type=Areno)`."""


DefaultBackend = Areno


class ArenoConfig(config.ArenoConfig):
    model_path: str | None = None
    dp_size: int | None = None
    dummy_load: Literal[False] = False

    @model_validator(mode="after")
    def _check_sizes(self) -> Self:
        """The world's size comes later, as `Trainer`'s first argument."""
        return self

    @model_validator(mode="before")
    @classmethod
    def _drop_keys_without_effect(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        values = {key: dict(v) if isinstance(v, dict) else v for key, v in values.items()}
        for section, keys in _WITHOUT_EFFECT.items():
            table = values.get(section) if section else values
            for key in keys if isinstance(table, dict) else ():
                if table.pop(key, None) is not None:
                    warnings.warn(f"ArenoConfig: '{key}' has no effect here.", stacklevel=3)
        return values
