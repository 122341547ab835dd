"""Runs the architectures of `transformers` that have no adapter of their own."""

from areno.plugin import Loaders, hookimpl, lazy

ARENO_API_VERSION = 3


@hookimpl
def areno_model_fallbacks() -> Loaders:
    return {"transformers": lazy("areno_models_transformers.adapter:adapter_for")}


@hookimpl
def areno_classifiers() -> Loaders:
    return {"transformers": lazy("areno_models_transformers.classifier:Classifier")}


@hookimpl
def areno_tool_parsers() -> Loaders:
    return {
        "gpt_oss": lazy("areno_models_transformers.harmony:HARMONY"),
        "mistral": lazy("areno_models_transformers.mistral_calls:MISTRAL"),
        "mistral_list": lazy("areno_models_transformers.mistral_calls:MISTRAL_LISTED"),
    }
