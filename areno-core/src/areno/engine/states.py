"""Slot allocation and prefix caching for recurrent state. No tensors are held here."""

Prefix = tuple[int, tuple[int, ...]]  # an adapter, and tokens


class StatePool:
    def __init__(self, capacity: int) -> None:
        """Makes a pool of `capacity` slots, which must be at least two per running request."""
        self.capacity = capacity
        self.forget()

    def forget(self) -> None:
        self._free = list(reversed(range(self.capacity)))
        self._saved: dict[Prefix, int] = {}  # least recently used first

    def take(self) -> int:
        return self._free.pop() if self._free else self._saved.pop(next(iter(self._saved)))

    def save(self, prefix: Prefix, slot: int) -> None:
        """Takes `slot` back from its request, and caches it as the state after `prefix`."""
        if self._saved.setdefault(prefix, slot) != slot:
            self._free.append(slot)

    def longest(self, whole: Prefix) -> tuple[int, int | None]:
        """Returns the length of the longest saved prefix of `whole`, and that prefix's slot."""
        adapter, tokens = whole
        own = (p for owner, p in self._saved if owner == adapter and len(p) <= len(tokens))
        for prefix in sorted((p for p in own if p[-1] == tokens[len(p) - 1]), key=len)[::-1]:
            if prefix == tokens[: len(prefix)]:
                slot = self._saved[adapter, prefix] = self._saved.pop((adapter, prefix))
                return len(prefix), slot
        return 0, None
