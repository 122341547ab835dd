"""A result that may still be waiting for reward functions."""

from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

T = TypeVar("T")


@dataclass(frozen=True)
class Pending(Generic[T]):
    result: Callable[[], T]  # this waits for the calls
    calls: list[Future[Any]] = field(default_factory=list)

    @property
    def is_ready(self) -> bool:
        """Forgets the calls that have returned, because this is asked at every decode step."""
        while self.calls and self.calls[-1].done():
            self.calls.pop()
        return not self.calls
