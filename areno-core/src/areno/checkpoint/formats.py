"""The plugin interface for quantized weight formats, and the choice of a model's format."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Container, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from areno.base.errors import ArenoError
from areno.checkpoint.source import Source
from areno.nn.model import Model
from areno.ops.quantized import dequantize
from areno.plugins.registry import installed


@dataclass(frozen=True)
class QuantizedTensor:
    """One whole quantized tensor, as read from a checkpoint and before it is sharded."""

    codes: Tensor  # uint8 [..., out, in], one to a byte
    scales: Tensor  # fp32 [..., out, in / block]
    table: Tensor  # fp32, with the value of each code

    def dequantized(self) -> Tensor:
        return dequantize(self.codes, self.scales, self.table)


class MemoryFormat(ABC):
    """A way to hold a frozen model's matrices. Unless it is a `WeightFormat`, no checkpoint is
    stored in it, and adapters merge into the weights that it was made from."""

    name: str

    def __init__(self, settings: Mapping[str, Any]) -> None:
        self.settings = settings

    @abstractmethod
    def prepare(self, model: Model, unquantized: Container[Tensor]) -> None:
        """Swaps a skeleton's matrices, except the `unquantized`, for empty quantized ones."""

    def loading(self, model: Model, source: Source) -> AbstractContextManager[None]:
        """Returns a context manager, within which the prepared model's weights are read."""
        return nullcontext()


class WeightFormat(MemoryFormat):
    """A reader of checkpoints whose `quantization_config` is `settings`."""

    table: Tensor  # 16 or 256 values
    block: int  # at least this many neighbours share a scale, where a row's length allows

    @abstractmethod
    def groups(self, names: Collection[str]) -> dict[str, list[str]]:
        """Maps the plain name of each quantized tensor to those of `names` that store it. Each of
        these is the plain name followed by a suffix, which may be empty."""

    @abstractmethod
    def read(self, parts: Mapping[str, Tensor]) -> QuantizedTensor:
        """Reads the stored tensors of one group, which are keyed by their suffix."""

    @abstractmethod
    def dequantize(self, model: Model) -> None:
        """Gives every matrix of a frozen model the model's own dtype."""


class Quantizer(WeightFormat):
    """A format that `--quantize` can also make. Its `settings` are then empty."""

    @abstractmethod
    def quantize(self, weight: Tensor) -> QuantizedTensor: ...


def stored_format(source: Source) -> WeightFormat | None:
    configs = source.config, source.config.get("text_config") or {}
    if not (settings := next(filter(None, (c.get("quantization_config") for c in configs)), None)):
        return None
    method = settings.get("quant_method") if isinstance(settings, Mapping) else settings
    try:
        return installed().load("weight_formats", str(method))(settings)
    except ArenoError as error:
        raise ArenoError(
            f"{source.name} is quantized with {method}. {error} The unquantized checkpoint works "
            "too, with --quantize."
        ) from error


def chosen_format(source: Source, quantize: str | None) -> MemoryFormat | None:
    """Returns the format that a frozen model's matrices are kept in, if they are quantized."""
    name = quantize or source.quantize or "none"
    wanted = None if name == "none" else installed().load("quantizers", name)({})
    if (stored := stored_format(source)) and wanted and stored.name != wanted.name:
        raise ArenoError(
            f"{source.name} is already quantized, to {stored.name}. Drop --quantize, or use the "
            "unquantized checkpoint."
        )
    return stored or wanted
