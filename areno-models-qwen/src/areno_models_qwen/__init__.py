"""The Qwen family."""

from areno.plugin import Loaders, hookimpl, lazy


@hookimpl
def areno_model_adapters() -> Loaders:
    return {
        "Qwen2ForCausalLM": lazy("areno_models_qwen.dense:QWEN2"),
        "Qwen3ForCausalLM": lazy("areno_models_qwen.dense:QWEN3"),
    }


@hookimpl
def areno_tool_parsers() -> Loaders:
    return {"hermes": lazy("areno_models_qwen.hermes:HERMES")}
