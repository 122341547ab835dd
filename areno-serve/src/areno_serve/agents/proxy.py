"""The proxy serves the model to agents in training.

Each API key stands for one episode, and every reply is recorded as a turn of that episode.
"""

import asyncio
import json
import secrets
import threading
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from hashlib import blake2b
from typing import Any

from areno.internal import EngineService
from areno.plugin import Chat, RolloutSequence, SamplingParams, ToolParser, as_chat
from areno_serve.agents.episode import Episode, Turn
from areno_serve.agents.history import History
from areno_serve.conversation import Conversation, Message, read_messages
from areno_serve.errors import ApiError, PromptTooLong
from areno_serve.http.app import Api
from areno_serve.http.bodies import Body
from areno_serve.http.callers import Caller
from areno_serve.http.chat import message_of
from areno_serve.http.choice import Choice
from areno_serve.http.listener import HttpThread, bind
from areno_serve.http.model import Model, PreparedPrompt

_OVERRIDDEN = (
    "temperature",
    "top_p",
    "top_k",
    "seed",
    "presence_penalty",
    "frequency_penalty",
    "logit_bias",
    "min_tokens",
)
_MAX_BODY_MB = 1024  # an agent sends its row's videos whole
_NOTICE = "The agent's own sampling settings, such as its temperature, give way to the run's."


class Proxy:
    def __init__(
        self,
        service: EngineService,
        chat: Chat,
        parser: ToolParser | None,
        notice: Callable[[str], None],
    ) -> None:
        self._model = Model("policy", service, chat, parser, max_body_mb=_MAX_BODY_MB)
        self._notice = notice
        self._callers: dict[str, Caller] = {}
        api = Api(self._model, self._callers.get, max_queue=1 << 20)
        self._listener = HttpThread(api.application(), bind("127.0.0.1", 0)).__enter__()
        self.base_url = f"{self._listener.url}/v1"

    def admit(self, episode: Episode) -> str:
        self._callers[key := secrets.token_hex(24)] = RecordingCaller(
            self._model, episode, self._notice
        )
        return key

    def dismiss(self, key: str) -> None:
        del self._callers[key]

    def close(self) -> None:
        self._listener.__exit__()


@dataclass(frozen=True)
class _PastTurn:
    turn: Turn
    text_length: int  # of its rendered prompt
    text_digest: bytes


