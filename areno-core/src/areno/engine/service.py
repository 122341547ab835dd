"""The engine service lets other threads use the engine while one thread runs it."""

import threading
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

from areno.batch.sequences import SamplingParams
from areno.distributed.heartbeat import RankLost
from areno.engine.engine import Engine
from areno.engine.request import LogitsProcessor, RequestOutput
from areno.engine.sampler import TopLogprobs

OutputCallback = Callable[[RequestOutput | Exception], None]

_IDLE_WAIT_S = 0.05


class EngineStopped(Exception):
    """A request gets this error if it is still running when the service ends."""


@dataclass(frozen=True)
class EngineLoad:
    running: int
    waiting: int
    pages_held: int
    pages: int
    preemptions: int


class EngineService:
    """`submit`, `prompt_logprobs` and `load` may be called from any thread, and never wait."""

    def __init__(self, engine: Engine, lost: Callable[[], str | None] = lambda: None) -> None:
        """Wraps `engine`. `lost` returns why its ranks have failed, or None if they have not."""
        self._lost = lost
        self.vocab_size = engine.model.config.vocab_size
        self.engine = engine
        self.lock = threading.RLock()  # its holder has sole use of the model
        self._inbox: deque[Callable[[], Any]] = deque()
        self._has_work = threading.Event()
        self._callbacks: dict[int, OutputCallback] = {}

    @property
    def longest_sequence(self) -> int:
        return self.engine.longest_sequence

    def load(self) -> EngineLoad:
        each = [
            (len(s.running), len(s.waiting), s.pool.held, s.pool.capacity, s.preemptions)
            for s in self.engine.schedulers
        ]
        return EngineLoad(*map(sum, zip(*each, strict=True)))

    def submit(
        self,
        prompt: Sequence[int],
        params: SamplingParams,
        callback: OutputCallback,
        logits_processor: LogitsProcessor | None = None,
        top_logprobs: int | None = None,
        affinity_key: Hashable = None,
        streams: bool = True,
    ) -> Callable[[], None]:
        """Queues a request and returns its abort function. `callback` runs on the engine thread."""
        ids: list[int] = []
        options = logits_processor, top_logprobs, affinity_key, streams

        def start() -> None:
            try:
                ids.append(self.engine.submit(prompt, params, *options))
                self._callbacks[ids[0]] = callback
            except Exception as error:
                callback(error)

        self._enqueue(start)
        return lambda: self._enqueue(lambda: [*map(self._drop, ids)])

    def prompt_logprobs(self, prompt: Sequence[int], count: int) -> Future[list[TopLogprobs]]:
        future: Future[list[TopLogprobs]] = Future()

        def compute() -> None:
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(self.engine.prompt_logprobs(prompt, count))
                except Exception as error:
                    future.set_exception(error)

        self._enqueue(compute)
        return future

    def step(self) -> None:
        """Runs the queued calls, then one forward pass. An idle engine first waits briefly."""
        if not self.engine.busy:
            self._has_work.wait(_IDLE_WAIT_S)
            if failure := self._lost():
                raise RankLost(failure)
        with self.lock:
            self.drain_inbox()
            self._deliver(self.engine.step())

    def drain_inbox(self) -> None:
        with self.lock:
            self._has_work.clear()
            while self._inbox:
                self._inbox.popleft()()

    def run(self, until: Callable[[], bool], survive_errors: bool = False) -> None:
        """Steps the engine until `until()` is true. Call this on the thread that loaded the model,
        because a second OpenMP thread pool slows both pools."""
        try:
            while not until():
                try:
                    self.step()
                except Exception as error:
                    if not survive_errors or isinstance(error, RankLost):
                        raise
                    self._fail_all(error)
        finally:
            self._fail_all(EngineStopped("The engine has stopped."))

    def wake(self, *_: object) -> None:
        """Wakes `run`, so that it checks `until` again now."""
        self._has_work.set()

    def _enqueue(self, call: Callable[[], Any]) -> None:
        self._inbox.append(call)
        self._has_work.set()

    def _deliver(self, outputs: list[RequestOutput]) -> None:
        for output in outputs:
            self._callbacks[output.request_id](output)
            if output.result:
                del self._callbacks[output.request_id]

    def _drop(self, request_id: int) -> OutputCallback | None:
        self.engine.abort(request_id)
        return self._callbacks.pop(request_id, None)

    def _fail_all(self, error: Exception) -> None:
        with self.lock:
            self.drain_inbox()
            for request_id, callback in list(self._callbacks.items()):
                self._drop(request_id)
                callback(error)
