"""An OpenAI-compatible server, which can also learn from its traffic."""

from contextlib import suppress
from importlib import import_module

from areno.internal import MissingExtra
from areno.plugin import Loaders, hookimpl, lazy

ARENO_API_VERSION = 4


@hookimpl
def areno_commands() -> Loaders:
    return {name: lazy(f"areno_serve.commands:{name}") for name in ("serve", "online")}


@hookimpl
def areno_sample_sources() -> Loaders:
    return {"agent": _agent_source, "online": lazy("areno_serve.online.source:OnlineSource")}


def _agent_source() -> object:
    with suppress(MissingExtra):  # loading the client lets `areno check` find a broken `openai`
        import_module("areno_serve.agents.clients")
    return import_module("areno_serve.agents.source").AgentSource
