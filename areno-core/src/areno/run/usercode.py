"""Loads functions from users' Python files, and reports their errors in the users' terms."""

import importlib.util
import inspect
import sys
import traceback
from collections.abc import Callable, Mapping
from importlib.machinery import SourceFileLoader
from pathlib import Path
from typing import Any

from areno.errors import ArenoError, did_you_mean
from areno.registry import KINDS, installed
from areno.run.text import require_file


def load_function(target: str | Path, default_name: str, what: str) -> Callable[..., Any]:
    """`target` is FILE or FILE:FUNCTION."""
    file, _, name = str(target).rpartition(":")
    if not (file and name.isidentifier()):
        file, name = str(target), default_name
    path = Path(file).expanduser()
    require_file(path, what)

    loader = SourceFileLoader(f"_areno_user_{path.stem}", str(path))
    spec = importlib.util.spec_from_loader(loader.name, loader)
    assert spec is not None
    module = sys.modules[loader.name] = importlib.util.module_from_spec(spec)
    # It may import its neighbours. Last, so that a neighbour named like a library hides nothing.
    sys.path.append(str(path.resolve().parent))
    try:
        loader.exec_module(module)
    except (Exception, SystemExit) as error:
        raise ArenoError(f"The {what} {path} failed to load:\n{user_traceback(error)}") from error

    function = getattr(module, name, None)
    if not callable(function):
        names = [key for key, value in vars(module).items() if callable(value)]
        raise ArenoError(
            f"The {what} {path} defines no function '{name}'.{did_you_mean(name, names)} "
            f"Define it, or name another as {path}:FUNCTION."
        )
    return function


def load_named(kind: str, target: str, parameters: Mapping[str, Any]) -> Any:
    """A registered name or FILE:FUNCTION, checked to take one argument and `parameters`."""
    what = KINDS[kind]
    if ".py" in target or ":" in target:
        found = load_function(target, f"{what}_fn", f"{what} file")
    else:
        found = installed().load(kind, target.lower())
    signature = inspect.signature(getattr(found, "terms", found))
    try:
        signature.bind(None, **parameters)
    except TypeError as error:
        raise ArenoError(
            f"The {what} {target} takes ({', '.join(signature.parameters)}): {error}. It is given "
            f"one argument, and {what}_params as keywords."
        ) from error
    return found


def user_traceback(error: BaseException) -> str:
    """The error's traceback without the frames that led to the user's code."""
    ours = ("<frozen ", str(Path(__file__).parents[1]))
    frames = [
        f for f in traceback.extract_tb(error.__traceback__) if not f.filename.startswith(ours)
    ]
    return "".join(traceback.format_list(frames) + traceback.format_exception_only(error)).rstrip()
