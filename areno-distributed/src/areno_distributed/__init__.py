"""Several ranks for AReno: tensor, data and context parallelism."""

from areno.plugin import Loaders, hookimpl

ARENO_API_VERSION = 4


@hookimpl
def areno_parallelism() -> Loaders:
    return {}
