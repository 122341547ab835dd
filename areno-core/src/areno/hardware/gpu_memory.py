"""Allocates and frees a GPU's memory, and overlaps its copies with the host."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from itertools import cycle, repeat
from typing import Any

import torch
from torch import Tensor

from areno.hardware.device import HOST, large_block

# torch serves anything up to 1 MiB from segments of another kind.
_ANCHOR_BYTES = 2 << 20


def free_bytes(device: torch.device) -> int:
    """Returns a GPU's free memory, within any limit set by `set_per_process_memory_fraction`."""
    release_memory(device)
    runtime = torch.get_device_module(device)
    free, total = runtime.mem_get_info(device)
    allowed = total * runtime.get_per_process_memory_fraction(device)
    return int(min(free, allowed - runtime.memory_reserved(device)))


def release_memory(device: torch.device) -> None:
    """Frees torch's cached GPU memory, so that the cache and the activations can take turns."""
    if device != HOST:
        runtime = torch.get_device_module(device)
        runtime.synchronize()  # torch waits only for the stream that a block was allocated on
        runtime.empty_cache()


def use_expandable_segments(device: torch.device) -> None:
    """Lets torch map and unmap memory page by page, unless the user has tuned its allocator."""
    is_tuned = {"PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"} & os.environ.keys()
    if device.type == "cuda" and not is_tuned:
        torch._C._accelerator_setAllocatorSettings("expandable_segments:True")


class FixedAddress:
    """Allocates one large block at a time, on a GPU always at the same address.

    Each stream has an expandable segment of its own, and a block takes the lowest free addresses
    there. A small anchor keeps those addresses reserved while the block's memory serves elsewhere.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._stream: Any = None
        self._anchor: Tensor | None = None

    def allocate(self, size: int) -> Tensor:
        if self.device == HOST:
            return large_block(size, HOST)
        runtime = torch.get_device_module(self.device)
        self._stream = self._stream or runtime.Stream()
        with runtime.stream(self._stream):
            if self._anchor is None:
                self._anchor = large_block(_ANCHOR_BYTES, self.device)
            return large_block(size, self.device)

    def release(self) -> None:
        self._anchor = None


def pinned(tensor: Tensor, device: torch.device) -> Tensor:
    """Pins a host tensor that is copied to and from the GPU `device`, so the copies can overlap."""
    return tensor.pin_memory() if tensor.device == HOST != device else tensor


@cache
def _two_streams(device: torch.device) -> list[Any]:
    """Returns the same streams each time, because torch caches freed memory for each stream."""
    return [torch.get_device_module(device).Stream() for _ in range(2)]


@contextmanager
def lanes(device: torch.device, wanted: bool) -> Iterator[Iterator[AbstractContextManager[Any]]]:
    """Yields two streams in turn, so that one piece of work uploads while the last downloads. The
    host waits for both at the end. Unless they are `wanted`, all work stays on one stream."""
    if device == HOST or not wanted:
        yield repeat(nullcontext())
        return
    runtime = torch.get_device_module(device)
    runtime.synchronize()
    try:
        yield map(runtime.stream, cycle(_two_streams(device)))
    finally:
        runtime.synchronize()
