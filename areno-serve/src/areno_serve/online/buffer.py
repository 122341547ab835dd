"""The buffer holds the episodes that have ended, and hands them out in groups.

The server's thread fills it, and the run's thread empties it.
"""

import threading
from collections import Counter, defaultdict
from dataclasses import dataclass, field

from areno_serve.online.journal import EndedEpisode
from areno_serve.online.left_out import LeftOut


@dataclass
class Ledger:
    """A ledger says which episodes are done with: all before `next_number` that are not `owed`."""

    next_number: int = 0
    owed: set[int] = field(default_factory=set)

    def is_done(self, number: int) -> bool:
        return number < self.next_number and number not in self.owed


class Buffer:
    def __init__(self, group_size: int, ledger: Ledger, left_out: LeftOut) -> None:
        self.lock = threading.RLock()
        self.ledger, self.left_out = ledger, left_out
        self.open_tasks: Counter[str | None] = Counter()  # sessions that are open, by task
        self.ready = 0  # episodes that have been handed out, and are not yet trained
        self.set_aside = 0  # those of them that the reward keeps failing on, and that take no room
        self._group_size = group_size
        self._waiting: dict[object, list[EndedEpisode]] = defaultdict(list)

    def new_number(self) -> int:
        with self.lock:
            self.ledger.owed.add(number := self.ledger.next_number)
            self.ledger.next_number += 1
            return number

    def add(self, episode: EndedEpisode) -> None:
        with self.lock:
            self._waiting[episode.task_id or episode.number].append(episode)

    def backlog(self) -> int:
        """Counts the episodes that wait for training, and not for the rest of their group."""
        with self.lock:
            whole = (own for own in self._waiting.values() if self._is_whole(own))
            return self.ready - self.set_aside + sum(map(len, whole))

    def groups(self, wanted: int, overdue_step: int) -> list[list[EndedEpisode]]:
        """Hands out the oldest groups that are whole, or that began by `overdue_step`, if they
        have `wanted` episodes between them. Until then, a later episode can still join one."""
        with self.lock:
            chosen, count = [], 0
            for key, own in self._waiting.items():
                if count < wanted and (self._is_whole(own) or own[0].step <= overdue_step):
                    chosen.append(key)
                    count += min(len(own), self._group_size)
            if not chosen or count + self._surplus(chosen) < wanted:
                return []
            found = [self._waiting[key][: self._group_size] for key in chosen]
            for key in chosen:
                if rest := self._waiting.pop(key)[self._group_size :]:
                    self._waiting[key] = rest
            self.ready += count
            return found

    def settle(self, episode: EndedEpisode) -> None:
        with self.lock:
            self.ledger.owed.discard(episode.number)
            self.ready -= 1

    def _surplus(self, keys: list[object]) -> int:
        return sum(max(0, len(self._waiting[key]) - self._group_size) for key in keys)

    def _is_whole(self, own: list[EndedEpisode]) -> bool:
        task = own[0].task_id
        return not (task and self.open_tasks[task]) or len(own) >= self._group_size
