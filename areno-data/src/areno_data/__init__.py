"""Dataset readers for AReno: tables, Parquet, Arrow and hub datasets."""

from areno.plugin import Loaders, hookimpl, lazy

ARENO_API_VERSION = 4


@hookimpl
def areno_readers() -> Loaders:
    return {
        ".csv": lazy("areno_data.tables:TableRows"),
        ".tsv": lazy("areno_data.tables:TableRows"),
        ".parquet": lazy("areno_data.arrow:read_parquet"),
        ".arrow": lazy("areno_data.arrow:read_arrow"),
        "datasets": lazy("areno_data.library"),
    }
