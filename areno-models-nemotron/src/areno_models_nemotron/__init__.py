"""Adds Nemotron-H, and the Nemotron models that share its architecture."""

from areno.plugin import Loaders, hookimpl, lazy

ARENO_API_VERSION = 3


@hookimpl
def areno_model_adapters() -> Loaders:
    return {"NemotronHForCausalLM": lazy("areno_models_nemotron.model:NEMOTRON_H")}
