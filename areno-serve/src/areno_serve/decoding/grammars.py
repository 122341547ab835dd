"""Constrained decoding of a tool call or a JSON reply, with an llguidance grammar."""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from llguidance import LLMatcher
from torch import Tensor

from areno.plugin import ToolParser
from areno_serve.conversation import Conversation, Function
from areno_serve.decoding.grammar_limits import GrammarTrials, check_schemas
from areno_serve.decoding.vocabulary import Vocabulary
from areno_serve.errors import ApiError

# JSON is spaced as chat templates write it. With free spacing, a model can pad for ever.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_ANY_OBJECT = {"type": "object"}


@dataclass
class Constraint:
    """A `Constraint` masks the logits of one sequence to the tokens that its grammar allows.

    The grammar is inactive during the reasoning and, for strict tools, until a call begins.
    """

    matcher: LLMatcher
    vocabulary: Vocabulary
    think_start: int | None  # allowed as the first token
    think_end: int | None
    is_thinking: bool
    trigger: int | None
    # These must follow `think_start`, where that token alone could also open a reply.
    rest_of_start: tuple[int, ...] = ()
    breaks_allowed: int = 0  # the line breaks that follow the reasoning

    def fresh(self) -> "Constraint":
        return replace(self, matcher=self.matcher.deep_copy())

    def adjust(self, logits: Tensor) -> bool:
        if self.trigger is not None:
            return False
        if self.is_thinking and self.rest_of_start:
            logits.masked_fill_(
                torch.arange(len(logits), device=logits.device) != self.rest_of_start[0], -torch.inf
            )
            return True
        if self.is_thinking:  # the model must not stop before it has answered
            logits[sorted(self.vocabulary.eos_ids)] = -torch.inf
            return True
        bias = bytearray(self.matcher.compute_logit_bias())
        banned = torch.frombuffer(bias, dtype=torch.uint8)[: len(logits)] == 0
        if self.think_start is not None:
            banned[self.think_start] = False
        if self.breaks_allowed:
            banned[self.vocabulary.line_breaks] = False
        if banned.all():  # the matcher gave up; `fault` says why
            banned[min(self.vocabulary.eos_ids)] = False
        logits.masked_fill_(banned.to(logits.device), -torch.inf)
        return True

    def accept(self, token: int) -> None:
        if self.is_thinking and self.rest_of_start:
            self.rest_of_start = self.rest_of_start[1:]
        elif self.is_thinking:
            self.is_thinking, self.breaks_allowed = token != self.think_end, 2
        elif self.breaks_allowed and token in self.vocabulary.line_breaks:
            self.breaks_allowed -= 1
        elif token == self.think_start:
            self.is_thinking = True
        elif self.trigger in (None, token) and token not in self.vocabulary.eos_ids:
            self.trigger, self.breaks_allowed = None, 0
            self.matcher.consume_token(token)
        self.think_start = None

    @property
    def fault(self) -> str:
        return self.matcher.get_error().partition("\n")[0] if self.matcher.is_error() else ""


def constraint_for(
    conversation: Conversation,
    parser: ToolParser | None,
    vocabulary: Vocabulary,
    trials: GrammarTrials,
    thinking: tuple[str, str] | None,
    is_thinking: bool,
) -> Constraint | None:
    """Returns the constraint on the reply to `conversation`, or None if the reply is free.

    `thinking` holds the reasoning's two markers, and is given if the reply may have reasoning.
    """
    tools, schema = conversation.callable_tools, conversation.reply_schema
    forced = conversation.tool_choice not in ("auto", "none")
    trigger = None
    if not (forced or schema is not None):
        strict = parser and any(tool.strict for tool in tools)
        if (
            trigger := vocabulary.added.get(parser.call_starts[0]) if parser and strict else None
        ) is None:
            return None
    if not vocabulary.eos_ids:
        raise ApiError("This model has no end token, so its replies cannot be constrained.")

    check_schemas(
        {"response_format": [] if forced else [schema], "tools": [t.parameters for t in tools]}
    )
    writer = _Writer(vocabulary, trials.for_one_request())
    hidden = parser.hidden_markers if parser else ()
    frame = " ".join(f"({writer.literal(marker)})?" for marker in hidden)
    choices = (
        [] if forced or schema is None else [f"{frame} {writer.value(schema, 'response_format')}"]
    )
    if parser and tools:
        call = writer.rule(" | ".join(writer.call(parser, tool) for tool in tools))
        several = conversation.parallel_tool_calls and isinstance(conversation.tool_choice, str)
        between = parser.call_separator if several else None
        more = "" if between is None else f"({writer.literal(between)} {call})*"
        before, after = map(writer.literal, parser.around_calls)
        choices.append(f"{before} {call} {more} {after}")
    start, end = (writer.first_token(marker) for marker in thinking or ("", ""))
    matcher = writer.matcher(" | ".join(choices))
    if end is None or not thinking:
        return Constraint(matcher, vocabulary, None, None, False, trigger)
    rest = vocabulary.encode(thinking[0])[1:] if hidden and not is_thinking and not trigger else []
    return Constraint(matcher, vocabulary, start, end, is_thinking, trigger, tuple(rest))


