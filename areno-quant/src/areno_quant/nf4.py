"""NF4, QLoRA's format (Dettmers et al., 2023), written and read as bitsandbytes does: each 64
values of the flattened matrix are scaled by their largest magnitude."""

import json
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from areno.plugin import ArenoError, QuantizedTensor, Quantizer
from areno_quant.layers import BlockFormat

_STATE = ".quant_state.bitsandbytes__nf4"
_SUFFIXES = ("", ".absmax", ".quant_map", ".nested_absmax", ".nested_quant_map", _STATE)
_BLOCKS_AT_ONCE = 4096  # their working copies stay in the cache
# These are quantiles of the normal distribution, scaled to [-1, 1], with an exact zero.
_LEVELS = (
    *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453),
    *(-0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0),
    *(0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224),
    *(0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
)


class NF4(BlockFormat, Quantizer):
    name, table, block = "nf4", torch.tensor(_LEVELS), 64

    def __init__(self, settings: Mapping[str, Any]) -> None:
        super().__init__(settings)
        is_8_bit = settings.get("load_in_8bit") or settings.get("_load_in_8bit")
        kind = "8-bit" if is_8_bit else settings.get("bnb_4bit_quant_type", "fp4")
        if settings and kind != "nf4":
            raise ArenoError(f"Its type is {kind}, and only nf4 is read.")

    def groups(self, names: Collection[str]) -> dict[str, list[str]]:
        present = {*names}
        stems = (name.removesuffix(".absmax") for name in names if name.endswith(".absmax"))
        return {stem: [stem + end for end in _SUFFIXES if stem + end in present] for stem in stems}

    def read(self, parts: Mapping[str, Tensor]) -> QuantizedTensor:
        state = json.loads(parts[_STATE].numpy().tobytes())
        if not torch.equal(parts[".quant_map"].float(), self.table):
            raise ArenoError("its quant_map is not NF4's, so something has changed its dtype.")
        scales = parts[".absmax"]
        if "nested_offset" in state:  # double quantization: the scales are 8-bit codes themselves
            outer = parts[".nested_absmax"].repeat_interleave(state["nested_blocksize"])
            scales = parts[".nested_quant_map"][scales.int()] * outer[: len(scales)]
            scales += state["nested_offset"]
        packed = parts[""].flatten().view(torch.uint8)
        codes = torch.stack([packed >> 4, packed & 15], dim=-1)
        return self._by_rows(codes, scales.float(), state["shape"], state["blocksize"])

    def quantize(self, weight: Tensor) -> QuantizedTensor:
        flat, spare = weight.flatten(), -weight.numel() % self.block
        blocks = (F.pad(flat, (0, spare)) if spare else flat).view(-1, self.block)
        codes, scales = torch.empty(blocks.shape, dtype=torch.uint8), torch.empty(len(blocks))
        midpoints = ((self.table[:-1] + self.table[1:]) / 2).tolist()
        for first in range(0, len(blocks), _BLOCKS_AT_ONCE):
            own = slice(first, first + _BLOCKS_AT_ONCE)
            values = blocks[own].float()
            scales[own] = values.abs().amax(dim=1)
            scaled = values * (1 / scales[own, None].clamp(min=1e-38))
            codes[own] = _count_below(scaled, midpoints)
        return self._by_rows(codes, scales, weight.shape, self.block)

    def _by_rows(
        self, codes: Tensor, scales: Tensor, shape: Sequence[int], block: int
    ) -> QuantizedTensor:
        """Cuts flat codes into rows. Blocks that cross a row's end become several smaller ones."""
        count, smaller = math.prod(shape), math.gcd(block, shape[-1])
        scales = scales.repeat_interleave(block // smaller)[: count // smaller]
        return QuantizedTensor(
            codes.flatten()[:count].view(*shape), scales.view(*shape[:-1], -1), self.table
        )


def _count_below(values: Tensor, bounds: Sequence[float]) -> Tensor:
    """Gives what `torch.bucketize` gives. Comparisons are vectorised, and its search is not."""
    counts, is_above = torch.zeros_like(values), torch.empty_like(values)
    for bound in bounds:
        counts += torch.gt(values, bound, out=is_above)
    return counts
