"""Adds DeepSeek-V3, and the models that share its architecture."""

from areno.plugin import Loaders, hookimpl, lazy

ARENO_API_VERSION = 3


@hookimpl
def areno_model_adapters() -> Loaders:
    return {"DeepseekV3ForCausalLM": lazy("areno_models_deepseek.model:DEEPSEEK_V3")}


@hookimpl
def areno_tool_parsers() -> Loaders:
    return {
        "deepseek_v3": lazy("areno_models_deepseek.calls:DEEPSEEK_V3"),
        "deepseek_v31": lazy("areno_models_deepseek.calls:DEEPSEEK_V3_1"),
    }
