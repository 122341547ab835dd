"""An OpenAI-compatible server."""

from areno.plugin import Loaders, hookimpl, lazy


@hookimpl
def areno_commands() -> Loaders:
    return {"serve": lazy("areno_serve.cli:serve")}


@hookimpl
def areno_proxies() -> Loaders:
    return {
        "server": lazy("areno_serve.proxy:Proxy"),
        "client": lazy("areno_serve.clients:new_client"),
    }
