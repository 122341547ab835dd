"""Guesses that a text goes on as it did before: in its prompt, its own output or a sibling's.

Tokens are kept as the characters of a string, whose search needs no index and runs in C.
"""

import sys
from collections import deque
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary, WeakValueDictionary

from areno.internal import SequenceState
from areno_drafts.drafter import Drafter
from areno_drafts.pacing import Guess

_MATCH_LENGTHS = 1, 2, 3, 4, 6, 8, 12, 20, 32
_MOST_SIBLINGS = 16


@dataclass(eq=False)
class _Text:
    characters: str = ""


@dataclass(eq=False)
class _Group:
    """Some samples of one prompt. Those that have ended stay until the last one has."""

    texts: deque[_Text] = field(default_factory=lambda: deque(maxlen=_MOST_SIBLINGS))


class NgramDrafter(Drafter):
    def load(self) -> None:
        self._known = WeakKeyDictionary[SequenceState, tuple[_Text, _Group]]()
        self._groups = WeakValueDictionary[Hashable, _Group]()

    def guess(self, sequences: Sequence[SequenceState], depth: int) -> list[list[Guess]]:
        texts = [(*self._up_to_date(each), each.prompt_length) for each in sequences]
        return [_continuation(*each, depth) for each in texts]

    def _up_to_date(self, sequence: SequenceState) -> tuple[_Text, _Group]:
        if sequence not in self._known:
            # No client's speed may tell it what another was answered.
            key = sequence.client, sequence.adapter, *sequence.tokens[: sequence.prompt_length]
            text, group = self._known[sequence] = _Text(), self._groups.setdefault(key, _Group())
            group.texts.append(text)
        text, group = self._known[sequence]
        new = sequence.tokens[len(text.characters) :]  # an image's tokens are negative
        text.characters += "".join([chr(token % sys.maxunicode) for token in new])
        return text, group


def _continuation(own: _Text, group: _Group, prompt_length: int, depth: int) -> list[Guess]:
    """Returns what followed the longest end of `own` where that last stood."""
    text, matched, following = own.characters, 0, ""
    sources = [(text, 0), *((t.characters, prompt_length) for t in group.texts if t is not own)]
    for length in (each for each in _MATCH_LENGTHS if each <= len(text)):
        while sources:  # one that lacks an end lacks every longer end
            source, first = sources[0]
            if (at := source.rfind(text[-length:], max(0, first - length), -1)) >= 0:
                matched, following = length, source[at + length : at + length + depth]
                following *= depth if source is text else 1  # if it is short, the text is in a loop
                break
            del sources[0]
    evidence = enumerate(following[:depth], matched)
    return [Guess(ord(character), length / (length + 3)) for length, character in evidence]
