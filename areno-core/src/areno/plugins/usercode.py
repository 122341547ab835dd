"""Loads functions from users' Python files, and reports the errors in them."""

import importlib.util
import inspect
import re
import sys
import traceback
from collections.abc import Callable, Mapping
from importlib import resources
from importlib.machinery import PathFinder, SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any, Self

import cloudpickle

from areno.base.errors import ArenoError, did_you_mean
from areno.base.import_path import add_users_folder
from areno.base.secrets import quoted_error
from areno.base.text import require_file
from areno.plugins.registry import KINDS, installed

_LONGEST_MESSAGE = 4000


class GivenObject(str):
    """A Python object, such as a function or a list of rows, given in place of a path or a name.

    Its text is a label such as "<reward>", which is what messages and the run's files show.
    """

    value: Any

    def __new__(cls, label: str, value: Any) -> Self:
        given = super().__new__(cls, label)
        given.value = value
        return given

    def __str__(self) -> Self:
        return self  # so that `str(setting)` keeps the object

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles the label alone: a loss that refers to the settings must not carry the rows."""
        return str, (self[:],)

    def __deepcopy__(self, _: object) -> Self:
        return self


def given_object(setting: str | Path) -> Any | None:
    """Returns the object that a setting holds, or None if the setting is a name or a path."""
    if isinstance(setting, GivenObject):
        return setting.value
    if re.fullmatch(r"<\w+>", str(setting)):  # a label that was read from a run's files
        raise ArenoError(f"{setting} was a Python object. Give it to areno.train again.")
    return None


def load_function(
    target: str | Path, default_names: str | tuple[str, ...], what: str
) -> Callable[..., Any]:
    """Loads the function that `target` names as FILE, FILE:FUNCTION or MODULE:FUNCTION."""
    if (given := given_object(target)) is not None:
        return given
    where, name = split_target(str(target))
    path = Path(where).expanduser()
    is_module = bool(name) and not path.is_file() and names_module(where)
    if not is_module:
        require_file(path, what)
    try:
        module = _import_module(where) if is_module else _run_file(path)
    except (Exception, SystemExit) as error:
        raise ArenoError(f"The {what} {path} failed to load:\n{user_traceback(error)}") from None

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


def _import_module(name: str) -> ModuleType:
    """Imports an installed module, or else one in the working folder."""
    package = name.partition(".")[0]
    is_installed = package in sys.modules or importlib.util.find_spec(package)
    if not is_installed and PathFinder.find_spec(package, [str(Path.cwd())]):
        add_users_folder(Path.cwd())
    return importlib.import_module(name)


def _run_file(path: Path) -> ModuleType:
    loader = SourceFileLoader(f"_areno_user_{path.stem}", str(path))
    spec = importlib.util.spec_from_loader(loader.name, loader)
    assert spec is not None
    module = sys.modules[loader.name] = importlib.util.module_from_spec(spec)
    add_users_folder(path.resolve().parent)
    # Compile the source, because cached bytecode can outlive an edit made within the same second.
    exec(loader.source_to_code(path.read_bytes(), str(path)), vars(module))
    cloudpickle.register_pickle_by_value(module)  # no other process could import it
    return module


def is_registered_name(target: str) -> bool:
    """Returns whether `target` has the form of a plugin's name, and not of a file or a function."""
    return bool(re.fullmatch(r"[\w-]+", target))


def algorithm_label(target: str) -> str:
    """Returns a registered name as it is, and of a class only its name."""
    return (split_target(target)[1] or target).strip("<>")


def find_function(kind: str, target: str, usual_names: tuple[str, ...] = ()) -> Any:
    """Loads `target`, which is a registered name or anything that `load_function` takes."""
    if is_registered_name(target):
        return installed().load(kind, target.lower())
    return load_function(target, usual_names or f"{KINDS[kind]}_fn", f"{KINDS[kind]} file")


def load_named(kind: str, target: str, parameters: Mapping[str, Any]) -> Any:
    """Loads `target` as `find_function` does, and checks it takes one argument and `parameters`."""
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


def user_traceback(error: BaseException, *our_files: str) -> str:
    """Returns the traceback of `error`, without core's frames and those in `our_files`, and
    without secrets."""
    ours = ("<frozen ", f"{resources.files('areno')}/", *our_files)
    frames = [
        f for f in traceback.extract_tb(error.__traceback__) if not f.filename.startswith(ours)
    ]
    message = quoted_error("".join(traceback.format_exception_only(error)).rstrip())
    cut = " [...]" if len(message) > _LONGEST_MESSAGE else ""
    return quoted_error("".join(traceback.format_list(frames))) + message[:_LONGEST_MESSAGE] + cut
