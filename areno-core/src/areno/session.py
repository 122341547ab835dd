"""A scope for rollouts that share settings and cached prefixes."""

import weakref
from contextlib import suppress
from typing import Self

from areno.engine.engine import Engine
from areno.errors import ArenoError
from areno.sequences import SamplingParams


class RolloutSession:
    """Made by `Trainer.rollout_session`. Leaving it gives the cache's memory back."""

    def __init__(
        self,
        engine: Engine,
        open_sessions: list["RolloutSession"],
        sampling_params: SamplingParams,
        max_running_prompts: int | None,
        proxy: bool,
    ) -> None:
        if max_running_prompts is not None and max_running_prompts < 1:
            raise ArenoError("max_running_prompts must be at least 1.")
        self.sampling_params = sampling_params
        self.max_running_prompts = max_running_prompts or engine.scheduler.max_running
        # Weak, so that a session left in a variable does not keep a closed trainer's model.
        self._engine = weakref.proxy(engine)
        self._open_sessions = open_sessions
        self._proxy = proxy

    @property
    def base_url(self) -> str:
        reason = "no installed plugin offers one" if self._proxy else "it has proxy=False"
        raise ArenoError(f"This session has no HTTP proxy: {reason}. Use Trainer.rollout_batch.")

    def __enter__(self) -> Self:
        scheduler = self._engine.scheduler
        self._outer_limit, scheduler.max_running = scheduler.max_running, self.max_running_prompts
        self._open_sessions.append(self)
        return self

    def __exit__(self, *_: object) -> None:
        self._open_sessions.remove(self)
        with suppress(ReferenceError):  # the trainer was closed inside the session
            self._engine.scheduler.max_running = self._outer_limit
            self._engine.drop_cache()

    async def __aenter__(self) -> Self:
        return self.__enter__()

    async def __aexit__(self, *_: object) -> None:
        self.__exit__()
