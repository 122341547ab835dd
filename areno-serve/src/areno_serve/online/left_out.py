"""Counts the episodes that are not trained on, by cause."""

import threading
from collections import Counter
from collections.abc import Callable

_CAUSES = {
    "no_reward": "no reward was set",
    "no_turns": "the session ended before any reply",
    "expired": "the session was not ended within --session-timeout-s",
    "too_stale": "more than --max-staleness steps had passed",
    "holds_a_key": "the text had an API key in it",
    "too_long": "it was too long to train",
    "bad_score": "its score was not a number within the limit",
    "reward_failed": "--reward kept failing on it while it scored others",
    "damaged": "its file was damaged",
}


class LeftOut:
    """Any thread may use this. It warns at each cause's 1st, 10th and 100th episode, and so on,
    and of each episode that is given a name."""

    def __init__(self, say: Callable[[str], None]) -> None:
        self._say, self._lock = say, threading.Lock()
        self._ever: Counter[str] = Counter()
        self._taken: Counter[str] = Counter()

    def add(self, cause: str, name: str = "", detail: str = "") -> None:
        with self._lock:
            self._ever[cause] += 1
            if name:
                self._say(f"Warning: {name} is left out: {_CAUSES[cause]}. {detail}".rstrip())
            elif cause != "no_turns" and str(self._ever[cause]).rstrip("0") == "1":
                self._say(f"Warning: {self._worded(cause)}")

    def take(self) -> dict[str, int]:
        """Returns each cause's count since the last call."""
        with self._lock:
            new, self._taken = self._ever - self._taken, self._ever.copy()
        return {cause: new[cause] for cause in _CAUSES}

    def sum_up(self) -> None:
        with self._lock:
            for cause in self._ever:
                self._say(f"In all, {self._worded(cause)}")

    def _worded(self, cause: str) -> str:
        count = self._ever[cause]
        episodes = "1 episode was" if count == 1 else f"{count} episodes were"
        return f"{episodes} left out, because {_CAUSES[cause]}."
