"""MiniCPM-V. Its language model and its tool calls are Qwen3.5's."""

from areno.plugin import Loaders, hookimpl, lazy


@hookimpl
def areno_model_adapters() -> Loaders:
    return {"MiniCPMV4_6ForConditionalGeneration": lazy("areno_models_minicpm.model:MINICPM_V")}
