"""The SDK. It also offers each installed loss as `<name>_loss_fn`."""

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from typing import TYPE_CHECKING, Any

from areno.plugins.lazy import lazy_names
from areno.plugins.registry import hints, installed

if TYPE_CHECKING:
    from areno._sdk import *  # noqa: F403

_export, _, _names = lazy_names(__name__, "_sdk.pyi")
_LOSSES = [f"{name}_loss_fn" for name in installed().names("losses")]
__all__ = [*_names, *_LOSSES]
# The original AReno also offered some of these names in submodules.
_ALIASES = {
    "algorithms": ["AlgorithmSpec", "get_algorithm", "list_algorithms", "register_algorithm"],
    "config": ["ArenoConfig"],
    "data": ["PromptBatch", "PromptItem"],
    "loss_fns": _LOSSES,
    "models": [
        "BackendType",
        "RolloutResult",
        "RolloutSequence",
        "SamplingParams",
        "TrainSequence",
    ],
    "trainer": ["Trainer"],
}
_MODULES = ("agentic", "rewards", "roles", *_ALIASES)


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


for _name, _own in _ALIASES.items():
    _full = f"{__name__}.{_name}"
    _module = sys.modules[_full] = module_from_spec(ModuleSpec(_full, None))
    vars(_module).update(__all__=_own, __dir__=_own.copy, __getattr__=__getattr__)
