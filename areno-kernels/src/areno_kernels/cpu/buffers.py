"""Allocates the memory for activations.

glibc cannot fit an aligned block into the hole left by a block of the same size. So with torch's
allocator, every temporary freed between two saved activations is lost until the pass ends, which
wastes about as much memory as the activations take. glibc does reuse plain blocks, so this module
allocates those and aligns them itself.
"""

import ctypes
import math

import numpy as np
import torch
from torch import Tensor

_LINE = 16  # floats in a cache line


def empty(*shape: int) -> Tensor:
    """Returns an uninitialised fp32 tensor of `shape`, aligned to a cache line."""
    # Generation saves no activations, so it leaves no holes and can use torch's allocator.
    if not (size := math.prod(shape)) or torch.is_inference_mode_enabled():
        return torch.empty(shape, dtype=torch.float32)
    block = np.empty(size + _LINE, np.float32)
    start = -block.ctypes.data // 4 % _LINE
    return torch.from_numpy(block[start : start + size].reshape(shape))


def keep_freed_memory() -> None:
    """Stops glibc from returning freed activations to the system between passes.

    The next pass would only fault the same pages in again. Blocks above 32 MiB, such as the cache,
    are still returned.
    """
    trim_threshold, mmap_threshold = -1, -3
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(mmap_threshold, 32 << 20)
        mallopt(trim_threshold, 1 << 30)
