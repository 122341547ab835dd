"""Dataset readers and layouts for AReno: tables, documents, archives, chat exports and hubs."""

from areno.plugin import Loaders, hookimpl, lazy

ARENO_API_VERSION = 4

WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
DOCUMENTS = (".txt", ".md", ".markdown", ".rst")
COMPRESSED = (".gz", ".bz2", ".xz", ".zst")
ARCHIVES = (".zip", ".tar", ".tgz")
_READERS = {
    (".csv", ".tsv"): "tables:read_delimited",
    (".parquet",): "arrow:read_parquet",
    (".arrow", ".feather"): "arrow:read_arrow",
    WORKBOOKS: "workbooks:read_workbook",
    DOCUMENTS: "documents:read_document",
    COMPRESSED: "archives:read_compressed",
    ARCHIVES: "archives:read_archive",
    ("datasets",): "library",
}
_LAYOUTS = {
    "chatgpt": "assistant_apps:ChatGPT",
    "claude": "assistant_apps:Claude",
    "gemini": "assistant_apps:Gemini",
    "open_webui": "assistant_apps:OpenWebUI",
    "messenger": "messengers:Messenger",
    "single_messages": "threads:SingleMessages",
    "squad": "wrappers:Squad",
    "wrapper": "wrappers:Wrapper",
}


@hookimpl
def areno_readers() -> Loaders:
    return {
        name: lazy(f"areno_data.{target}") for names, target in _READERS.items() for name in names
    }


@hookimpl
def areno_layouts() -> Loaders:
    return {name: lazy(f"areno_data.layouts.{target}") for name, target in _LAYOUTS.items()}
