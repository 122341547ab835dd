"""Allocates the memory for activations.

glibc cannot fit an aligned block into the hole left by a block of the same size. So with torch's
allocator, every temporary freed between two saved activations is lost until the pass ends, which
wastes about as much memory as the activations take. glibc does reuse plain blocks, so this module
allocates those and aligns them itself.
"""

import ctypes
import math
import weakref

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from areno_kernels.cpu.native import recording_hook

_LINE = 16  # floats in a cache line
# glibc maps any larger block afresh, and the system then clears each of its pages. So the latest
# such blocks, mostly logits, are kept here for the next tensor of about their size.
_LARGEST_IN_HEAP, _MOST_SPARE = 32 << 20, 192 << 20
_spare: dict[int, NDArray[np.float32]] = {}


def empty(*shape: int) -> Tensor:
    """Returns an uninitialised fp32 tensor of `shape`, aligned to a cache line."""
    size = math.prod(shape)
    is_large = 4 * size > _LARGEST_IN_HEAP and not recording_hook.on_call
    # Generation saves no activations, so it leaves no holes and can use torch's allocator.
    if not is_large and (not size or torch.is_inference_mode_enabled()):
        return torch.empty(shape, dtype=torch.float32)
    block = (_spare_block if is_large else _new_block)(size + _LINE)
    start = -block.ctypes.data // 4 % _LINE
    values = block[start : start + size].reshape(shape)
    if is_large:
        weakref.finalize(values, _keep, block)  # the tensor's storage holds the array
    return torch.from_numpy(values)


def _new_block(size: int) -> NDArray[np.float32]:
    return np.empty(size, np.float32)


def _spare_block(size: int) -> NDArray[np.float32]:
    for key, block in _spare.copy().items():
        if size <= len(block) <= 2 * size and _spare.pop(key, None) is block:
            return block
    return _new_block(size)


def _keep(block: NDArray[np.float32]) -> None:
    _spare[id(block)], total = block, 0
    for key, each in reversed(_spare.copy().items()):
        if (total := total + each.nbytes) > _MOST_SPARE:
            _spare.pop(key, None)


def keep_freed_memory() -> None:
    """Stops glibc from returning freed activations to the system between passes.

    The next pass would only fault the same pages in again. Large blocks, such as the cache, are
    still returned.
    """
    trim_threshold, mmap_threshold = -1, -3
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(mmap_threshold, _LARGEST_IN_HEAP)
        mallopt(trim_threshold, 1 << 30)
