"""The original AReno also offered the losses of `areno.api` here."""

from typing import Any

from areno import api

__all__ = [name for name in api.__all__ if name.endswith("_loss_fn")]


def __getattr__(name: str) -> Any:
    if not name.endswith("_loss_fn"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(api, name)


def __dir__() -> list[str]:
    return __all__
