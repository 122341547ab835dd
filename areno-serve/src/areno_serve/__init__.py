"""An OpenAI-compatible server."""

from areno.plugin import Loaders, hookimpl, lazy


@hookimpl
def areno_commands() -> Loaders:
    return {"serve": lazy("areno_serve.cli:serve")}
