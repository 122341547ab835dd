"""Adds the Gemma 4 family."""

from areno.plugin import Loaders, hookimpl, lazy

ARENO_API_VERSION = 2


@hookimpl
def areno_model_adapters() -> Loaders:
    return {
        "Gemma4ForCausalLM": lazy("areno_models_gemma.text:GEMMA4"),
        "Gemma4ForConditionalGeneration": lazy("areno_models_gemma.vision:GEMMA4_WITH_VISION"),
    }


@hookimpl
def areno_tool_parsers() -> Loaders:
    return {"gemma4": lazy("areno_models_gemma.calls:GEMMA4_CALLS")}
