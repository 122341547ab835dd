"""What a model family provides: how to build it, and what checkpoints call its weights."""

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from areno.chat.images import ImageReader
from areno.nn.decoder import Decoder

WeightNames = Mapping[str, str | tuple[str, ...]]
_ONE_EXPERT = re.compile(r"(.*\.experts)\.(\d+)\.(gate|up|down)_proj\.weight")


@dataclass(frozen=True)
class Place:
    """A stored tensor is the table's `name`, or its entry `index`, or an equal `part` of that."""

    name: str
    index: int | None = None
    part: int | None = None


class ModelAdapter(ABC):
    # Our module -> the checkpoint's module, or one for each part of a fused `Linear`.
    # A name given again means the next rows of the same tensor. `{}` stands for a layer's index.
    # An entry also covers whatever lies below it. The table serves loading and export alike.
    weight_names: WeightNames

    # For `register_adapter`. A plugin's hook names its architectures itself.
    architectures: ClassVar[tuple[str, ...]] = ()

    @abstractmethod
    def build(self, config: dict[str, Any]) -> Decoder:
        """The model for a checkpoint's `config.json`, with empty weights."""

    def locate(self, stored_name: str) -> Place:
        """Where a stored tensor belongs, if checkpoints have other spellings than the table's."""
        if not (expert := _ONE_EXPERT.fullmatch(stored_name)):
            return Place(stored_name)
        stem, index, kind = expert.groups()
        if kind == "down":
            return Place(f"{stem}.down_proj", int(index))
        return Place(f"{stem}.gate_up_proj", int(index), part=int(kind == "up"))

    def image_reader(self, config: dict[str, Any], folder: Path) -> ImageReader | None:
        """None if the model takes no images."""
        return None


def renamed(table: WeightNames, old: str, new: str) -> WeightNames:
    """The table, with a part of the checkpoint's names spelt otherwise."""
    return {
        path: names.replace(old, new, 1)
        if isinstance(names, str)
        else tuple(n.replace(old, new, 1) for n in names)
        for path, names in table.items()
    }
