"""What the hardware can do, as torch's own reductions and matrix products measure it."""

import time
from collections.abc import Callable

import torch

from areno.base.device import large_block


def seconds(device: str, work: Callable[[], object]) -> float:
    runtime = torch.get_device_module(device)
    runtime.synchronize()
    start = time.perf_counter()
    work()
    runtime.synchronize()
    return time.perf_counter() - start


def bandwidth(device: str) -> float:
    """Bytes read a second, from a block far larger than any cache. The best of several."""
    size = 1 << (29 if device == "cpu" else 31)
    block = large_block(size, torch.device(device)).view(torch.float32).fill_(1)  # as weights are
    return block.nbytes / min(seconds(device, block.sum) for _ in range(8))


def gemm(device: str, dtype: torch.dtype, side: int | None = None) -> float:
    """Floating-point operations a second, in a large square product. The best of several."""
    side = side or (1536 if device == "cpu" else 8192)
    a, b = torch.randn(2, side, side, device=device, dtype=dtype)
    return 2 * side**3 / min(seconds(device, lambda: a @ b) for _ in range(8))
