"""Lets other threads use the engine while one thread runs it."""

import queue
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from areno.engine.engine import Engine, TokenEvent
from areno.engine.request import Steering
from areno.engine.sampler import Odds
from areno.sequences import SamplingParams

Listener = Callable[[TokenEvent | Exception], None]

_IDLE_WAIT_S = 0.05


@dataclass(frozen=True)
class Load:
    running: int
    waiting: int
    pages_held: int
    pages: int
    preemptions: int


class Service:
    """Every method but `run` may be called from any thread, and none waits for the model."""

    def __init__(self, engine: Engine) -> None:
        self.vocab_size = engine.model.config.vocab_size
        self._engine = engine
        self._inbox: queue.SimpleQueue[Callable[[], Any]] = queue.SimpleQueue()
        self._listeners: dict[int, Listener] = {}

    @property
    def longest_sequence(self) -> int:
        return self._engine.longest_sequence

    def load(self) -> Load:
        scheduler, pool = self._engine.scheduler, self._engine.scheduler.pool
        counts = len(scheduler.running), len(scheduler.waiting)
        return Load(*counts, pool.held, pool.capacity, scheduler.preemptions)

    def submit(
        self,
        prompt: Sequence[int],
        params: SamplingParams,
        listener: Listener,
        steering: Steering | None = None,
        top_logprobs: int | None = None,
    ) -> Callable[[], None]:
        """`listener` is called on the engine's thread. The returned function aborts the request."""
        ids: list[int] = []

        def start() -> None:
            try:
                ids.append(self._engine.submit(prompt, params, steering, top_logprobs))
                self._listeners[ids[0]] = listener
            except Exception as error:
                listener(error)

        self._inbox.put(start)
        return lambda: self._inbox.put(lambda: [*map(self._drop, ids)])

    def prompt_odds(self, prompt: Sequence[int], count: int) -> Future[list[Odds]]:
        future: Future[list[Odds]] = Future()

        def compute() -> None:
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(self._engine.prompt_odds(prompt, count))
                except Exception as error:
                    future.set_exception(error)

        self._inbox.put(compute)
        return future

    def wake(self) -> None:
        """Has `run` ask its question again now."""
        self._inbox.put(lambda: None)

    def run(self, until: Callable[[], bool], survive_errors: bool = False) -> None:
        """Best called on the thread that loaded the model: a second OpenMP team slows both."""
        try:
            while not until():
                with suppress(queue.Empty):
                    if not self._engine.busy:
                        self._inbox.get(timeout=_IDLE_WAIT_S)()
                    for _ in range(self._inbox.qsize()):
                        self._inbox.get_nowait()()
                try:
                    self._deliver(self._engine.step())
                except Exception as error:
                    if not survive_errors:
                        raise
                    self._fail_all(error)
        finally:
            self._fail_all(RuntimeError("The engine has stopped."))

    def _deliver(self, events: list[TokenEvent]) -> None:
        for event in events:
            self._listeners[event.request_id](event)
            if event.result:
                del self._listeners[event.request_id]

    def _drop(self, request_id: int) -> Listener | None:
        self._engine.abort(request_id)
        return self._listeners.pop(request_id, None)

    def _fail_all(self, error: Exception) -> None:
        for request_id, listener in list(self._listeners.items()):
            self._drop(request_id)
            listener(error)
