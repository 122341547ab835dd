"""Adds the Llama family."""

from areno.plugin import Loaders, hookimpl, lazy


@hookimpl
def areno_model_adapters() -> Loaders:
    return {
        "LlamaForCausalLM": lazy("areno_models_llama.model:LLAMA"),
        "Llama4ForCausalLM": lazy("areno_models_llama.llama4:LLAMA4"),
        "Llama4ForConditionalGeneration": lazy("areno_models_llama.llama4:LLAMA4_WITH_TOWER"),
    }


@hookimpl
def areno_tool_parsers() -> Loaders:
    return {"llama": lazy("areno_models_llama.tools:LLAMA_TOOLS")}
