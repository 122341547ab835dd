"""What the chip at hand can do, and attention's tiles for it.

Each tile fits its chip's shared memory, and in 16 bits spills no register up to a head size of 256.
"""

from typing import Literal

import torch
from torch import Tensor

from areno_kernels.gpu.launch import padded

Kernel = Literal["forward", "queries", "keys", "decode"]
# For a head of up to so many bytes, this gives a tile's queries, keys, warps and stages.
Tiles = dict[int, tuple[int, int, int, int]]
_LEAST = 16, 16, 8, 1

# These fit the 99 KiB of the consumer cards. They serve wherever a chip has none of its own.
_USUAL: dict[Kernel, Tiles] = {
    "forward": {256: (64, 32, 4, 3), 512: (64, 32, 8, 2), 1024: (32, 16, 4, 1), 2048: _LEAST},
    "queries": {256: (128, 32, 8, 2), 512: (32, 32, 8, 2), 1024: _LEAST},
    "keys": {256: (32, 64, 8, 2), 512: (32, 32, 8, 1), 1024: _LEAST},
    "decode": {256: (16, 64, 8, 2), 512: (16, 32, 8, 2), 1024: (16, 16, 4, 2), 2048: _LEAST},
}
_LARGE: dict[Kernel, Tiles] = {
    "forward": {256: (128, 64, 8, 3), 512: (128, 32, 8, 2)},
    "queries": {256: (128, 64, 8, 3), 512: (64, 32, 8, 2)},
}
# These replace some of the usual tiles, in 16 bits.
_BY_CHIP: dict[int, dict[Kernel, Tiles]] = {
    90: _LARGE | {"keys": {256: (32, 128, 8, 3)}},
    100: _LARGE,
}
# fp32 is multiplied without tensor cores, which takes more registers.
_FP32: dict[Kernel, Tiles] = {"forward": {256: (32, 16, 8, 1), 512: (32, 16, 8, 1), 1024: _LEAST}}
# On Turing, Triton multiplies without tensor cores, and each thread holds whole rows of both sides.
_TURING: dict[Kernel, Tiles] = {kernel: dict.fromkeys(_USUAL[kernel], _LEAST) for kernel in _USUAL}


def chip_of(device: torch.device) -> int:
    """Returns the compute capability of an NVIDIA GPU, such as 90, or else 0."""
    if device.type != "cuda" or torch.version.hip:
        return 0
    major, minor = torch.cuda.get_device_capability(device)
    return 10 * major + minor


def uses_tensor_cores(x: Tensor) -> bool:
    """Returns whether Triton multiplies `x` on tensor cores. If not, each thread holds whole rows
    of both sides, and a large tile spills. cuBLAS does use Turing's."""
    return x.itemsize == 2 and chip_of(x.device) != 75


def attention_tile(kernel: Kernel, q: Tensor) -> dict[str, int]:
    """Returns `kernel`'s sizes for `q` [tokens, heads, dim], or none if its heads are too wide."""
    chip, width = chip_of(q.device), padded(q.shape[2], 16)
    tiles, head_bytes = (_TURING if chip == 75 else _USUAL)[kernel], width * q.itemsize
    if q.itemsize == 2:
        tiles = tiles | _BY_CHIP.get(chip, {}).get(kernel, {})
    elif chip > 75:
        tiles = tiles | _FP32.get(kernel, {})
    if not (fitting := [size for size in tiles if size >= head_bytes]):
        return {}
    names = "QUERIES", "KEYS", "num_warps", "num_stages"
    tile = {"DIM": q.shape[2], "WIDTH": width, **dict(zip(names, tiles[min(fitting)], strict=True))}
    if kernel in ("queries", "keys"):  # Turing's registers cannot hold two wide heads at once
        tile["IN_STEPS"] = chip == 75 and width > 128
    if kernel == "decode" and chip >= 90:  # or ptxas aims at fewer registers, and spills
        tile["maxnreg"] = 255
    return tile
