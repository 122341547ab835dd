"""This module measures what the hardware can do, and so the least time that some work can take."""

import subprocess
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch

from areno.checkpoint.build import build_skeleton
from areno.checkpoint.source import Source
from areno.hardware.device import large_block


def seconds(device: str, work: Callable[[], object]) -> float:
    runtime = torch.get_device_module(device)
    runtime.synchronize()
    start = time.perf_counter()
    work()
    runtime.synchronize()
    return time.perf_counter() - start


def bandwidth(device: str, size: int | None = None) -> float:
    """Bytes read a second, from a block far larger than any cache. The best of several."""
    size = size or 1 << (29 if device == "cpu" else 31)
    block = large_block(size, torch.device(device)).view(torch.float32).fill_(1)  # as weights are
    return block.nbytes / min(seconds(device, block.sum) for _ in range(8))


def gemm(device: str, dtype: torch.dtype, side: int | None = None) -> float:
    """Floating-point operations a second, in a large square product. The best of several."""
    side = side or (1536 if device == "cpu" else 8192)
    a, b = torch.randn(2, side, side, device=device, dtype=dtype)
    return 2 * side**3 / min(seconds(device, lambda: a @ b) for _ in range(8))


def peak_flops(precision: str) -> float:
    """Returns the processor's operations a second, in FP32 or BF16, with no memory read."""
    with tempfile.TemporaryDirectory() as folder:
        source, program = Path(__file__).with_name("peak.cpp"), Path(folder, "peak")
        flags = ["-std=c++17", "-O2", "-march=native", "-ffp-contract=fast", "-pthread"]
        subprocess.run(["c++", *flags, f"-D{precision}", source, "-o", program], check=True)
        return float(subprocess.check_output([program, str(torch.get_num_threads())]))


@dataclass(frozen=True)
class Floor:
    """A `Floor` counts only a model's matrix products, and the reading of its weights."""

    layer_weights: int
    head_weights: int
    flops: float
    bandwidth: float

    @classmethod
    def of(cls, checkpoint: str) -> "Floor":
        model = build_skeleton(Source(checkpoint))
        layers = sum(weight.numel() for weight in model.layers.parameters())
        flops = max(map(peak_flops, ("FP32", "BF16")))
        head = model.head_weight.numel()
        # A larger block is read more slowly, as it misses the TLB, so this is the weights' size.
        return cls(layers, head, flops, bandwidth("cpu", 4 * ((layers + head) // 2)))

    def __str__(self) -> str:
        return f"peak {self.flops / 1e9:.0f} GFLOP/s and {self.bandwidth / 1e9:.1f} GB/s"

    def forward(self, tokens: float, targets: float = 0) -> float:
        """Returns the seconds for `tokens` to pass the layers, and `targets` the head."""
        return 2 * (tokens * self.layer_weights + targets * self.head_weights) / self.flops

    def decode(self, sequences: int, steps: int, weight_bytes: float) -> float:
        """Returns the seconds for `steps` decode steps, each of which reads every weight."""
        reading = weight_bytes * (self.layer_weights + self.head_weights) / self.bandwidth
        return steps * max(reading, self.forward(sequences, sequences))
