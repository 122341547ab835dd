"""Callers, which set how a client's requests are served. The agents' proxy has its own."""

import hmac
from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext
from typing import Any

from areno.plugin import Chat, SamplingParams
from areno_serve.conversation import Conversation
from areno_serve.decoding.params import ServedParams
from areno_serve.errors import ApiError, PromptTooLong
from areno_serve.http.bodies import Body
from areno_serve.http.choice import Choice
from areno_serve.http.model import Model, PreparedPrompt


class Caller:
    """The default caller's requests are served with the sampling settings that they give."""

    overridden: frozenset[str] = frozenset()  # unsupported fields that are accepted and ignored
    # Whether each request is a client of its own, which gets a fair share of the engine.
    competes = True

    def __init__(self, model: Model, default_max_tokens: int | None) -> None:
        self.model = model
        self.default_max_tokens = default_max_tokens

    def of_model(self, name: str | None) -> "Caller":
        """Returns the caller for a request that names a model. One model answers to any name."""
        return self

    def served(self) -> AbstractAsyncContextManager[None]:
        """Returns a context manager that stays open while a request of this caller is served."""
        return nullcontext()

    def prompt(self, conversation: Conversation) -> PreparedPrompt:
        text = self.model.render(conversation)
        return self.model.prompt(conversation, text, self.model.tokens(conversation, text))

    def sampling(
        self, body: Body, max_tokens: int | None, prompt: PreparedPrompt
    ) -> tuple[Body, SamplingParams]:
        """Returns the request body as it will be honoured, and the engine's sampling parameters."""
        context = self.model.service.longest_sequence
        if (room := context - len(prompt.tokens)) < 1:
            param = "messages" if prompt.conversation else "prompt"
            advice = Chat.about_images(prompt.tokens)
            raise PromptTooLong(len(prompt.tokens), context, param, advice=advice)
        return body, ServedParams(
            min_p=body.min_p,
            repetition_penalty=body.repetition_penalty,
            stop_token_ids=body.stop_token_ids or None,
            greedy=body.top_p == 0,
            temperature=body.temperature,
            top_p=body.top_p or 1,
            top_k=body.top_k,
            seed=body.seed,
            ignore_eos=body.ignore_eos,
            max_new_tokens=min(room, max_tokens or self.default_max_tokens or room),
        )

    def finished(self, choice: Choice) -> None:
        """Receives each choice that was generated to its end. The default does nothing."""

    def extras(self, choice: Choice) -> dict[str, Any]:
        """Returns extra fields for a chat completion that is not streamed."""
        return {}


class _CallerOfSeveral(Caller):
    def __init__(self, models: Sequence[Model], default_max_tokens: int | None) -> None:
        super().__init__(models[0], default_max_tokens)
        self._callers = {model.name: Caller(model, default_max_tokens) for model in models}

    def of_model(self, name: str | None) -> Caller:
        if name and name not in self._callers:
            raise ApiError(
                f"There is no model {name!r:.300}. This server has: {', '.join(self._callers)}.",
                "model",
                "model_not_found",
                status=404,
            )
        return self._callers[name or self.model.name]


# An authority maps a request's bearer token to its caller, or to None if the token is not valid.
Authority = Callable[[str], Caller | None]


def one_key(
    api_key: str | None, model: Model, default_max_tokens: int | None, others: Sequence[Model] = ()
) -> Authority:
    limit = default_max_tokens
    caller = _CallerOfSeveral([model, *others], limit) if others else Caller(model, limit)

    def admit(token: str) -> Caller | None:
        given = token.encode(errors="replace")
        return caller if api_key is None or hmac.compare_digest(given, api_key.encode()) else None

    return admit
