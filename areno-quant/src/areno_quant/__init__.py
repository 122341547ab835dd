"""Quantizes frozen models to NF4, and reads NF4, FP8 and MXFP4 checkpoints."""

from areno.plugin import Loaders, hookimpl, lazy


@hookimpl
def areno_quantizers() -> Loaders:
    return {"nf4": lazy("areno_quant.nf4:NF4")}


@hookimpl
def areno_weight_formats() -> Loaders:
    return {
        "bitsandbytes": lazy("areno_quant.nf4:NF4"),
        "fp8": lazy("areno_quant.fp8:FP8"),
        "mxfp4": lazy("areno_quant.mxfp4:MXFP4"),
    }
