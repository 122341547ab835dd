"""Reads block-wise FP8, as DeepSeek and Qwen publish it: each block of a matrix, which
is usually 128 x 128, has one scale. Activations are not quantized."""

import math
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor

from areno.plugin import ArenoError, QuantizedTensor
from areno_quant.layers import BlockFormat

_SCALES = "_scale_inv"  # it multiplies, despite its name


class FP8(BlockFormat):
    name = "fp8"
    table = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).float()

    def __init__(self, settings: Mapping[str, Any]) -> None:
        super().__init__(settings)
        if len(sizes := settings.get("weight_block_size") or []) != 2:
            raise ArenoError("It has no weight_block_size, and only block-wise FP8 is read.")
        self._block_rows, self.block = sizes

    def groups(self, names: Collection[str]) -> dict[str, list[str]]:
        present = {*names}
        stems = (name.removesuffix(_SCALES) for name in names if name.endswith(_SCALES))
        return {stem: [*present & {stem, stem + _SCALES}] for stem in stems}

    def read(self, parts: Mapping[str, Tensor]) -> QuantizedTensor:
        weight, scales = parts[""], parts[_SCALES]
        if weight.dtype != torch.float8_e4m3fn:
            raise ArenoError(f"it is stored as {weight.dtype}, and only float8_e4m3fn is read.")
        rows, width = weight.shape[-2:]
        if scales.shape[-2:] != (math.ceil(rows / self._block_rows), math.ceil(width / self.block)):
            raise ArenoError(f"its {[*scales.shape]} scales do not fit the weight_block_size.")
        if scales.dtype == torch.uint8:  # bare exponents
            scales = scales.view(torch.float8_e8m0fnu)
        smaller = math.gcd(self.block, width)
        scales = scales.float().repeat_interleave(self.block // smaller, dim=-1)
        scales = scales.repeat_interleave(self._block_rows, dim=-2)[..., :rows, : width // smaller]
        return QuantizedTensor(weight.view(torch.uint8), scales, self.table)
