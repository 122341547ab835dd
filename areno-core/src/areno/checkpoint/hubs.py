"""Downloads from the Hugging Face hub or ModelScope. One hub never stands in for the other."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from pathlib import Path

from areno.base.config import Hub
from areno.base.errors import ArenoError, import_extra

_HUBS = {
    "hf": ("the Hugging Face hub", "hf auth login"),
    "modelscope": ("ModelScope", "modelscope login"),
}


def download_model(name: str, hub: Hub, patterns: list[str], beside: Path | None = None) -> Path:
    """Downloads the files that match `patterns`, at the revision of the earlier download `beside`
    if there is one, and returns their folder. `name` may end in @REVISION."""
    repository, _, revision = name.partition("@")
    if hub == "modelscope":
        pinned = {"revision": revision} if revision else {}
        fetch = import_extra("modelscope", "--model-hub modelscope").snapshot_download
        with hub_errors(repository, hub):
            options = {"repo_type": "model", "allow_patterns": patterns, **pinned}
            return Path(fetch(repo_id=repository, **options))
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import IncompleteSnapshotError, LocalEntryNotFoundError
    from huggingface_hub.utils.tqdm import disable_progress_bars

    with hub_errors(name, hub), nullcontext() if beside else disable_progress_bars():
        # The folder is named for its commit, and the hub may have moved on since.
        commit = beside.name if beside else _commit_of(repository, revision or None)
        fetch = partial(snapshot_download, repository, revision=commit, allow_patterns=patterns)
        try:
            with suppress(LocalEntryNotFoundError):  # a file is not cached, and the hub is away
                return Path(fetch())
            return Path(fetch(local_files_only=True))
        except IncompleteSnapshotError as error:
            # Offline, the cache may hold part of the model. A missing file is reported when read.
            return Path(error.snapshot_path)


def _commit_of(repository: str, revision: str | None) -> str | None:
    """Resolves a revision through the model's config, as `transformers` does. A mirror may list a
    branch at another commit than the one whose files it has."""
    from huggingface_hub import hf_hub_download

    with suppress(Exception):  # an adapter has no such file, and the download names any other cause
        return Path(hf_hub_download(repository, "config.json", revision=revision)).parent.name
    return revision


def may_be_on_hub(name: str) -> bool:
    parts = name.partition("@")[0].split("/")
    return not (len(parts) > 2 or name.startswith((".", "/", "~")) or Path(parts[0]).is_dir())


@contextmanager
def hub_errors(name: str, hub: str) -> Iterator[None]:
    """Turns a failure to fetch the model or dataset `name` into an error that says what to do."""
    title, login = _HUBS[hub]
    try:
        yield
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        raise ArenoError(
            f"{name} is not a file or folder here, and {title} did not give it: {cause}\n"
            f"Check the name and the network; a gated one needs `{login}`."
        ) from error
