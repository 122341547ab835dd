"""This module fetches models and datasets from a hub. It never falls back to another hub."""

from contextlib import nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Any

from areno.base.choices import Hub
from areno.base.errors import ArenoError, import_extra


def download_model(name: str, hub: Hub, patterns: list[str], beside: Path | None = None) -> Path:
    """Downloads the files that match `patterns`, at the revision of the earlier download `beside`
    if there is one, and returns their folder. `name` may end in @REVISION."""
    repository, _, revision = name.partition("@")
    if hub == "modelscope":
        pinned = {"revision": revision} if revision else {}
        return _from_modelscope(repository, repo_type="model", allow_patterns=patterns, **pinned)
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import IncompleteSnapshotError, LocalEntryNotFoundError
    from huggingface_hub.utils.tqdm import disable_progress_bars

    try:
        with nullcontext() if beside else disable_progress_bars():
            # The folder is named for its commit, and the hub may have moved on since.
            commit = beside.name if beside else _commit_of(repository, revision or None)
            fetch = partial(snapshot_download, repository, revision=commit, allow_patterns=patterns)
            with suppress(LocalEntryNotFoundError):  # a file is not cached, and the hub is away
                return Path(fetch())
            return Path(fetch(local_files_only=True))
    except IncompleteSnapshotError as error:
        # Offline, the cache has only what another program needed. Whoever needs more will say so.
        return Path(error.snapshot_path)
    except Exception as error:
        raise _missing(name, "the Hugging Face hub", error, "`hf auth login`") from error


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


def find_dataset(name: str, hub: Hub) -> str:
    """Returns the id or folder that `datasets.load_dataset` takes for the dataset `name`."""
    if hub == "modelscope":
        return str(_from_modelscope(name, repo_type="dataset"))
    if "/" in name:
        return name
    from huggingface_hub import dataset_info

    try:  # the hub redirects an old name with no owner, but `datasets` refuses one
        return dataset_info(name).id
    except Exception as error:
        raise _missing(name, "the Hugging Face hub", error, "`hf auth login`") from error


def _from_modelscope(name: str, **options: Any) -> Path:
    modelscope = import_extra("modelscope", "--model-hub modelscope")
    try:
        return Path(modelscope.snapshot_download(repo_id=name, **options))
    except Exception as error:
        raise _missing(name, "ModelScope", error, "`modelscope login`") from error


def _missing(name: str, hub: str, error: Exception, login: str) -> ArenoError:
    cause = str(error).strip().partition("\n")[0]
    return ArenoError(
        f"{name} is not a file or folder here, and {hub} did not give it: {cause}\n"
        f"Check the name and the network; a gated one needs {login}."
    )
