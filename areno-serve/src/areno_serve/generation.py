"""From the engine's tokens to a request's deltas. A whole reply is the sum of its stream."""

import asyncio
import codecs
import json
import random
import uuid
from collections import Counter, defaultdict
from collections.abc import AsyncGenerator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from torch import Tensor

from areno.internal import Text, TokenEvent, unfinished_marker
from areno.plugin import ArenoError, SamplingParams, ToolCall
from areno_serve.bodies import Body
from areno_serve.callers import Caller
from areno_serve.errors import ApiError
from areno_serve.grammars import Constraint
from areno_serve.model import Prompt
from areno_serve.vocabulary import Vocabulary


def new_id(prefix: str) -> str:
    return f"{prefix}{uuid.uuid4().hex[:24]}"


@dataclass(frozen=True)
class Call:
    id: str
    index: int
    name: str
    arguments: str


@dataclass(frozen=True)
class Delta:
    """What one token adds to a choice."""

    choice: "Choice"
    parts: list[Text | Call]
    event: TokenEvent | None  # None for an end token, which is no part of the reply
    finish_reason: str | None


class _Steering:
    def __init__(self, body: Body, constraint: Constraint | None) -> None:
        self._body, self._constraint = body, constraint
        self._counts: Counter[int] = Counter()

    def adjust(self, logits: Tensor) -> bool:
        body = self._body
        shifts = defaultdict(float, body.logit_bias)
        if body.presence_penalty or body.frequency_penalty:
            for token, count in self._counts.items():
                shifts[token] -= body.presence_penalty + count * body.frequency_penalty
        if shifts:
            logits[list(shifts)] += logits.new_tensor(list(shifts.values()))
        return bool(self._constraint and self._constraint.adjust(logits))

    def accept(self, token: int) -> None:
        self._counts[token] += 1
        if self._constraint:
            self._constraint.accept(token)


class Choice:
    def __init__(self, index: int, prompt: Prompt, body: Body, vocabulary: Vocabulary) -> None:
        self.index, self.prompt = index, prompt
        self.constraint = prompt.constraint.fresh() if prompt.constraint else None
        self.events: list[TokenEvent] = []
        self.parts: list[Text | Call] = []
        self.calls: list[Call] = []
        self._starts: list[int] = []  # where each token's text starts
        self.reasoning_tokens = 0
        self.is_cut_short = False
        self.finish_reason: str | None = None
        self._body, self._vocabulary = body, vocabulary
        self._reader = prompt.new_reader()
        self._characters = codecs.getincrementaldecoder("utf-8")("replace")
        self._held = ""  # it may be the start of a stop string

    def text(self, kind: str = "content") -> str:
        return "".join(p.text for p in self.parts if isinstance(p, Text) and p.kind == kind)

    @property
    def in_call(self) -> list[bool]:
        """For each token."""
        return [any(a <= start < b for a, b in self._reader.call_spans) for start in self._starts]

    def take(self, event: TokenEvent) -> Delta:
        if self.constraint and event.result and (fault := self.constraint.fault):
            raise ApiError(f"The schema could not be enforced: {fault}")
        self.events.append(event)
        self._starts.append(self._reader.length)
        reason = event.result.finish_reason if event.result else None
        parts: list[Text | Call] = []
        for part in self._reader.feed(self._decode(event.token, reason), last=bool(reason)):
            if isinstance(part, Text):
                parts.append(self._before_stop(part) if part.kind == "content" else part)
                self.reasoning_tokens = (
                    len(self.events) if part.kind == "reasoning" else self.reasoning_tokens
                )
            elif self.calls and self.prompt.one_call_only:
                self.is_cut_short = True
            else:
                parts += [self._release(), self._numbered(part)]
            if self.is_cut_short:
                reason = "stop"
                break
        parts += [self._release()] if reason else []
        parts = [part for part in parts if isinstance(part, Call) or part.text]
        self.parts += parts
        self.finish_reason = "tool_calls" if reason == "stop" and self.calls else reason
        ended = event.result is not None and event.result.finish_reason == "stop"
        return Delta(self, parts, None if ended else event, self.finish_reason)

    def _decode(self, token: int, reason: str | None) -> str:
        vocabulary = self._vocabulary
        hidden = token in vocabulary.special and token not in self.prompt.markers
        data = b"" if hidden or reason == "stop" else vocabulary.bytes_of(token)
        if len(self.events) == 1 and self.prompt.conversation and vocabulary.pads_first_word:
            data = data.removeprefix(b" ")
        return self._characters.decode(data, final=bool(reason))

    def _before_stop(self, part: Text) -> Text:
        """Stop strings end the text alone: neither the reasoning nor a call."""
        text, stops = self._held + part.text, self._body.stop
        found = [text.index(stop) for stop in stops if stop in text]
        end = min(found, default=unfinished_marker(text, stops))
        self.is_cut_short, self._held = bool(found), "" if found else text[end:]
        return Text("content", text[:end])

    def _release(self) -> Text:
        text, self._held = self._held, ""
        return Text("content", text)

    def _numbered(self, call: ToolCall) -> Call:
        arguments = json.dumps(call.arguments, ensure_ascii=False)
        self.calls.append(Call(new_id("call_"), len(self.calls), call.name, arguments))
        return self.calls[-1]


