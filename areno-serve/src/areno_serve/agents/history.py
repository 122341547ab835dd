"""Stores an episode's turns in a size that is linear in its tokens, however it branches."""

from dataclasses import replace
from hashlib import blake2b
from typing import Any, TypeVar

from areno.internal import shared_length
from areno_serve.agents.episode import Turn

T = TypeVar("T")

_BLOCK = 16  # tokens; a turn repeats at most this many that an earlier one holds


class History:
    def __init__(self) -> None:
        self.text_bytes = 0  # of the distinct messages and tools
        self._by_prefix: dict[int, Turn] = {}  # the latest turn with each prefix of whole blocks
        self._by_content: dict[bytes, Any] = {}

    def add(self, whole: Turn) -> Turn:
        """Returns the turn without what an earlier one already holds."""
        prompt, messages = whole.prompt_tokens, [*map(self._one_copy, whole.messages)]
        context, prefixes = prompt + whole.response.resp_tokens, [0]
        for end in range(_BLOCK, len(context) + 1, _BLOCK):
            prefixes.append(hash((prefixes[-1], *context[end - _BLOCK : end])))
        parent = next(filter(None, map(self._by_prefix.get, reversed(prefixes))), None)
        tokens = known = 0
        if parent:
            tokens = shared_length(parent.prompt_tokens + parent.response.resp_tokens, prompt)
            known = shared_length([*map(id, parent.messages)], [*map(id, messages)])
        turn = replace(
            whole,
            new_tokens=prompt[tokens:],
            new_messages=messages[known:],
            tools=self._one_copy(whole.tools),
            parent=parent,
            shared_tokens=tokens,
            shared_messages=known,
        )
        self._by_prefix |= dict.fromkeys(prefixes, turn)
        return turn

    def _one_copy(self, value: T) -> T:
        text = repr(value).encode()
        if (digest := blake2b(text, digest_size=16).digest()) not in self._by_content:
            self._by_content[digest] = value
            self.text_bytes += len(text)
        first: T = self._by_content[digest]
        return first
