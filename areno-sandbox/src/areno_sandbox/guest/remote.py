"""A program's process serves calls, and the checker's process makes them as it runs the tests."""

import builtins
import json
import operator
import os
import sys
from collections.abc import Callable
from functools import cache, partial, partialmethod

from .values import decoded, encoded

_LONGEST_FAILURE = 300
_OPERATIONS: dict[str, Callable[..., object]] = {
    "getattr": getattr,
    "setattr": setattr,
    "call": lambda function, arguments, keywords: function(*arguments, **keywords),
    "getitem": operator.getitem,
    "setitem": operator.setitem,
    "bool": bool,
    "len": len,
    "iter": iter,
    "next": next,
    "str": str,
    "repr": repr,
}


class _Pipes:
    def __init__(self, source: int, sink: int) -> None:
        self._source, self._sink = os.fdopen(source, "rb"), os.fdopen(sink, "wb")

    def send(self, *message: object) -> None:
        self._sink.write(json.dumps(message).encode() + b"\n")
        self._sink.flush()

    def receive(self) -> list[object]:
        return json.loads(self._source.readline())


def serve(code: str, files: list[int]) -> None:
    """Loads the program as a module, and answers the checker. Reference 0 is that module."""
    pipes, module = _Pipes(*files), type(sys)("program")
    sys.modules["program"] = module
    objects: list[object] = [module]
    numbers = {id(module): 0}

    def reference_to(value: object) -> int:
        if numbers.setdefault(id(value), len(objects)) == len(objects):
            objects.append(value)
        return numbers[id(value)]

    operations = _OPERATIONS | {
        "load": lambda: exec(compile(code, "<program>", "exec"), vars(module))
    }
    while True:
        name, *data = pipes.receive()
        try:
            operands = [decoded(each, objects.__getitem__) for each in data]
            result = operations[str(name)](*operands)
            arguments = operands[1] if name == "call" else ()  # it may have changed them
            pipes.send("returned", encoded((result, arguments), reference_to))
        except Exception as error:
            kind = next(each for each in type(error).__mro__ if each.__module__ == "builtins")
            pipes.send(kind.__name__, str(error)[:_LONGEST_FAILURE])


class _Program:
    """The checker's end of the pipes. It trusts nothing that arrives."""

    def __init__(self, pipes: _Pipes) -> None:
        self._pipes = pipes
        self.reference = cache(partial(_Reference, self))

    def ask(self, name: str, *operands: object) -> object:
        message = [encoded(each, _number_of) for each in operands]
        try:
            self._pipes.send(name, *message)
            kind, data = self._pipes.receive()
            answer = decoded(data, self.reference)
        except Exception:  # it has ended or answers nonsense, and no test may catch that
            os._exit(1)
        match kind, answer:
            case "returned", (result, tuple(arguments)):
                if name == "call" and isinstance(given := operands[1], tuple):
                    for own, changed in zip(given, arguments, strict=True):
                        _update(own, changed)
                return result
            case "StopIteration", _ if name != "next":  # which would end a test's loop early
                raise RuntimeError("StopIteration")
        error = getattr(builtins, str(kind), None)
        is_error = isinstance(error, type) and issubclass(error, Exception)
        raise (error if error and is_error else RuntimeError)(answer)


class _Reference:
    """An object in the program's process. It equals only itself."""

    __slots__ = ("_number", "_program")
    _number: int
    _program: _Program

    def __init__(self, program: _Program, number: int) -> None:
        object.__setattr__(self, "_program", program)
        object.__setattr__(self, "_number", number)

    def _forward(self, name: str, *operands: object) -> object:
        return self._program.ask(name, self, *operands)

    def __call__(self, *arguments: object, **keywords: object) -> object:
        return self._forward("call", arguments, keywords)


for _name in _OPERATIONS.keys() - {"call"}:
    setattr(_Reference, f"__{_name}__", partialmethod(_Reference._forward, _name))


def _number_of(value: object) -> int:
    if not isinstance(value, _Reference):
        raise TypeError(f"A test can pass data or the program's objects, and no {type(value)}.")
    return value._number


def _update(own: object, changed: object) -> None:
    """Repeats what the program did to an argument."""
    if isinstance(own, list) and isinstance(changed, list):
        own[:] = changed
    elif isinstance(own, dict | set) and isinstance(changed, dict | set) and own != changed:
        own.clear()
        own.update(changed)


def check(preamble: str, names: list[str], steps: list[tuple[str, bool]], files: list[int]) -> None:
    """Binds the program's `names`, runs each step, and reports how many of the tests among them
    passed. A step that is no test prepares the later ones, so they fail with it."""
    *ends, report = files
    program, passed, failures = _Program(_Pipes(*ends)), 0, []
    scope: dict[str, object] = {"__name__": "tests"}

    def attempt(action: Callable[[], object], what: str) -> bool:
        try:
            action()
        except Exception as error:
            failures.append(f"{what}{type(error).__name__} {error}".strip()[:_LONGEST_FAILURE])
            return False
        return True

    def bind() -> None:
        exec(preamble, scope)
        scope.update({name: getattr(program.reference(0), name, None) for name in names})

    # An error in the program's own examples leaves what it had defined, and that is tested.
    has_loaded = attempt(partial(program.ask, "load"), "")
    for source, is_test in steps if attempt(bind, "") else ():
        is_fine = attempt(partial(exec, source, scope), f"{source[:100]}: ")
        passed += is_fine and is_test
        if not (is_fine or is_test):
            passed = max(0, min(passed, sum(counts for _, counts in steps) - 1))
            break
    failures = failures if failures[not has_loaded :] else []
    os.write(report, json.dumps([passed, next(iter(failures), "")]).encode())
    os._exit(0)
