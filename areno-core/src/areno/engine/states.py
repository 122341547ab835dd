"""Slot allocation and prefix caching for recurrent state. No tensors are held here."""

from collections.abc import Sequence


class StatePool:
    def __init__(self, capacity: int) -> None:
        """Makes a pool of `capacity` slots, which must be at least two per running request."""
        self.capacity = capacity
        self.forget()

    def forget(self) -> None:
        self._free = list(reversed(range(self.capacity)))
        self._saved: dict[tuple[int, ...], int] = {}  # least recently used first

    def take(self) -> int:
        return self._free.pop() if self._free else self._saved.pop(next(iter(self._saved)))

    def save(self, prefix: Sequence[int], slot: int) -> None:
        """Takes `slot` back from its request, and caches it as the state after `prefix`."""
        if self._saved.setdefault(tuple(prefix), slot) != slot:
            self._free.append(slot)

    def longest(self, tokens: Sequence[int]) -> tuple[int, int | None]:
        """Returns the length of the longest saved prefix of `tokens`, and that prefix's slot."""
        fitting = (p for p in self._saved if len(p) <= len(tokens) and p[-1] == tokens[len(p) - 1])
        for prefix in sorted(fitting, key=len, reverse=True):
            if prefix == tuple(tokens[: len(prefix)]):
                self._saved[prefix] = self._saved.pop(prefix)
                return len(prefix), self._saved[prefix]
        return 0, None
