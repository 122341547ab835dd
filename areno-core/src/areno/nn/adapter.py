"""A model adapter says how to build a model family, and what its checkpoints call the weights."""

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from areno.chat.images import ImageExpander
from areno.nn.model import Model

WeightNames = Mapping[str, str | tuple[str, ...]]
_ONE_EXPERT = re.compile(r"(.*\.experts)\.(\d+)\.(gate|up|down)_proj\.weight")


@dataclass(frozen=True)
class Place:
    """A `Place` puts a checkpoint tensor at a `name` of `weight_names`: as the whole tensor, as its
    entry `index` (such as one expert), or as one equal `part` of either. A matrix that
    `is_transposed` is stored as [in, out], unless it is quantized."""

    name: str
    index: int | None = None
    part: int | None = None
    is_transposed: bool = False
    may_be_transposed: bool = False  # it is, if it does not fit as it lies


class ModelAdapter(ABC):
    # This table maps our module path to the checkpoint's, or to one per part of a fused `Linear`. A
    # repeated name means the next rows of the same tensor. `{}` stands for a layer's index. An
    # entry also covers its submodules. Loading and export both use the table.
    weight_names: WeightNames

    # `peft` refuses adapters on these projections, so by default they get none.
    refused_by_peft: tuple[str, ...] = ()
    # True if `peft` takes the experts' [in, out] for [out, in], which swaps an adapter's A and B.
    peft_swaps_experts = False

    # Only `register_adapter` reads this list. A plugin's hook names its architectures itself.
    architectures: ClassVar[tuple[str, ...]] = ()

    @abstractmethod
    def build(self, config: dict[str, Any]) -> Model:
        """Builds the model that a checkpoint's `config.json` describes, with empty weights."""

    def locate(self, stored_name: str) -> Place:
        """Returns where a checkpoint tensor belongs. Override this to accept other spellings."""
        if not (expert := _ONE_EXPERT.fullmatch(stored_name)):
            return Place(stored_name)
        stem, index, kind = expert.groups()
        if kind == "down":
            return Place(f"{stem}.down_proj", int(index))
        return Place(f"{stem}.gate_up_proj", int(index), part=int(kind == "up"))

    def image_reader(self, config: dict[str, Any], folder: Path) -> ImageExpander | None:
        """Returns the model's `ImageReader`, or None if the model takes no images."""
        return None


def renamed(table: WeightNames, old: str, new: str) -> WeightNames:
    """Returns a copy of `table` with the first `old` in each checkpoint name replaced by `new`."""
    return {
        path: names.replace(old, new, 1)
        if isinstance(names, str)
        else tuple(n.replace(old, new, 1) for n in names)
        for path, names in table.items()
    }
