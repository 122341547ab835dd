"""This package is the SDK. It also offers each installed loss as `<name>_loss_fn`."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from areno.plugins.lazy import lazy_names
from areno.plugins.registry import hints, installed

if TYPE_CHECKING:
    from areno._sdk import *  # noqa: F403

_export, _, _names = lazy_names(__name__, "_sdk.pyi")
__all__ = [*_names, *(f"{name}_loss_fn" for name in installed().names("losses"))]
_MODULES = (
    "agentic",
    "algorithms",
    "config",
    "data",
    "loss_fns",
    "models",
    "rewards",
    "roles",
    "trainer",
)


def __dir__() -> list[str]:
    return [*__all__, *_MODULES]


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return import_module(f"{__name__}.{name}")
    loss = name.removesuffix("_loss_fn")
    # A stock loss that is missing gets the error that says what to install.
    stock = (name for names in hints()["losses"].values() for name in names)
    if loss != name and loss in (*installed().names("losses"), *stock):
        return installed().load("losses", loss)
    return _export(name)
