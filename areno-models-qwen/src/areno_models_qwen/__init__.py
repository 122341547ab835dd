"""Adds the Qwen family."""

from areno.plugin import Loaders, hookimpl, lazy

ARENO_API_VERSION = 4

_MODELS = {
    "Qwen2ForCausalLM": "dense:QWEN2",
    "Qwen3ForCausalLM": "dense:QWEN3",
    "Qwen3MoeForCausalLM": "sparse:QWEN3_MOE",
    "Qwen2_5_VLForConditionalGeneration": "dense_vision:QWEN2_5_VL",
    "Qwen3VLForConditionalGeneration": "dense_vision:QWEN3_VL",
    "Qwen3VLMoeForConditionalGeneration": "dense_vision:QWEN3_VL_MOE",
    "Qwen3NextForCausalLM": "next:QWEN3_NEXT",
    "Qwen3_5ForCausalLM": "hybrid:QWEN3_5",
    "Qwen3_5TextForCausalLM": "hybrid:QWEN3_5",  # text-only reward models resolve to this name
    "Qwen3_5MoeForCausalLM": "hybrid:QWEN3_5",
    "Qwen3_5ForConditionalGeneration": "vision:QWEN3_5_WITH_VISION",
    "Qwen3_5MoeForConditionalGeneration": "vision:QWEN3_5_WITH_VISION",
}


@hookimpl
def areno_model_adapters() -> Loaders:
    return {name: lazy(f"areno_models_qwen.{target}") for name, target in _MODELS.items()}


@hookimpl
def areno_tool_parsers() -> Loaders:
    return {
        "hermes": lazy("areno_models_qwen.hermes:HERMES"),
        "qwen_xml": lazy("areno_models_qwen.xml_calls:QWEN_XML"),
    }
