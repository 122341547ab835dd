"""A session groups rollouts that share settings and a cache, and gives agents an endpoint."""

from collections.abc import Callable
from functools import cached_property
from typing import Any, Self

from areno.base.errors import ArenoError
from areno.batch.sequences import SamplingParams
from areno.plugins.registry import installed
from areno.rewards.record import RewardRecord
from areno.trainer.driver import Driver
from areno.trainer.temperatures import Origin


class RolloutSession:
    """`Trainer.rollout_session` makes a session. Leaving the session frees the cache's memory."""

    def __init__(
        self,
        driver: Driver,
        open_sessions: list["RolloutSession"],
        sampling_params: SamplingParams,
        seed: Callable[[], int],
        loss_mask_policy: object,
        max_running_prompts: int | None,
        timeout_s: float | None,
        proxy: bool,
    ) -> None:
        if max_running_prompts is not None and max_running_prompts < 1:
            raise ArenoError("max_running_prompts must be at least 1.")
        self.sampling_params = sampling_params
        self.max_running_prompts = max_running_prompts or driver.engine.max_running
        self._driver = driver
        self._open_sessions, self._seed = open_sessions, seed
        self._policy = loss_mask_policy
        self._timeout_s, self._has_proxy = timeout_s, proxy

    @property
    def base_url(self) -> str:
        return self._endpoint().base_url

    @property
    def api_key(self) -> str:
        return self._endpoint().api_key

    def get_base_url(self) -> str:
        return self.base_url

    def finish_requests(self) -> None:
        """Does nothing. The original AReno's agents call this, but no request waits for it."""

    def train_batch(
        self, trajectories: Any, reward_fn: Callable[[RewardRecord], float] | None = None
    ) -> Any:
        """Makes the result of `run_agent` an `AgentTrainBatch`: a row for each item and fork."""
        self._note_turns()
        return self._agents.train_batch(trajectories, reward_fn, self._policy)

    def __enter__(self) -> Self:
        engine = self._driver.engine
        self._outer_limit, engine.max_running = engine.max_running, self.max_running_prompts
        self._open_sessions.append(self)
        return self

    def __exit__(self, *_: object) -> None:
        if self not in self._open_sessions:  # the trainer was closed inside the session
            return
        self._open_sessions.remove(self)
        if "_agents" in vars(self):
            self._agents.close()
            self._note_turns()
        with self._driver.service.lock:
            self._driver.engine.max_running = self._outer_limit
            self._driver.engine.drop_cache()

    async def __aenter__(self) -> Self:
        return self.__enter__()

    async def __aexit__(self, *_: object) -> None:
        self.__exit__()

    @cached_property
    def _agents(self) -> Any:
        """Returns the proxy's side of this session, from the plugin that runs agents."""
        params, driver = self.sampling_params, self._driver
        params = params.model_copy(update={"seed": self._seed()}) if params.seed is None else params
        source = installed().load("sample_sources", "agent")
        return source.session_endpoint(driver.service, driver.chat, params, self._timeout_s)

    def _endpoint(self) -> Any:
        if not (self._has_proxy and self in self._open_sessions):
            raise ArenoError("Only an open session with proxy=True has an HTTP endpoint.")
        if not self._agents.is_open:  # few sessions need the proxy, so it starts on first use
            params = self.sampling_params  # for rows that are trained before the session ends
            origin = Origin(params.logprob_temperature, params.truncates)
            self._driver.temperatures.last_rollout = origin
            self._agents.open()
        return self._agents

    def _note_turns(self) -> None:
        for turn in [*self._agents.turns]:
            self._driver.note_rollouts(turn.prompt_tokens, [turn.response])
