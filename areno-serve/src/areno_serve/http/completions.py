"""/v1/completions."""

import asyncio
from collections.abc import AsyncGenerator, Iterable, Iterator, Sequence
from contextlib import aclosing
from typing import Annotated, ClassVar

from pydantic import Field, StrictInt

from areno_serve.errors import ApiError
from areno_serve.fields import Json
from areno_serve.http.bodies import MAX_CHOICES, MAX_TOP_LOGPROBS, Body
from areno_serve.http.callers import Caller
from areno_serve.http.choice import Delta, Text
from areno_serve.http.exchange import Exchange
from areno_serve.http.generation import Generation, TopLogprobs
from areno_serve.http.model import Model, PreparedPrompt

_MAX_ECHOED_LOGPROBS = 100_000
_KIND = "text_completion"
_COLUMNS = ("tokens", "token_logprobs", "top_logprobs", "text_offset")
# Without `fail_fast`, each form that a long prompt is not in would make an error for each entry.
_Ids = Annotated[list[StrictInt], Field(fail_fast=True)]
_SOME = Field(fail_fast=True)


class CompletionBody(Body):
    neutral: ClassVar = Body.neutral | {"suffix": ("",)}

    prompt: str | _Ids | Annotated[list[str], _SOME] | Annotated[list[_Ids], _SOME]
    max_tokens: int | None = Field(None, ge=0)
    max_completion_tokens: int | None = Field(None, ge=0)
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    logprobs: int | None = Field(None, ge=0, le=MAX_TOP_LOGPROBS)
    echo: bool = False
    add_special_tokens: bool = True


class Completion(Exchange):
    id_prefix = "cmpl-"
    body: CompletionBody

    def __init__(self, raw: bytes, caller: Caller) -> None:
        super().__init__()
        self.body = body = CompletionBody.read(raw, caller.overridden)
        caller = caller.of_model(body.model)
        given = body.prompt
        is_one = isinstance(given, str) or not given or isinstance(given[0], int)
        written: list[str | list[int]] = [given] if is_one else given  # type: ignore[assignment, list-item]
        if len(written) * body.n > MAX_CHOICES:
            raise ApiError(f"A request may have {MAX_CHOICES} choices in all.", "n")
        self._model = model = caller.model
        prompts = [
            PreparedPrompt(_tokens(model, each, body.add_special_tokens)) for each in written
        ]
        if body.echo and body.logprobs is not None:
            entries = sum(len(prompt.tokens) for prompt in prompts) * body.n * (body.logprobs + 1)
            if entries > _MAX_ECHOED_LOGPROBS:
                raise ApiError(
                    f"'echo' may return {_MAX_ECHOED_LOGPROBS} log-probs in all.", "echo"
                )
        self._echoes = [
            each if isinstance(each, str) else model.chat.decode(each) for each in written
        ]
        self._limit = (
            body.max_tokens if body.max_completion_tokens is None else body.max_completion_tokens
        )
        self.generation = Generation(caller, body, prompts, self._limit, body.n, body.logprobs)
        self._choices = [self._blank(choice.index) for choice in self.generation.choices]
        self._offsets = [
            len(self._echoes[i // body.n]) * (not body.echo) for i in range(len(self._choices))
        ]

    async def deltas(self) -> AsyncGenerator[Delta, None]:
        if self._limit != 0:  # evaluation harnesses want only the prompt's log-probs
            async with aclosing(self.generation.deltas()) as deltas:
                async for delta in deltas:
                    yield delta

    async def opening(self) -> Iterable[Json]:
        body, chunks = self.body, []
        reason = "length" if self._limit == 0 else None
        for number, prompt in enumerate(self.generation.prompts if body.echo or reason else ()):
            scored: list[tuple[int, TopLogprobs | None]] = []
            if body.echo and body.logprobs is not None:
                logprobs = await self.generation.prompt_logprobs(prompt.tokens, body.logprobs)
                scored = list(zip(prompt.tokens, [None, *logprobs], strict=True))
            for index in range(number * body.n, (number + 1) * body.n):
                await asyncio.sleep(0)  # other requests get their turn
                chunks.append(self._add(index, self._echoes[number] * body.echo, scored, reason))
        return chunks

    def events(self, delta: Delta) -> Iterator[Json]:
        text = "".join(part.text for part in delta.parts if isinstance(part, Text))
        # The end token has an entry too: evaluation harnesses drop the last one, whatever it is.
        event = delta.event
        scored = [(event.token, event.top_logprobs)] if event.top_logprobs else []
        if text or scored or delta.finish_reason:
            yield self._add(delta.choice.index, text, scored, delta.finish_reason)

    def ping(self) -> Iterable[Json]:
        return [self.envelope(_KIND, [self._blank(self.generation.unfinished_choice.index)])]

    def closing(self) -> Iterable[Json]:
        return [self.envelope(_KIND, [], usage=True)] * self.body.stream_options.include_usage

    def whole(self) -> Json:
        return self.envelope(_KIND, self._choices, usage=True)

    def _blank(self, index: int) -> Json:
        logprobs: Json | None = (
            None if self.body.logprobs is None else {name: [] for name in _COLUMNS}
        )
        return {"index": index, "text": "", "logprobs": logprobs, "finish_reason": None}

    def _add(
        self,
        index: int,
        text: str,
        scored: Sequence[tuple[int, TopLogprobs | None]],
        reason: str | None,
    ) -> Json:
        """Appends text and log-probs to choice `index`, and returns them as a stream chunk."""
        name, chunk = self._model.vocabulary.text_of, self._blank(index)
        for choice in (chunk, self._choices[index]):
            choice |= {"text": choice["text"] + text, "finish_reason": reason}
        for token, logprobs in scored:
            logprob, top = None, None
            if logprobs:
                logprob, others = logprobs
                top = {name(other): value for other, value in (*others, (token, logprob))}
            cells = name(token), logprob, top, self._offsets[index]
            # A character starts at each byte that does not continue one.
            shown = logprobs or text.startswith(name(token))  # an added BOS is not in the text
            self._offsets[index] += bool(shown) * sum(
                b >> 6 != 2 for b in self._model.vocabulary.bytes_of(token)
            )
            for column, cell in zip(_COLUMNS, cells, strict=True):
                chunk["logprobs"][column].append(cell)
                self._choices[index]["logprobs"][column].append(cell)
        return self.envelope(_KIND, [chunk])


def _tokens(model: Model, prompt: str | list[int], adds_start: bool) -> list[int]:
    tokens = prompt
    if isinstance(tokens, str):
        # Some tokenizers start a text with a token, which a rendered prompt already has.
        start, tokens = model.chat.tokenizer.encode(""), model.encode(tokens, "prompt")
        bos = model.chat.tokenizer.bos_token_id
        tokens = [bos, *tokens] if adds_start and start[:1] == [bos] != tokens[:1] else tokens
    if not tokens:
        raise ApiError("A prompt is empty.", "prompt")
    model.vocabulary.check(tokens, "prompt")
    return tokens
