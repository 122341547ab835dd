"""Adds MiniCPM-V, which uses Qwen3.5's language model and tool-call format."""

from areno.plugin import Loaders, hookimpl, lazy


@hookimpl
def areno_model_adapters() -> Loaders:
    return {"MiniCPMV4_6ForConditionalGeneration": lazy("areno_models_minicpm.model:MINICPM_V")}
