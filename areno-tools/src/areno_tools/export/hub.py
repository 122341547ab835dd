"""Uploads an export to the Hugging Face Hub."""

import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path

from areno.internal import superseded_files
from areno.plugin import ArenoError
from areno_tools.export.card import CARD_FILE, is_unedited


def push(files: Mapping[str, Path | bytes], repository: str, say: Callable[[str], None]) -> str:
    """Uploads `files` in one commit, and deletes an earlier model's files that conflict."""
    from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi

    try:
        api = HfApi()
        made = api.create_repo(repository, private=True, exist_ok=True)
        present, names = {*api.list_repo_files(made.repo_id)}, {*files}
        if CARD_FILE in present:
            with tempfile.TemporaryDirectory() as cache:
                card = api.hf_hub_download(made.repo_id, CARD_FILE, cache_dir=cache)
                if not is_unedited(Path(card).read_bytes()):
                    names.remove(CARD_FILE)
                    say(f"The {CARD_FILE} of {repository} is yours, and is left as it is.")
        stale = superseded_files(present, names)
        changes: list[CommitOperationAdd | CommitOperationDelete] = [
            *(CommitOperationAdd(name, files[name]) for name in sorted(names)),
            *map(CommitOperationDelete, stale),
        ]
        api.create_commit(made.repo_id, changes, commit_message="Upload the model")
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        raise ArenoError(
            f"The export is saved, but {repository} did not take it: {cause}\nCheck `hf auth "
            "login`, and send the model's files with `hf upload`."
        ) from error
    if stale:
        say(f"Removed the earlier model's {', '.join(stale)} from {repository}.")
    return str(made)
