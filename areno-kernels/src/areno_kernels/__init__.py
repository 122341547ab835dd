"""Fast CPU and GPU kernels for the ops of `areno.ops`."""

from areno.plugin import Loaders, hookimpl, lazy


@hookimpl
def areno_kernels() -> Loaders:
    return {
        "cpu": lazy("areno_kernels.cpu.table:KERNELS"),
        "cuda": lazy("areno_kernels.gpu.table:KERNELS"),
    }
