"""This package is an OpenAI-compatible server, which can also learn from its traffic."""

from areno.plugin import Loaders, hookimpl, lazy


@hookimpl
def areno_commands() -> Loaders:
    return {name: lazy(f"areno_serve.commands:{name}") for name in ("serve", "online")}


@hookimpl
def areno_proxies() -> Loaders:
    return {
        "server": lazy("areno_serve.agents.proxy:Proxy"),
        "runner": lazy("areno_serve.agents.runner:EpisodeRunner"),
        # Core does not use this, but `areno check` loads it, and so finds a broken `openai`.
        "client": lazy("areno_serve.agents.clients:new_client"),
    }