class _Writer:
    def __init__(self, vocabulary: Vocabulary, fault_of: Callable[[str], str]) -> None:
        self._vocabulary, self._fault_of = vocabulary, fault_of
        self._rules: list[str] = []
        names = sorted(vocabulary.added, key=len, reverse=True)
        self._added = re.compile(f"({'|'.join(map(re.escape, names)) or '(?!)'})")

    def rule(self, expression: str) -> str:
        self._rules.append(f"rule{len(self._rules)}: {expression}")
        return f"rule{len(self._rules) - 1}"

    def literal(self, text: str) -> str:
        """Returns the grammar of `text`. A marker is its own token, as the model has learnt it."""
        added, parts = self._vocabulary.added, filter(None, self._added.split(text))
        return " ".join(
            f"<[{added[p]}]>" if p in added else json.dumps(p, ensure_ascii=False) for p in parts
        )

    def first_token(self, marker: str) -> int | None:
        found = self._added.match(marker)
        return self._vocabulary.added[found[0]] if found else None

    def value(self, schema: Mapping[str, Any], param: str = "tools") -> str:
        expression = f"%json {json.dumps({**schema, 'x-guidance': _SPACING})}"
        if fault := self._fault_of(f"start: {expression}"):
            cause = fault.partition("\n")[0]
            raise ApiError(
                f"A schema in '{param}' cannot be enforced: {cause}", param, "invalid_value"
            )
        return self.rule(expression)

    def call(self, parser: ToolParser, tool: Function) -> str:
        if tool.parameters.get("type", "object") not in ("object", "dict"):
            raise ApiError(f"The parameters of '{tool.name}' must be an object.", "tools")

        def lenient(schema: Mapping[str, Any]) -> str:
            try:
                return self.value(schema)
            except ApiError as error:
                if error.code != "invalid_value":  # it is too costly, and so would the next try be
                    raise
                return self.value(_ANY_OBJECT if schema.get("type") in ("object", "dict") else {})

        schema, value = _ANY_OBJECT | tool.parameters, self.value if tool.strict else lenient
        try:
            if tool.strict and (loose := parser.unenforced(schema)):
                raise ApiError(f"This model's call format cannot enforce '{loose}'.", "tools")
            return f"({parser.call_grammar(tool.name, schema | _ANY_OBJECT, self.literal, value)})"
        except (TypeError, AttributeError, KeyError) as error:
            raise ApiError(f"The parameters of '{tool.name}' are not a schema.", "tools") from error

    def matcher(self, start: str) -> LLMatcher:
        try:
            tokenizer = self._vocabulary.for_grammars
        except ValueError as error:
            raise ApiError(f"This model's tokenizer cannot be constrained: {error}") from error
        grammar = "\n".join([f"start: {start}", *self._rules])
        self._fault_of(grammar)  # the trial has no tokenizer, so only a crash or a time-out counts
        matcher = LLMatcher(tokenizer, grammar, log_level=0)
        if matcher.is_error():
            raise ApiError(f"These schemas cannot be enforced: {matcher.get_error()[:300]}")
        return matcher
