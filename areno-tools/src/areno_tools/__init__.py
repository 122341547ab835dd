"""This package offers the commands that come before and after a run."""

from areno.plugin import Loaders, hookimpl, lazy

ARENO_API_VERSION = 4


@hookimpl
def areno_commands() -> Loaders:
    names = {"init": "init", "eval": "evaluate", "chat": "chat", "generate": "generate"}
    return {name: lazy(f"areno_tools.commands:{own}") for name, own in names.items()}


@hookimpl
def areno_trackers() -> Loaders:
    names = {"wandb": "WeightsAndBiases", "trackio": "Trackio"}
    return {name: lazy(f"areno.run.trackers:{own}") for name, own in names.items()}


@hookimpl
def areno_export_formats() -> Loaders:
    return {"gguf": lazy("areno_tools.gguf_file:GgufWriter")}
