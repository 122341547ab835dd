"""Reads MXFP4, in which each 32 four-bit floats of a row share a power of two."""

from collections.abc import Collection, Mapping

import torch
from torch import Tensor

from areno.plugin import QuantizedTensor
from areno_quant.layers import BlockFormat

_MAGNITUDES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


class MXFP4(BlockFormat):
    name, table, block = "mxfp4", torch.cat([_MAGNITUDES, -_MAGNITUDES]), 32

    def groups(self, names: Collection[str]) -> dict[str, list[str]]:
        present = {*names}
        stems = (name.removesuffix("_blocks") for name in names if name.endswith("_blocks"))
        return {stem: [*present & {f"{stem}_blocks", f"{stem}_scales"}] for stem in stems}

    def read(self, parts: Mapping[str, Tensor]) -> QuantizedTensor:
        blocks = parts["_blocks"]  # [experts, out, in / 32, 16]
        codes = torch.stack([blocks & 15, blocks >> 4], dim=-1).flatten(-3)
        scales = parts["_scales"].view(torch.float8_e8m0fnu).float().view(blocks.shape[:-1])
        return QuantizedTensor(codes, scales, self.table)
