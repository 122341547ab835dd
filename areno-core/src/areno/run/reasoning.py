"""Tells a sampled answer's reply from the reasoning before it, for rewards."""

from collections.abc import Sequence

from areno.chat import Chat
from areno.sequences import RolloutSequence
from areno.tokens import ids_of
from areno.tool_parsers import ToolParser, choose_parser

_MARKER_TOKENS = 32  # more than any marker takes


class Reasoning:
    def __init__(self, chat: Chat) -> None:
        start, end = (choose_parser(chat.template) or ToolParser).thinking
        self._chat, self._start, self._end = chat, start.rstrip(), end

    def reply(self, prompt: Sequence[int], response: RolloutSequence) -> str:
        """Empty if the reasoning never ends. The template may have opened it, in the prompt."""
        decode = self._chat.decode
        is_open = decode(ids_of(prompt[-_MARKER_TOKENS:])).rstrip().endswith(self._start)
        _, closed, rest = decode(response.resp_tokens).rpartition(self._end)
        if self._start in rest or (is_open and not closed):
            return ""
        if closed and self._end not in response.text:  # the marker is a special token
            return decode(self._chat.encode(rest), skip_special_tokens=True).strip()
        return response.text.rpartition(self._end)[2].strip()
