"""The options with which a chat template turns reasoning on and off, and sets its effort.

Each template has its own names and values for them. They are found by rendering one question with
each of the template's variables set in turn.
"""

import re
from collections.abc import Callable, Collection, Iterator
from typing import Any

from areno.chat.replies import opens_reasoning
from areno.chat.tool_parsers import USUAL_MARKERS, Markers

Options = dict[str, Any]

EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
_ON_OFF = (True, False), ("on", "off"), ("enabled", "disabled"), ("thinking", "chat"), (-1, 0)
_ABOUT_THINKING = re.compile("think|reason|effort", re.IGNORECASE)
_NEGATED = re.compile("^(no|disable|skip)", re.IGNORECASE)


class ThinkingOptions:
    def __init__(
        self, prompt: Callable[..., str], text: str, names: Collection[str], markers: Markers | None
    ) -> None:
        """`prompt(**options)` renders a question, or gives "" if the template refuses the options.
        `text` is the template's source, and `names` are the words that may be its variables."""
        self._prompt, self._text, self._markers = prompt, text, markers or USUAL_MARKERS
        likely = sorted(filter(_ABOUT_THINKING.search, names))
        # The options that select each of the template's efforts.
        self.efforts: dict[str, Options] = next(filter(None, map(self._efforts_of, likely)), {})
        self.names = {name for options in self.efforts.values() for name in options}
        # Each switch's values for on and for off. A template may have one under several names.
        self.switches = dict(self._switches(likely)) or dict(self._switches(sorted(names)))
        self.names |= self.switches.keys()

    def for_effort(self, effort: str) -> Options:
        """Returns the options that come nearest to `effort`, the higher of two that are as near.
        Besides `EFFORTS`, it may be "default", which only turns reasoning on."""
        switch = {name: values[effort == "none"] for name, values in self.switches.items()}
        if effort == "none" and switch:
            return switch
        if effort == "default" and (switch or "none" not in self.efforts):
            return switch
        wanted = EFFORTS.index("high" if effort == "default" else effort)
        offered = [each for each in reversed(self.efforts) if each != "none" or effort == "none"]
        nearest = min(offered, key=lambda each: abs(EFFORTS.index(each) - wanted), default="")
        return switch | self.efforts.get(nearest, {})

    def _efforts_of(self, name: str) -> dict[str, Options]:
        on = {each: True for each in ("enable_thinking", "thinking") if each != name}
        if (level := name.removesuffix("_effort")) in ("low", "medium"):  # a flag for one effort
            is_used = self._prompt(**on, **{name: True}) != self._prompt(**on)
            return {level: {name: True}, "high": {name: False}} if is_used else {}
        prompts = {each: self._prompt(**on, **{name: each}) for each in (*EFFORTS, "probed")}
        unknown = prompts.pop("probed")
        # A template that shows any value does not list those that its model was trained on.
        usual = ("low", "medium", "high") if "probed" in unknown else ()
        known = [
            effort
            for effort, text in prompts.items()
            if text and (effort in usual or re.search(f"['\"]{effort}['\"]", self._text))
            if effort != "none" or text != unknown
        ]
        return {e: {name: e} for e in known} if len({*map(prompts.get, known)}) > 1 else {}

    def _switches(self, names: list[str]) -> Iterator[tuple[str, tuple[Any, Any]]]:
        for name in (each for each in names if each not in self.names):
            is_likely = bool(_ABOUT_THINKING.search(name))
            for values in _ON_OFF if is_likely else _ON_OFF[:1]:
                first, second = (self._prompt(**{name: value}) for value in values)
                lead = self._openness(first) - self._openness(second)
                if first and second and (lead or (is_likely and first != second)):
                    is_negated = lead < 0 if lead else _NEGATED.match(name)
                    yield name, (values[1], values[0]) if is_negated else values
                    break

    def _openness(self, prompt: str) -> int:
        """Returns 1 if `prompt` ends by opening the reasoning, -1 if by closing it, or else 0."""
        return opens_reasoning(prompt, self._markers) - prompt.rstrip().endswith(self._markers[1])
