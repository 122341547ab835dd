"""A session groups rollouts that share settings and a cache, and gives agents an endpoint."""

import threading
import warnings
from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import cached_property
from typing import Any, Self

from areno_serve.agents.episode import Episode, as_row
from areno_serve.agents.transcript import claimed, record_of
from areno_serve.agents.types import AgentTrainBatch, LossMaskPolicy, claims_in, turns_in
from areno.base.errors import ArenoError
from areno.batch.sequences import SamplingParams
from areno.chat.tool_parsers import choose_parser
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
        loss_mask_policy: LossMaskPolicy | None,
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
        self._policy = loss_mask_policy or LossMaskPolicy()
        self._timeout_s, self._has_proxy = timeout_s, proxy
        self._stack = ExitStack()

    @property
    def base_url(self) -> str:
        return self._endpoint[0]

    @property
    def api_key(self) -> str:
        return self._endpoint[1]

    def get_base_url(self) -> str:
        return self.base_url

    def finish_requests(self) -> None:
        """Does nothing. The original AReno's agents call this, but no request waits for it."""

    def train_batch(
        self, trajectories: Any, reward_fn: Callable[[RewardRecord], float] | None = None
    ) -> AgentTrainBatch:
        """Converts the result of `run_agent` to one row for each item, and one for each fork."""
        items = {(t.item.prompt_index, t.item.sample_index): t.item for t in turns_in(trajectories)}
        owned = claimed(self._episode.turns, claims_in(trajectories))
        batch, rewards = AgentTrainBatch(), []
        for place, item in sorted(items.items()):
            metadata = {"prompt_index": place[0], "sample_index": place[1]}
            record = record_of(item.record, owned[place], self._driver.chat, metadata)
            for turn in owned[place]:
                self._driver.note_rollouts(turn.prompt_tokens, [turn.response])
            row = as_row(
                owned[place], self._policy.assistant_text, self._policy.assistant_tool_calls
            )
            rewards += [float(reward_fn(record))] * len(row.spans) if reward_fn else []
            for span in (slice(*span) for span in row.spans):
                batch.token_rows.append(row.tokens[span])
                batch.response_masks.append([not in_prompt for in_prompt in row.prompt_mask[span]])
                batch.loss_masks.append(row.loss_mask[span])
                batch.rollout_logprobs.append(row.logprobs[span])
                batch.records.append(item.record)
                batch.reward_records.append(record)
        batch.rewards = rewards if reward_fn else None
        return batch

    def __enter__(self) -> Self:
        engine = self._driver.engine
        self._outer_limit, engine.max_running = engine.max_running, self.max_running_prompts
        self._open_sessions.append(self)
        return self

    def __exit__(self, *_: object) -> None:
        if self not in self._open_sessions:  # the trainer was closed inside the session
            return
        self._open_sessions.remove(self)
        self._stack.close()
        for turn in self._episode.turns if "_endpoint" in vars(self) else ():
            self._driver.note_rollouts(turn.prompt_tokens, [turn.response])
        vars(self).pop("_endpoint", None)
        with self._driver.service.lock:
            self._driver.engine.max_running = self._outer_limit
            self._driver.engine.drop_cache()

    async def __aenter__(self) -> Self:
        return self.__enter__()

    async def __aexit__(self, *_: object) -> None:
        self.__exit__()

    @cached_property
    def _episode(self) -> Episode:
        params = self.sampling_params
        params = params.model_copy(update={"seed": self._seed()}) if params.seed is None else params
        return Episode(params, None, is_shared=True, request_timeout_s=self._timeout_s)

    @cached_property
    def _endpoint(self) -> tuple[str, str]:
        """Starts the proxy on first use, as few sessions need it. Returns its URL and key."""
        if not (self._has_proxy and self in self._open_sessions):
            raise ArenoError("Only an open session with proxy=True has an HTTP endpoint.")
        params = self.sampling_params  # for rows that are trained before the session ends
        self._driver.temperatures.last_rollout = Origin(
            params.logprob_temperature, params.truncates
        )
        service, parser = self._driver.service, choose_parser(self._driver.chat.template)
        proxy = installed().load("proxies", "server")(
            service, self._driver.chat, parser, warnings.warn
        )
        self._stack.enter_context(closing(proxy))
        # The agent runs on the caller's thread, so the engine gets a thread of its own.
        done = threading.Event()
        thread = threading.Thread(target=service.run, args=(done.is_set, True), daemon=True)
        thread.start()
        self._stack.callback(thread.join)
        self._stack.callback(done.set)
        return proxy.base_url, proxy.admit(self._episode)
