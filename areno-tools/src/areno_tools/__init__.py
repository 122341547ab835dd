"""The hooks of areno-tools: commands for before and after a run, trackers and export formats."""

from areno.plugin import Loaders, hookimpl, lazy

ARENO_API_VERSION = 4


@hookimpl
def areno_commands() -> Loaders:
    names = ("init", "chat", "generate", "report", "check", "env")
    loaders = {name: lazy(f"areno_tools.commands:{name}") for name in names}
    return loaders | {
        "eval": lazy("areno_tools.commands:evaluate"),
        "export": lazy("areno_tools.export.command:export"),
        "plugins new": lazy("areno_tools.scaffold.command:new"),
    }


@hookimpl
def areno_trackers() -> Loaders:
    return {
        "report": lazy("areno_tools.report.tracker:RunPage"),
        "tensorboard": lazy("areno_tools.trackers.tensorboard:TensorBoard"),
        "wandb": lazy("areno_tools.trackers.hosted:WeightsAndBiases"),
        "trackio": lazy("areno_tools.trackers.hosted:Trackio"),
    }


@hookimpl
def areno_export_formats() -> Loaders:
    return {"gguf": lazy("areno_tools.export.gguf.writer:GgufWriter")}
