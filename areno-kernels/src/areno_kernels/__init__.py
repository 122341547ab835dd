"""Fast, batch-invariant replacements for the ops of `areno.ops`."""

from areno.plugin import Loaders, hookimpl, lazy


@hookimpl
def areno_kernels() -> Loaders:
    return {"cpu": lazy("areno_kernels.cpu:KERNELS")}
