"""Adds the Ling family, which checkpoints call Bailing.

Ling's generations share a `model_type`, so only the architecture's name tells them apart.
"""

from areno.plugin import Loaders, hookimpl, lazy

ARENO_API_VERSION = 3

_MODELS = {
    "BailingHybridForCausalLM": "ling3:LING3",
    "BailingMoeV3ForCausalLM": "ling3:LING3",
    "BailingMoeV2ForCausalLM": "ling2:LING2",
    "BailingMoeV2_5ForCausalLM": "lightning:LING2_5",
    "BailingMoeLinearV2ForCausalLM": "lightning:RING_LINEAR",
}


@hookimpl
def areno_model_adapters() -> Loaders:
    return {name: lazy(f"areno_models_bailing.{target}") for name, target in _MODELS.items()}


@hookimpl
def areno_tool_parsers() -> Loaders:
    parsers = {"ling3": "LING3", "glm45": "GLM_4_5", "glm47": "GLM_4_7"}
    return {name: lazy(f"areno_models_bailing.calls:{own}_CALLS") for name, own in parsers.items()}
