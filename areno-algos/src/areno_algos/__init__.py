"""The stock algorithms and losses."""

from areno.plugin import Loaders, hookimpl, lazy


@hookimpl
def areno_algorithms() -> Loaders:
    return {"grpo": lazy("areno_algos.grpo:GRPO"), "gspo": lazy("areno_algos.grpo:GSPO")}


@hookimpl
def areno_losses() -> Loaders:
    return {"grpo": lazy("areno_algos.losses:grpo"), "gspo": lazy("areno_algos.losses:gspo")}
