"""A thread-safe front for the engine: any thread submits requests, and one thread steps it."""

import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from areno.batch.sequences import SamplingParams
from areno.distributed.worker_group import RankLost
from areno.engine.engine import Engine, EngineLoad
from areno.engine.request import RequestOutput

OutputCallback = Callable[[RequestOutput | Exception], None]

_IDLE_WAIT_S = 0.05
_PROBE_INTERVAL_S = 1
_STUCK_AFTER_S = 300


@dataclass(frozen=True)
class Submitted:
    """The controls of a submitted request. Any thread may call them."""

    abort: Callable[[], None]
    pause: Callable[[], None]
    resume: Callable[[], None]


class EngineService:
    """`submit`, `fault` and `load` may be called from any thread, and never wait."""

    class Stopped(Exception):
        """The error of a request that is still running when the service ends."""

    def __init__(self, engine: Engine, lost: Callable[[], str | None] = lambda: None) -> None:
        """Wraps `engine`. `lost` returns why its ranks have failed, or None if they have not."""
        self._lost = lost
        self.vocab_size = engine.model.config.vocab_size
        self.engine = engine
        self.lock = threading.RLock()  # its holder has sole use of the model
        self._inbox: deque[Callable[[], Any]] = deque()
        self._has_work = threading.Event()
        self._callbacks: dict[int, OutputCallback] = {}
        self._step_began: float | None = None
        self._last_error: str | None = None  # until a pass gives a token again

    @property
    def longest_sequence(self) -> int:
        return self.engine.longest_sequence

    def load(self) -> EngineLoad:
        return self.engine.load()

    def submit(
        self,
        prompt: Sequence[int],
        params: SamplingParams,
        callback: OutputCallback,
        **options: Any,
    ) -> Submitted:
        """Queues a request, as `Engine.submit` takes it. `callback` runs on the engine's thread."""
        ids: list[int] = []

        def start() -> None:
            try:
                ids.append(self.engine.submit(prompt, params, **options))
                self._callbacks[ids[0]] = callback
            except Exception as error:
                callback(error)

        def later(action: Callable[[int], Any]) -> Callable[[], None]:
            return lambda: self._enqueue(lambda: [*map(action, ids)])

        self._enqueue(start)
        return Submitted(later(self._drop), later(self.engine.pause), later(self.engine.resume))

    @property
    def fault(self) -> str | None:
        """Returns why the engine cannot serve now, or None if it can."""
        began = self._step_began
        if began is not None and time.monotonic() - began > _STUCK_AFTER_S:
            return f"A forward pass has run for over {_STUCK_AFTER_S} s."
        return self._lost() or self._last_error

    def probe(self) -> None:
        """Generates one token, and raises if that fails. Call this on the engine's thread."""
        self.submit([0], SamplingParams(max_new_tokens=1), lambda _: None)
        self.step()

    def step(self) -> None:
        """Runs the queued calls, then one forward pass. An idle engine first waits briefly."""
        if not self.engine.can_step:
            self._has_work.wait(_IDLE_WAIT_S)
            if failure := self._lost():
                raise RankLost(failure)
        with self.lock:
            self.drain_inbox()
            self._step_began = time.monotonic()
            try:
                outputs = self.engine.step()
            finally:
                self._step_began = None
            self._last_error = None if outputs else self._last_error
            self._deliver(outputs)

    def step_or_fail_requests(self) -> None:
        """Takes a step. An error goes to the requests in flight, unless it is a rank's loss."""
        try:
            if self._last_error and not self.engine.busy:
                self._has_work.wait(_PROBE_INTERVAL_S)
                self.probe()  # nobody would send a request to a server that is unhealthy
            self.step()
        except RankLost:
            raise
        except Exception as error:
            self._fail_all(error)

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
                self.step_or_fail_requests() if survive_errors else self.step()
        finally:
            self._fail_all(self.Stopped("The engine has stopped."))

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
        self._last_error = str(error) or repr(error)
        with self.lock:
            self.drain_inbox()
            for request_id, callback in list(self._callbacks.items()):
                self._drop(request_id)
                callback(error)