class RecordingCaller(Caller):
    """Samples with the run's settings, and records each reply in its episode."""

    overridden = frozenset({"min_p", "repetition_penalty"})
    competes = False  # a step needs all its episodes, so they are served in their order
    turns_flag = " (--max-turns)"

    def __init__(self, model: Model, episode: Episode, notice: Callable[[str], None]) -> None:
        super().__init__(model, episode.params.max_new_tokens)
        self._episode, self._notice = episode, notice
        # The key is a reply's index in its chat, and the reply's `_gist`.
        self._past_turns: dict[tuple[int, str], list[_PastTurn]] = {}
        self.history = History()
        self._limit = min(model.service.longest_sequence, episode.params.max_context_len or 1 << 62)
        self._turns_requested = 0
        self._lock = threading.Lock()

    @asynccontextmanager
    async def served(self) -> AsyncIterator[None]:
        try:
            with self._episode.waiting():
                async with asyncio.timeout(self._episode.request_timeout_s):
                    yield
        except TimeoutError as error:
            raise ApiError("The request took longer than timeout_s.", status=408) from error
        except ApiError as error:
            if error.code == "context_length_exceeded":
                self._episode.overran = self._episode.overran or "context"
            raise

    def prompt(self, conversation: Conversation) -> PreparedPrompt:
        text, messages = self.model.render(conversation), conversation.messages
        replies = (i for i in reversed(range(len(messages))) if messages[i]["role"] == "assistant")
        earlier = [
            past
            for i in replies
            for past in reversed(self._past_turns.get((i, _gist(messages[i])), ()))
        ]
        digests = _prefix_digests(text, (past.text_length for past in earlier))
        extended = (
            self._extend(past, conversation, text)
            for past in earlier
            if digests[past.text_length] == past.text_digest
        )
        tokens = next(filter(None, extended), None)
        return self.model.prompt(
            conversation, text, tokens or self.model.tokens(conversation, text)
        )

    def _extend(self, past: _PastTurn, conversation: Conversation, text: str) -> list[int] | None:
        """Returns the token ids of the `past` turn, followed by those of the rest of `text`.

        The result is None if `text` does not show the turn as it happened. The template's spacing
        around the reply is ignored.
        """
        reply, sampled = past.turn.reply, past.turn.response.resp_tokens
        end = self.model.chat.chat_template.stop_marker.search(text, past.text_length)
        shown = Chat.unquoted(text[past.text_length : end.start()]) if end else ""
        if not end or reply.get("reasoning_content", "") not in shown:
            return None
        seen = list(Chat.visuals_in(past.turn.messages))
        if list(Chat.visuals_in(conversation.messages))[: len(seen)] != seen:
            return None
        rest = self.model.encode(text[end.start() :], "messages")
        rest = self.model.with_images(rest, conversation, len(seen))
        has_ended = sampled[-1] in self.model.vocabulary.eos_ids
        return past.turn.prompt_tokens + sampled + rest[has_ended:]

    def sampling(
        self, body: Body, max_tokens: int | None, prompt: PreparedPrompt
    ) -> tuple[Body, SamplingParams]:
        episode, own = self._episode, self._episode.params
        wanted = 0 if max_tokens == 0 else getattr(body, "n", 1)  # a prefill alone is no turn
        with self._lock:
            if self._turns_requested + wanted > (episode.max_turns or float("inf")):
                episode.overran = "turns"
                flag = self.turns_flag
                raise ApiError(f"The episode has had its {episode.max_turns} turns{flag}.")
            if (room := self._limit - len(prompt.tokens)) < 1:
                advice = Chat.about_images(prompt.tokens)
                raise PromptTooLong(len(prompt.tokens), self._limit, "messages", advice=advice)
            self._turns_requested += wanted
            episode.overran, seed = None, episode.seed_for(prompt.tokens)
        if any(
            getattr(body, name) != getattr(own, name, None)
            for name in body.model_fields_set & {*_OVERRIDDEN}
        ):
            self._notice(_NOTICE)
        plain = {name: Body.model_fields[name].default for name in _OVERRIDDEN}
        changes = {
            "seed": seed,
            "stop": None,
            "stop_token_ids": [*body.stop_token_ids, *(own.stop_token_ids or ())],
            "ignore_eos": own.ignore_eos or body.ignore_eos,
            "max_new_tokens": min(room, own.max_new_tokens, max_tokens or room),
        }
        return body.model_copy(
            update=plain | {"stop": [*body.stop, *(own.stop or ())]}
        ), own.model_copy(update=changes)

    def finished(self, choice: Choice) -> None:
        prompt, events, chat = choice.prompt, choice.events, self.model.chat
        tokens = [event.token for event in events]
        response = RolloutSequence(
            resp_tokens=tokens,
            resp_logprobs=[event.logprob for event in events],
            draws=[event.draw for event in events],
            text=chat.sampled_text(tokens),
            finish_reason="length" if choice.finish_reason == "length" else "stop",
        )
        (reply,) = read_messages([message_of(choice)], "messages")
        history = prompt.conversation or Conversation(as_chat(chat.decode(prompt.tokens)))
        whole = Turn(
            prompt.tokens, response, choice.in_call, history.messages, reply, history.shown_tools
        )
        self._episode.turns.append(record := self.history.add(whole))
        self._episode.had_overlap |= self._episode.requests > 1 and self._turns_requested > len(
            self._episode.turns
        )
        if choice.finish_reason == "length" and len(prompt.tokens) + len(tokens) >= self._limit:
            self._episode.overran = "context"
        # The agent never saw a stop string or a surplus tool call, so its history lacks them.
        if prompt.conversation and not choice.is_cut_short:
            place = len(history.messages), _gist(reply)
            (seen,) = _prefix_digests(prompt.text, [len(prompt.text)]).items()
            self._past_turns.setdefault(place, []).append(_PastTurn(record, *seen))

    def extras(self, choice: Choice) -> dict[str, Any]:
        own = {
            "input_tokens": Chat.ids_of(choice.prompt.tokens),
            "response_tokens": [event.token for event in choice.events],
            "response_logprobs": [event.logprob for event in choice.events],
        }
        return {"areno": own}


def _prefix_digests(text: str, lengths: Iterable[int]) -> dict[int, bytes]:
    """Hashes the prefix of each length, in one pass over `text`."""
    digests, state, start = {}, blake2b(digest_size=16), 0
    for end in sorted({*lengths}):
        state.update(text[start:end].encode())
        digests[end], start = state.digest(), end
    return digests


def _gist(message: Message) -> str:
    calls = [call["function"] for call in message.get("tool_calls", ())]
    return json.dumps([message["content"].strip(), calls], sort_keys=True)
