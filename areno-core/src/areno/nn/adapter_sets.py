"""Swaps one LoRA adapter for another on a model, so that several share the base's weights."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from areno.nn.layers import Linear
from areno.nn.lora import Adapters, Original
from areno.nn.model import Model


@dataclass(frozen=True)
class AdapterSet:
    """All that one adapter adds to a model, while it is off the model. By default, nothing."""

    by_owner: dict[Any, Adapters] = field(default_factory=dict)
    originals: nn.ModuleList = field(default_factory=nn.ModuleList)
    head: Linear | None = None  # set if the adapter unties the base's head


def swap_adapters(model: Model, new: AdapterSet) -> AdapterSet:
    """Puts `new` on the model, and returns what was on it. No tensor is copied."""
    _swap_copies(model)
    is_untied = model.head is not None and model.head.weight is model.embedding.weight
    found = ((module, getattr(module, "adapters", None)) for module in model.modules())
    by_owner = {owner: each for owner, each in found if isinstance(each, Adapters)}
    old = AdapterSet(by_owner, model.originals, model.head if is_untied else None)
    for owner in (*old.by_owner, *new.by_owner):
        owner.adapters = new.by_owner.get(owner)
    if old.head or new.head:
        model.head = new.head
    model.originals = new.originals
    _swap_copies(model)
    return old


def _swap_copies(model: Model) -> None:
    for original in model.originals:
        assert isinstance(original, Original)
        original.swap()


@contextmanager
def using_adapters(model: Model, adapters: AdapterSet) -> Iterator[None]:
    own = swap_adapters(model, adapters)
    try:
        yield
    finally:
        swap_adapters(model, own)
