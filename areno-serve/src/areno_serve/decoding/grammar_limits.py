"""Limits on the time and memory that a client's schema can cost.

A schema is measured before anything compiles it. The compiler recurses in native code, where a
stack overflow would end the server, so each grammar is also tried first in a process of its own.
"""

import hashlib
import json
import resource
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any

import psutil
from llguidance import LLMatcher

from areno.internal import ProcessDied, ProcessPool
from areno_serve.errors import ApiError

MAX_SCHEMA_OBJECTS = 1000
MAX_REQUIRED_NAMES = 1000
MAX_SCHEMA_BYTES = 256 << 10  # for all of a request's schemas
_COMPILE_SECONDS = 3  # for all of a request's grammars
_COMPILE_BYTES = 1 << 30
# The trial has less stack than the server's threads, so what passes there is safe here.
_TRIAL_STACK_BYTES = 4 << 20
_REMEMBERED = 4096


def check_schemas(by_param: Mapping[str, Sequence[Any]]) -> None:
    size = 0
    for param, schemas in by_param.items():
        if (size := size + len(json.dumps(schemas))) > MAX_SCHEMA_BYTES:
            raise ApiError(f"The schemas to enforce are over {MAX_SCHEMA_BYTES >> 10} KiB.", param)
        for objects in map(_objects_in, schemas):
            if len(objects) > MAX_SCHEMA_OBJECTS:
                raise ApiError(
                    f"A schema in '{param}' has over {MAX_SCHEMA_OBJECTS} objects.", param
                )
            lists = (each.get("required") for each in objects)
            if sum(len(each) for each in lists if isinstance(each, list)) > MAX_REQUIRED_NAMES:
                raise ApiError(
                    f"A schema in '{param}' requires over {MAX_REQUIRED_NAMES} names.", param
                )


def _objects_in(value: Any) -> list[Mapping[str, Any]]:
    if isinstance(value, Mapping):
        return [value, *_objects_in(list(value.values()))]
    return (
        [inner for each in value for inner in _objects_in(each)] if isinstance(value, list) else []
    )


class GrammarTrials:
    """Compiles grammars in other processes, which start when they are first needed."""

    def __init__(self) -> None:
        self._pool = ProcessPool(2, _limited_thread)
        self._faults: dict[bytes, str] = {}

    def for_one_request(self) -> Callable[[str], str]:
        """Returns a function that gives a grammar's fault, or "". It raises if the grammar crashes
        the compiler, or once the request's grammars have taken too long."""
        seconds_left = float(_COMPILE_SECONDS)

        def fault_of(grammar: str) -> str:
            nonlocal seconds_left
            key = hashlib.sha256(grammar.encode()).digest()
            if (fault := self._faults.get(key)) is not None:
                return fault
            trial = partial(
                self._pool.call, partial(_compile, grammar=grammar), max(seconds_left, 0)
            )
            try:
                fault, seconds = self._pool.submit(trial).result()
            except (TimeoutError, ProcessDied) as error:
                raise ApiError("A schema is too costly to enforce. Simplify it.") from error
            seconds_left -= seconds
            if len(self._faults) >= _REMEMBERED:
                self._faults.clear()
            self._faults[key] = fault
            return fault

        return fault_of

    def close(self) -> None:
        self._pool.close()


def _limited_thread() -> ThreadPoolExecutor:
    threading.stack_size(_TRIAL_STACK_BYTES)
    (thread := ThreadPoolExecutor(1)).submit(int).result()  # the thread starts before the limit
    most = psutil.Process().memory_info().vms + _COMPILE_BYTES
    with suppress(ValueError, OSError):  # the limit is lower already, or the system has none
        resource.setrlimit(resource.RLIMIT_AS, (most, most))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    return thread


def _compile(thread: ThreadPoolExecutor, grammar: str) -> tuple[str, float]:
    start = time.perf_counter()
    fault = thread.submit(LLMatcher.validate_grammar, grammar).result()
    return fault[:1000], time.perf_counter() - start
