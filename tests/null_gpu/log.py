"""The log of a run: what its processes printed, among the lines that the driver wrote for them."""

import re
from collections import defaultdict
from dataclasses import dataclass

_EVENT = re.compile(r"\[null-gpu (\d+)\] (\w+) (.*)\n")


@dataclass(frozen=True)
class Log:
    text: str

    @property
    def output(self) -> str:
        return _EVENT.sub("", self.text)

    @property
    def steps(self) -> list[int]:
        return [*map(int, re.findall(r"^step (\d+)", self.output, re.MULTILINE))]

    def events(self, kind: str) -> dict[int, list[str]]:
        """Returns the rest of each of the driver's lines of one kind, by process and in order."""
        found = defaultdict(list)
        for process, own_kind, rest in _EVENT.findall(self.text):
            if own_kind == kind:
                found[int(process)].append(rest)
        return dict(found)

    def count(self, kind: str) -> int:
        return sum(map(len, self.events(kind).values()))

    def after(self, pattern: str) -> "Log":
        """Returns what was logged after the first match of `pattern`."""
        match = re.search(pattern, self.text)
        assert match, f"Nothing matches {pattern!r} in:\n{self.output}"
        return Log(self.text[match.end() :])

    @property
    def pinned_bytes(self) -> int:
        """The sum of each process's peak."""
        return sum(int(peaks[-1]) for peaks in self.events("pinned_peak").values())

    @property
    def device_bytes(self) -> int:
        """The peak on the fullest GPU, without its context."""
        return max(int(peaks[-1]) for peaks in self.events("device_peak").values())

    def segment_bytes(self) -> list[list[int]]:
        """Returns each process's expandable segments' peak sizes, with the oldest segment first."""
        found = []
        for lines in self.events("segment").values():
            peaks: dict[str, int] = defaultdict(int)
            for address, size in map(str.split, lines):
                peaks[address] = max(peaks[address], int(size))
            found.append([*peaks.values()])
        return found
