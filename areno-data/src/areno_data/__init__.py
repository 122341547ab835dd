"""Dataset readers for AReno: tables, Parquet, Arrow and hub datasets."""

from areno.plugin import Loaders, hookimpl

ARENO_API_VERSION = 4


@hookimpl
def areno_readers() -> Loaders:
    return {}
