"""Chooses a model's device and precision, and moves tensors without blocking."""

import os
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy
import torch
from torch import Tensor

from areno.base.config import AttnBackend, PlannedGpus, Precision, RuntimeConfig
from areno.base.errors import ArenoError
from areno.plugins.registry import installed

HOST = torch.device("cpu")
ALIGNMENT = 256


@dataclass(frozen=True)
class Placement:
    device: torch.device = HOST
    dtype: torch.dtype = torch.float32  # of matrices; vectors stay fp32
    attn_backend: AttnBackend = "auto"
    widens: bool = False  # the device's kernels multiply bf16 matrices by fp32 activations
    quantize: str | None = None  # the format that a frozen model's matrices are kept in

    @classmethod
    def of(cls, runtime: RuntimeConfig) -> "Placement":
        is_planned = isinstance(runtime, PlannedGpus)
        device = torch.device("meta") if is_planned else choose_device(runtime.device)
        dtype = _choose_dtype(runtime.dtype, device)
        return cls(device, dtype, runtime.attn_backend, quantize=runtime.quantize)

    @property
    def activation_dtype(self) -> torch.dtype:
        return torch.float32 if self.widens else self.dtype

    @property
    def on_gpu(self) -> bool:
        return self.device != HOST

    def __str__(self) -> str:
        return f"on {self.device.type} in {str(self.dtype).removeprefix('torch.')}"


ON_HOST = Placement()


def why_no_gpu() -> str | None:
    if not torch.cuda.is_available():
        return "torch sees no GPU" if torch.version.cuda else "this torch is a build for CPUs"
    if torch.cuda.get_device_capability() < (7, 5):
        return f"the {torch.cuda.get_device_name()} is older than Turing (sm_75)"
    return None


def device_warning(wanted: str) -> str | None:
    """Returns a warning if the machine has a GPU that is passed over, or one that is untested."""
    if wanted == "cpu":
        return None
    if reason := why_no_gpu():
        has_one = torch.cuda.is_available() or shutil.which("nvidia-smi")
        return f"Computing on the CPU, not the GPU: {reason}." if has_one else None
    return "AReno is untested on ROCm." if torch.version.hip else None


def _choose_dtype(wanted: Precision, device: torch.device) -> torch.dtype:
    lacks_bf16 = device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0)
    if wanted == "auto":
        wanted = _cpu_dtype() if device == HOST else "float16" if lacks_bf16 else "bfloat16"
    if wanted == "float16" and device == HOST:
        raise ArenoError("--dtype float16 needs a GPU. On a CPU, use bfloat16 or float32.")
    if wanted == "bfloat16" and lacks_bf16:
        raise ArenoError(f"The {torch.cuda.get_device_name()} has no bf16. Use --dtype float16.")
    return getattr(torch, wanted)


def _cpu_dtype() -> Precision:
    """Returns the faster precision, unless a variable asks for one result on every processor."""
    if os.environ.get("ARENO_CPU_FLOAT32") == "1" or "cpu" not in installed().names("kernels"):
        return "float32"
    return "bfloat16" if installed().load("kernels", "cpu").multiplies_bf16 else "float32"


def choose_device(wanted: str) -> torch.device:
    if wanted == "cpu":
        return HOST
    if not (reason := why_no_gpu()):
        return torch.device("cuda", torch.cuda.current_device())
    if wanted != "auto":
        raise ArenoError(f"--device {wanted} cannot work: {reason}. Use --device cpu.")
    return HOST


def upload(values: Any, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """Copies a list, array or host tensor to `device`. A plain copy would wait for queued work."""
    tensor = torch.as_tensor(values, dtype=dtype)
    return tensor if device == HOST else tensor.pin_memory().to(device, non_blocking=True)


def download(tensors: Mapping[str, Tensor]) -> Callable[[], Mapping[str, Tensor]]:
    """Starts copying `tensors` to the host. The returned function waits for the copies, and not for
    work that was queued later."""
    device = next(iter(tensors.values())).device
    if device == HOST:
        return lambda: tensors
    copies = {name: tensor.to(HOST, non_blocking=True) for name, tensor in tensors.items()}
    done = torch.get_device_module(device).Event()
    done.record()

    def wait() -> Mapping[str, Tensor]:
        done.synchronize()
        return copies

    return wait


def large_block(size: int, device: torch.device) -> Tensor:
    """Allocates `size` uninitialised bytes. On a CPU, NumPy gets huge pages and torch does not."""
    if device != HOST:
        return torch.empty(size, dtype=torch.uint8, device=device)
    block = numpy.empty(size + ALIGNMENT, numpy.uint8)
    return torch.from_numpy(block[-block.ctypes.data % ALIGNMENT :][:size])


@contextmanager
def explain_oom(advice: str, is_shared: bool = False) -> Iterator[None]:
    """Adds `advice` to an out-of-memory error. With `is_shared`, other ranks are waiting in a
    collective, so the error keeps its type and ends them all."""
    try:
        yield
    except torch.OutOfMemoryError as error:
        kind = torch.OutOfMemoryError if is_shared else ArenoError
        raise kind(f"The GPU ran out of memory. {advice}") from error
