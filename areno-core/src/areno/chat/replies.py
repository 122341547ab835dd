"""A streaming parser that splits a reply into reasoning, text and tool calls."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from areno.chat.tool_parsers import USUAL_MARKERS, Markers, Schemas, ToolCall, ToolParser


@dataclass(frozen=True)
class Text:
    kind: Literal["reasoning", "content"]
    text: str


Part = Text | ToolCall

MAX_CALLS = 256  # tried in one reply, malformed ones too: each try may scan the rest of it


class ReplyReader:
    """Parses a reply in chunks of any size. Only possible markup and its spacing are held back.

    A tool call is emitted whole. A call that is malformed, unfinished or to an unknown tool stays
    in the reply as text, unless `any_tool` is set.
    """

    def __init__(
        self,
        parser: ToolParser | None = None,
        schemas: Schemas | None = None,
        thinking: Markers | None = None,
        is_thinking: bool = False,
        any_tool: bool = False,
    ) -> None:
        self._parser, self._schemas, self._any_tool = parser, schemas or {}, any_tool
        self._starts = parser.call_starts if parser and (schemas or any_tool) else ()
        self._hidden = parser.hidden_markers if parser else ()
        self._think_start, self._think_end = thinking or ("", "")
        self._state = (
            self._reasoning if is_thinking else self._opening if thinking else self._content
        )
        self.length = 0  # the number of characters fed so far
        self.call_spans: list[tuple[int, int]] = []
        self._held = ""
        self._calls_left = MAX_CALLS
        self._tried = 0  # how much of a held call has failed to parse
        self._after_markup = is_thinking
        self._said_something = False

    def feed(self, text: str, last: bool = False) -> list[Part]:
        self._held += text
        self.length += len(text)
        parts: list[Part] = []
        while True:
            before = self._state, self._held
            parts += (part for part in self._state(last) if isinstance(part, ToolCall) or part.text)
            if (self._state, self._held) == before:
                return parts

    @staticmethod
    def unfinished_marker(text: str, markers: Sequence[str]) -> int:
        """Returns where the end of `text` starts to spell one of `markers`, or else `len(text)`."""
        places = range(max(0, len(text) - max(map(len, markers), default=0) + 1), len(text))
        starts = (i for i in places if any(marker.startswith(text[i:]) for marker in markers))
        return next(starts, len(text))

    def _opening(self, last: bool) -> Iterator[Part]:
        bare = self._held.lstrip()
        if bare.startswith(self._think_start):
            self._pass_markup(bare, len(self._think_start))
            self._state = self._reasoning
        elif last or not self._think_start.startswith(bare):
            self._state = self._content
        return iter(())

    def _reasoning(self, last: bool) -> Iterator[Part]:
        text, found = self._up_to([self._think_end], last)
        yield Text("reasoning", text.rstrip() if last else text)
        if found:
            self._pass_markup(self._held.lstrip(), len(self._think_end))
            self._state = self._content

    def _content(self, last: bool) -> Iterator[Part]:
        first_only = self._parser is not None and self._parser.calls_come_first
        starts = () if first_only and self._said_something else self._starts
        # Where markup frames the text, reasoning is a message too, and may come again.
        again = [self._think_start] if self._hidden and self._think_start else []
        text, found = self._up_to((*starts, *self._hidden, *again), last)
        self._said_something |= bool(text.strip())
        yield Text("content", text.rstrip() if last and self.call_spans else text)
        bare = self._held.lstrip()
        if hidden := found and next(filter(bare.startswith, self._hidden), ""):
            self._held = self._held.replace(hidden, "", 1)
        elif found and again and bare.startswith(self._think_start):
            self._state = self._opening
        elif found and not (first_only and self._said_something):
            self._state, self._tried = self._call, 0

    def _after_call(self, last: bool) -> Iterator[Part]:
        """Takes the markup that goes on with a list of calls, or that closes it."""
        assert self._parser is not None
        bare, closing = self._held.lstrip(), self._parser.around_calls[1]
        separator = (self._parser.call_separator or "").strip()
        if separator and bare.startswith(separator):
            self._state, self._tried = self._call, 0
        elif closing and bare.startswith(closing):
            self._held, self._state = bare.removeprefix(closing), self._content
        elif last or not closing.startswith(bare):
            self._state = self._content
        return iter(())

    def _call(self, last: bool) -> Iterator[Part]:
        assert self._parser is not None
        if not self._calls_left:
            self._starts, self._state = (), self._content
            return
        bare, end = self._held.lstrip(), self._parser.call_end
        if not (last or end in bare[max(0, self._tried - len(end) + 1) :]):
            return
        self._tried = len(bare)
        try:
            call, length = self._parser.read_call(bare, self._schemas)
        except ValueError:
            if not last:
                return
            length = 1  # so that the search goes on after this marker's start
        else:
            if self._any_tool or call.name in self._schemas:
                self.call_spans.append((start := self.length - len(bare), start + length))
                self._pass_markup(bare, length)
                self._after_markup = not self._said_something  # or the texts around it would join
                self._state, self._calls_left = self._after_call, self._calls_left - 1
                yield call
                return
        cut, self._calls_left = len(self._held) - len(bare) + length, self._calls_left - 1
        yield Text("content", self._held[:cut])
        self._held, self._state = self._held[cut:], self._content
        self._said_something, self._after_markup = True, False

    def _up_to(self, markers: Sequence[str], last: bool) -> tuple[str, bool]:
        """Takes the text that surely precedes any marker, and says whether a marker comes next."""
        if self._after_markup:
            self._held = self._held.lstrip()
        held = self._held
        found = [index for marker in markers if (index := held.find(marker)) >= 0]
        end = min(found, default=len(held) if last else self.unfinished_marker(held, markers))
        text = (
            held[:end].rstrip()
            if found or ((markers or self.call_spans) and not last)
            else held[:end]
        )
        self._held = held[len(text) :]
        self._after_markup &= not text
        return text, bool(found)

    def _pass_markup(self, text: str, length: int) -> None:
        self._held, self._after_markup = text[length:], True


def reasoning_markers(template: str, parser: ToolParser | None) -> Markers | None:
    """Returns the markers around reasoning, or None if the chat template has neither of them."""
    markers = (parser or ToolParser).thinking
    return markers if any(marker.strip() in template for marker in markers) else None


def opens_reasoning(prompt: str, markers: Markers) -> bool:
    """Returns whether `prompt` ends with the marker that opens reasoning, as some templates do."""
    return prompt.rstrip().endswith(markers[0].rstrip())


def reply_in(text: str, markers: Markers = USUAL_MARKERS, is_open: bool = False) -> str:
    """Returns the text after the last reasoning block, or "" if that block never closes."""
    _, closed, rest = text.rpartition(markers[1])
    return "" if markers[0].rstrip() in rest or (is_open and not closed) else rest.strip()
