"""Who holds which slot of recurrent state, and which prefixes have one saved. No tensors here."""

from collections.abc import Sequence


class StatePool:
    def __init__(self, capacity: int) -> None:
        """`capacity` is at least two for every request that can run at once."""
        self.capacity = capacity
        self.forget()

    def forget(self) -> None:
        self._free = list(reversed(range(self.capacity)))
        self._saved: dict[tuple[int, ...], int] = {}  # least recently used first

    def take(self) -> int:
        return self._free.pop() if self._free else self._saved.pop(next(iter(self._saved)))

    def save(self, prefix: Sequence[int], slot: int) -> None:
        """`slot` has the state after `prefix`, and is no longer its taker's."""
        if self._saved.setdefault(tuple(prefix), slot) != slot:
            self._free.append(slot)

    def longest(self, tokens: Sequence[int]) -> tuple[int, int | None]:
        """The length of the longest saved start of `tokens`, and its slot."""
        fitting = (p for p in self._saved if len(p) <= len(tokens) and p[-1] == tokens[len(p) - 1])
        for prefix in sorted(fitting, key=len, reverse=True):
            if prefix == tuple(tokens[: len(prefix)]):
                self._saved[prefix] = self._saved.pop(prefix)
                return len(prefix), self._saved[prefix]
        return 0, None
