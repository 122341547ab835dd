"""Quantization: frozen models in int8, int4, NF4, FP8 and MXFP4, and AdamW's moments in 8 bits."""

from areno.plugin import Loaders, hookimpl, lazy

ARENO_API_VERSION = 4


@hookimpl
def areno_optimizer_states() -> Loaders:
    return {"8bit": lazy("areno_quant.moments:ByteMoments")}


@hookimpl
def areno_quantizers() -> Loaders:
    return {
        "int8": lazy("areno_quant.integer:Int8"),
        "int4": lazy("areno_quant.integer:Int4"),
        "nf4": lazy("areno_quant.nf4:NF4"),
    }


@hookimpl
def areno_weight_formats() -> Loaders:
    return {
        "bitsandbytes": lazy("areno_quant.nf4:NF4"),
        "fp8": lazy("areno_quant.fp8:FP8"),
        "mxfp4": lazy("areno_quant.mxfp4:MXFP4"),
    }
