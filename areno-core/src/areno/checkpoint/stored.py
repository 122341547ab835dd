"""Lazy access to a checkpoint's tensors, as safetensors slices."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor

from areno.base.errors import ArenoError
from areno.checkpoint.formats import QuantizedTensor, WeightFormat, stored_format
from areno.checkpoint.source import Source, in_any_wrapper


class TensorSlice:
    """An in-memory tensor with the methods of a safetensors slice."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor

    def get_shape(self) -> list[int]:
        return [*self._tensor.shape]

    def __getitem__(self, index: Any) -> Tensor:
        return self._tensor[index]


class QuantizedSlice:
    """A stored quantized tensor. Indexing it gives dequantized values."""

    def __init__(self, name: str, weight_format: WeightFormat, parts: Mapping[str, Any]) -> None:
        self._name, self._format, self._parts = name, weight_format, parts

    @cached_property
    def quantized(self) -> QuantizedTensor:
        try:
            return self._format.read({suffix: part[...] for suffix, part in self._parts.items()})
        except (ArenoError, KeyError, ValueError, RuntimeError) as error:
            cause = f"its part {error} is missing" if isinstance(error, KeyError) else error
            raise ArenoError(f"Cannot read {self._name} as {self._format.name}: {cause}") from error

    def get_shape(self) -> list[int]:
        return [*self.quantized.codes.shape]

    def get_dtype(self) -> str:
        return "F32"

    def __getitem__(self, index: Any) -> Tensor:
        return self.quantized.dequantized()[index]


def stored_slices(source: Source) -> Iterator[tuple[str, Any]]:
    """Yields each tensor by name. The parts of a quantized one, in any files, come as one slice."""
    weight_format = stored_format(source)
    with _opened(source) as slices:
        for name, members in weight_format.groups([*slices]).items() if weight_format else ():
            assert weight_format is not None
            parts = {member.removeprefix(name): slices.pop(member) for member in members}
            yield name, QuantizedSlice(f"{name} in {source.name}", weight_format, parts)
        for name, stored in slices.items():
            if stored.get_dtype().startswith("F8"):
                raise ArenoError(
                    f"{name} in {source.name} has 8 bits, and no scales that its config.json "
                    "describes. Use the unquantized checkpoint."
                )
            yield name, stored


@contextmanager
def _opened(source: Source) -> Iterator[dict[str, Any]]:
    with ExitStack() as stack:

        def opened(path: Path) -> Any:
            try:
                # A mapped file would count towards this process's memory, beside the model's copy.
                return stack.enter_context(safe_open(path, "pt", backend="pread"))
            except (SafetensorError, OSError) as error:
                raise ArenoError(f"Cannot read {path}: {error}. Download it again.") from error

        slices: dict[str, Any] = {}
        for file in map(opened, source.weight_files):
            names = file.keys()
            slices |= {name: file.get_slice(name) for name in names}
        for name in slices:
            if place := source.replaced.get(in_any_wrapper(source.adapter.locate(name).name)):
                slices[name] = opened(place[0]).get_slice(place[1])
        yield slices
