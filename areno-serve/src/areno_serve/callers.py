"""Who is asking, and what the server does for them. Training's proxy has callers of its own."""

import hmac
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, nullcontext
from typing import Any

from areno.plugin import SamplingParams
from areno_serve.bodies import Body
from areno_serve.choice import Choice
from areno_serve.conversation import Conversation
from areno_serve.model import Model, PreparedPrompt


class Caller:
    """Gets what it asks for."""

    overridden: frozenset[str] = frozenset()  # unsupported fields that it may send, to no effect

    def __init__(self, model: Model, default_max_tokens: int) -> None:
        self.model = model
        self._default_max_tokens = default_max_tokens

    def served(self) -> AbstractAsyncContextManager[None]:
        """Open for as long as one of its requests is."""
        return nullcontext()

    def prompt(self, conversation: Conversation) -> PreparedPrompt:
        text = self.model.render(conversation)
        tokens = self.model.with_images(self.model.encode(text, "messages"), conversation)
        return self.model.prompt(conversation, text, tokens)

    def sampling(
        self, body: Body, max_tokens: int | None, prompt: PreparedPrompt
    ) -> tuple[Body, SamplingParams]:
        """The body as it is to be honoured, and the engine's share of it."""
        room = self.model.service.longest_sequence - len(prompt.tokens)
        if room < 1:
            param = "messages" if prompt.conversation else "prompt"
            raise self.model.too_long(f"{len(prompt.tokens)} tokens", param)
        return body, SamplingParams(
            greedy=body.top_p == 0,
            temperature=body.temperature,
            top_p=body.top_p or 1,
            top_k=body.top_k,
            seed=body.seed,
            ignore_eos=body.ignore_eos,
            max_new_tokens=min(room, max_tokens or self._default_max_tokens),
        )

    def finished(self, choice: Choice) -> None:
        """Called for each reply that was generated to its end."""

    def extras(self, choice: Choice) -> dict[str, Any]:
        """More fields for a whole chat completion."""
        return {}


# From a request's bearer token to its caller, or None if it has no right to ask.
Authority = Callable[[str], Caller | None]


def one_key(api_key: str | None, model: Model, default_max_tokens: int) -> Authority:
    caller = Caller(model, default_max_tokens)

    def admit(token: str) -> Caller | None:
        given = token.encode(errors="replace")
        return caller if api_key is None or hmac.compare_digest(given, api_key.encode()) else None

    return admit
