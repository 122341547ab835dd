"""The import path of our processes: never the working folder, and a user's folder only on request.

loky starts a worker with `python -m`, and its resource trackers with `python -c`. Both put the
working folder first on the path, unless PYTHONSAFEPATH is set. A worker then takes over the path of
the process that started it, so it can import whatever a script or a notebook could.
"""

import dis
import multiprocessing
import os
import sys
import traceback
from collections.abc import Callable
from functools import cache
from importlib import machinery
from pathlib import Path
from types import ModuleType
from typing import Any

_SAFE_PATH, _OURS = "PYTHONSAFEPATH", "areno"
_USERS_MARK = "/./."  # ends a path entry, so that workers know it too. Python itself ignores it


def safe_environment() -> dict[str, str]:
    """Returns the addition to a new worker's environment. Start its work through `run_as_usual`."""
    _start_resource_trackers()
    return {_SAFE_PATH: os.environ.get(_SAFE_PATH) or _OURS}


def run_as_usual(target: Callable[..., object], *arguments: Any) -> None:
    """Calls `target`, in a process whose own children start as they would anywhere else."""
    _unset_ours()  # or a user's script could not import from its own folder
    multiprocessing.set_start_method(None, force=True)  # loky has made itself the default
    target(*arguments)


def add_users_folder(folder: Path) -> None:
    """Lets users' code import from `folder`. It goes last, so that it shadows no library."""
    if (entry := f"{folder}{_USERS_MARK}") not in sys.path:
        sys.path.append(entry)


@cache
def _start_resource_trackers() -> None:
    """The trackers take no environment of their own, so ours is changed while they start."""
    from multiprocessing import resource_tracker

    from loky.backend import resource_tracker as lokys_tracker

    os.environ[_SAFE_PATH] = os.environ.get(_SAFE_PATH) or _OURS
    try:
        resource_tracker.ensure_running()
        lokys_tracker.ensure_running()
    finally:
        _unset_ours()


def _unset_ours() -> None:
    if os.environ.get(_SAFE_PATH) == _OURS:
        os.environ.pop(_SAFE_PATH, None)


class _UsersFinder(machinery.FileFinder):
    """Hides a user's folder from libraries that try an optional import, such as `sklearn`."""

    def __init__(self, entry: str) -> None:
        if not entry.endswith(_USERS_MARK):
            raise ImportError  # the next path hook takes it
        sources = machinery.SourceFileLoader, machinery.SOURCE_SUFFIXES
        extensions = machinery.ExtensionFileLoader, machinery.EXTENSION_SUFFIXES
        super().__init__(entry.removesuffix(_USERS_MARK), extensions, sources)

    def find_spec(
        self, fullname: str, target: ModuleType | None = None
    ) -> machinery.ModuleSpec | None:
        spec = super().find_spec(fullname, target)
        return None if spec and _is_imported_by_library() else spec


def _is_imported_by_library() -> bool:
    """Returns whether this import is a library's own statement, or its probe for a module.
    A name that a library was handed, as in a pickle, is the user's."""
    is_probe = False
    for frame, _ in traceback.walk_stack(sys._getframe()):
        module, code = str(frame.f_globals.get("__name__")), frame.f_code
        is_probe |= module in ("importlib.util", "importlib.metadata")
        if not module.startswith(("importlib", __name__)):
            is_library = (
                module.partition(".")[0] in sys.stdlib_module_names
                or "-packages/" in code.co_filename
                or str(frame.f_globals.get("__package__")).startswith("areno")
            )
            is_statement = dis.opname[code.co_code[frame.f_lasti]] == "IMPORT_NAME"
            return is_library and (is_probe or is_statement)
    return False


# A worker imports this before any library, as it unpickles `run_as_usual`.
sys.path_hooks.insert(0, _UsersFinder)
for _entry in filter(lambda entry: str(entry).endswith(_USERS_MARK), sys.path):
    sys.path_importer_cache.pop(_entry, None)