class Generation:
    """`n` choices for each prompt. Everything is checked here, before a reply's first byte."""

    def __init__(
        self,
        caller: Caller,
        body: Body,
        prompts: Sequence[Prompt],
        max_tokens: int | None,
        n: int = 1,
        top_logprobs: int | None = None,
    ) -> None:
        self.caller, self.prompts, self._top_logprobs = caller, prompts, top_logprobs
        self.choices: list[Choice] = []
        self._requests: list[tuple[SamplingParams, _Steering | None]] = []
        vocabulary = caller.model.vocabulary
        if strange := [token for token in body.logit_bias if not 0 <= token < vocabulary.size]:
            raise ApiError(f"Token {strange[0]} is not in the vocabulary.", "logit_bias")
        for prompt in prompts:
            asked, params = caller.sampling(body, max_tokens, prompt)
            if prompt.constraint and params.ignore_eos:
                raise ApiError("'ignore_eos' cannot go with a constrained reply.", "ignore_eos")
            seeds = random.Random(None if params.seed is None else str(params.seed))
            for _ in range(n):
                self.choices.append(choice := Choice(len(self.choices), prompt, asked, vocabulary))
                shifted = asked.logit_bias or asked.presence_penalty or asked.frequency_penalty
                steering = (
                    _Steering(asked, choice.constraint) if shifted or choice.constraint else None
                )
                self._requests.append(
                    (params.model_copy(update={"seed": seeds.getrandbits(64)}), steering)
                )

    async def deltas(self) -> AsyncGenerator[Delta, None]:
        loop, service = asyncio.get_running_loop(), self.caller.model.service
        arrived: asyncio.Queue[tuple[Choice, TokenEvent | Exception]] = asyncio.Queue()

        def listener(choice: Choice, event: TokenEvent | Exception) -> None:
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(arrived.put_nowait, (choice, event))

        aborts = {
            choice: service.submit(
                choice.prompt.tokens,
                params,
                partial(listener, choice),
                steering,
                self._top_logprobs,
                choice.prompt.kin,
            )
            for choice, (params, steering) in zip(self.choices, self._requests, strict=True)
        }
        try:
            while aborts:
                choice, event = await arrived.get()
                if choice not in aborts:
                    continue  # sampled before its abort was heard
                if isinstance(event, Exception):
                    status = 400 if isinstance(event, ArenoError) and not choice.events else 500
                    raise ApiError(str(event), status=status) from event
                if (delta := choice.take(event)).finish_reason:
                    aborts.pop(choice)()
                    self.caller.finished(choice)
                yield delta
        finally:
            for abort in aborts.values():
                abort()

    def token_counts(self) -> tuple[int, int, int, int]:
        """Prompt tokens, the cached among them, generated tokens, the reasoning among them."""
        firsts = self.choices[:: len(self.choices) // len(self.prompts)]
        return (
            sum(len(choice.prompt.tokens) for choice in firsts),
            sum(choice.events[0].cached_tokens for choice in firsts if choice.events),
            sum(len(choice.events) for choice in self.choices),
            sum(choice.reasoning_tokens for choice in self.choices),
        )

    def usage(self) -> dict[str, object]:
        prompt, cached, generated, reasoning = self.token_counts()
        return {
            "prompt_tokens": prompt,
            "completion_tokens": generated,
            "total_tokens": prompt + generated,
            "prompt_tokens_details": {"cached_tokens": cached},
            "completion_tokens_details": {"reasoning_tokens": reasoning},
        }
