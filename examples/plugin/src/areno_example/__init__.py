"""One of each kind of plugin. It uses `areno.plugin` alone."""

from areno.plugin import hookimpl, lazy

ARENO_API_VERSION = 1


@hookimpl
def areno_algorithms():
    return {"best_of_n": lazy("areno_example.algorithm:BestOfN")}


@hookimpl
def areno_losses():
    return {"confident": lazy("areno_example.loss:confident")}


@hookimpl
def areno_model_adapters():
    return {"SmolLM3ForCausalLM": lazy("areno_example.smollm3:SMOLLM3")}


@hookimpl
def areno_tool_parsers():
    return {"bracket": lazy("areno_example.calls:BRACKET")}


@hookimpl
def areno_rewards():
    return {"contains": lazy("areno_example.reward:Contains")}
