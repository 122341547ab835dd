"""Memory for activations.

glibc cannot fit an aligned block into the hole left by one of the same size, so with torch's
allocator every temporary freed between two saved activations is lost until the pass ends: about
as much again as the activations. Plain blocks, aligned here, are reused.
"""

import ctypes
import math

import numpy as np
import torch
from torch import Tensor

_LINE = 16  # floats in a cache line


def empty(*shape: int) -> Tensor:
    """An uninitialised fp32 tensor."""
    # Generation saves nothing, so it leaves no holes.
    if not (size := math.prod(shape)) or torch.is_inference_mode_enabled():
        return torch.empty(shape, dtype=torch.float32)
    block = np.empty(size + _LINE, np.float32)
    start = -block.ctypes.data // 4 % _LINE
    return torch.from_numpy(block[start : start + size].reshape(shape))


def keep_freed_memory() -> None:
    """Stops glibc from handing activations back to the system between passes, only to fault
    them in again. Blocks above 32 MiB, such as the cache, are still returned."""
    trim_threshold, mmap_threshold = -1, -3
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(mmap_threshold, 32 << 20)
        mallopt(trim_threshold, 1 << 30)
