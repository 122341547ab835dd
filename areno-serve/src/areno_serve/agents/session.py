"""The HTTP endpoint of an SDK `RolloutSession`, for agents that the program runs itself."""

import threading
import warnings
from collections.abc import Callable
from contextlib import ExitStack, closing
from typing import Any

from areno.internal import EngineService
from areno.plugin import Chat, RewardRecord, SamplingParams
from areno_serve.agents.episode import Episode, as_row
from areno_serve.agents.proxy import Proxy
from areno_serve.agents.transcript import Transcript, claimed
from areno_serve.agents.types import AgentTrainBatch, LossMaskPolicy, claims_in, turns_in


class SessionEndpoint:
    def __init__(
        self, service: EngineService, chat: Chat, params: SamplingParams, timeout_s: float | None
    ) -> None:
        self._service, self._chat, self._stack = service, chat, ExitStack()
        self._episode = Episode(params, None, is_shared=True, request_timeout_s=timeout_s)
        self.turns, self.is_open = self._episode.turns, False

    def open(self) -> None:
        service, parser = self._service, self._chat.tool_parser()
        proxy = Proxy(service, self._chat, parser, warnings.warn)
        self._stack.enter_context(closing(proxy))
        # The agent runs on the caller's thread, so the engine gets a thread of its own.
        done = threading.Event()
        thread = threading.Thread(target=service.run, args=(done.is_set, True), daemon=True)
        thread.start()
        self._stack.callback(thread.join)
        self._stack.callback(done.set)
        self.base_url, self.api_key, self.is_open = proxy.base_url, proxy.admit(self._episode), True

    def close(self) -> None:
        self._stack.close()
        self.is_open = False

    def train_batch(
        self,
        trajectories: Any,
        reward_fn: Callable[[RewardRecord], float] | None,
        policy: LossMaskPolicy | None,
    ) -> AgentTrainBatch:
        items = {(t.item.prompt_index, t.item.sample_index): t.item for t in turns_in(trajectories)}
        owned, policy = claimed(self.turns, claims_in(trajectories)), policy or LossMaskPolicy()
        batch, rewards = AgentTrainBatch(), []
        for place, item in sorted(items.items()):
            record = Transcript(owned[place], self._chat).record(item.record)
            record.metadata = {"prompt_index": place[0], "sample_index": place[1]}
            row = as_row(owned[place], policy.assistant_text, policy.assistant_tool_calls)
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
