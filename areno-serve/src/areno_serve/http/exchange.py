"""An exchange: one request's work, with the reply either whole or as stream events."""

import time
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Iterable

from areno_serve.errors import ApiError
from areno_serve.fields import Json
from areno_serve.http.bodies import Body
from areno_serve.http.choice import Delta, new_id
from areno_serve.http.generation import Generation


class Exchange(ABC):
    """Each route has a subclass, which is built from `(raw body, caller)`.

    The constructor tokenises the prompt, so the server calls it off the event loop.
    """

    body: Body
    generation: Generation
    id_prefix: str
    ends_with_done = True  # the stream's last line is [DONE]

    def __init__(self) -> None:
        self.id, self.created = new_id(self.id_prefix), int(time.time())

    def deltas(self) -> AsyncGenerator[Delta, None]:
        return self.generation.deltas()

    async def opening(self) -> Iterable[Json]:
        return ()

    @abstractmethod
    def events(self, delta: Delta) -> Iterable[Json]: ...

    @abstractmethod
    def ping(self) -> Iterable[Json]:
        """Returns events that add nothing. An SSE comment would not do, because clients drop it
        before it reaches their idle timers."""

    @abstractmethod
    def closing(self) -> Iterable[Json]: ...

    @abstractmethod
    def whole(self) -> Json:
        """Returns the whole reply. It is called after every delta has passed through `events`."""

    def failure(self, error: ApiError) -> Json:
        return error.body()

    def envelope(self, kind: str, choices: list[Json], usage: bool = False) -> Json:
        head = {"id": self.id, "object": kind, "created": self.created}
        model = self.body.model or self.generation.caller.model.name
        return head | {
            "model": model,
            "choices": choices,
            "usage": self.generation.usage() if usage else None,
        }
