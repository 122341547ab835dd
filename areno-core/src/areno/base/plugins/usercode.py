"""Loads functions from users' Python files, and reports their errors in the users' terms."""

import importlib.util
import inspect
import itertools
import re
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from importlib import resources
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

import cloudpickle

from areno.base.errors import ArenoError, did_you_mean
from areno.base.plugins.registry import KINDS, installed
from areno.base.text import require_file

# The objects that a running `areno.train` call was given, by the names that its settings use.
_given: dict[str, Any] = {}


@contextmanager
def naming_objects() -> Iterator[Callable[[Any], str]]:
    """Yields a function that gives an object a name, which stands for it until the block ends."""
    names: list[str] = []

    def name(thing: Any) -> str:
        stem = re.sub(r"\W", "", getattr(thing, "__name__", type(thing).__name__))
        spellings = (f"<{stem}>" if n == 1 else f"<{stem}_{n}>" for n in itertools.count(1))
        names.append(next(each for each in spellings if each not in _given))
        _given[names[-1]] = thing
        return names[-1]

    try:
        yield name
    finally:
        for each in names:
            del _given[each]


def given_object(name: str) -> Any | None:
    """The object behind a name from `naming_objects`; None for any other name."""
    if not re.fullmatch(r"<\w+>", name):
        return None
    if name not in _given:
        raise ArenoError(f"{name} was a Python object. Give it to areno.train again.")
    return _given[name]


def load_function(
    target: str | Path, default_names: str | tuple[str, ...], what: str
) -> Callable[..., Any]:
    """`target` is FILE, FILE:FUNCTION or MODULE:FUNCTION."""
    if (given := given_object(str(target))) is not None:
        return given
    where, name = split_target(str(target))
    path = Path(where).expanduser()
    is_module = bool(name) and not path.exists() and names_module(where)
    if not is_module:
        require_file(path, what)
    try:
        module = importlib.import_module(where) if is_module else _run_file(path)
    except (Exception, SystemExit) as error:
        raise ArenoError(f"The {what} {path} failed to load:\n{user_traceback(error)}") from error

    usual = (default_names,) if isinstance(default_names, str) else default_names
    name = name or next((each for each in usual if hasattr(module, each)), usual[0])
    function = getattr(module, name, None)
    if not callable(function):
        names = [key for key, value in vars(module).items() if callable(value)]
        raise ArenoError(
            f"The {what} {path} defines no function '{name}'.{did_you_mean(name, names)} "
            f"Define it, or name another as {path}:FUNCTION."
        )
    return function


def split_target(target: str) -> tuple[str, str]:
    where, _, name = target.rpartition(":")
    return (where, name) if where and name.isidentifier() else (target, "")


def names_module(where: str) -> bool:
    return not where.endswith(".py") and all(map(str.isidentifier, where.split(".")))


def _run_file(path: Path) -> ModuleType:
    loader = SourceFileLoader(f"_areno_user_{path.stem}", str(path))
    spec = importlib.util.spec_from_loader(loader.name, loader)
    assert spec is not None
    module = sys.modules[loader.name] = importlib.util.module_from_spec(spec)
    # It may import its neighbours. Last, so that a neighbour named like a library hides nothing.
    sys.path.append(str(path.resolve().parent))
    # From the source: cached bytecode can outlive an edit made within the same second.
    exec(loader.source_to_code(path.read_bytes(), str(path)), vars(module))
    cloudpickle.register_pickle_by_value(module)  # no other process could import it
    return module


def find_function(kind: str, target: str) -> Any:
    """A registered name, or what `load_function` takes."""
    if re.fullmatch(r"[\w-]+", target):
        return installed().load(kind, target.lower())
    return load_function(target, f"{KINDS[kind]}_fn", f"{KINDS[kind]} file")


def load_named(kind: str, target: str, parameters: Mapping[str, Any]) -> Any:
    """`find_function`, checked to take one argument and `parameters`."""
    what, found = KINDS[kind], find_function(kind, target)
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
    ours = ("<frozen ", f"{resources.files('areno')}/")
    frames = [
        f for f in traceback.extract_tb(error.__traceback__) if not f.filename.startswith(ours)
    ]
    return "".join(traceback.format_list(frames) + traceback.format_exception_only(error)).rstrip()
