"""Runs episodes, a bounded number at a time, and ends any that exceed a limit."""

import itertools
import queue
import random
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from areno.internal import EngineService
from areno.plugin import ArenoError, Chat, Failure, SamplingParams, SamplingSettings
from areno_serve.agents.episode import Episode, EpisodeResult
from areno_serve.agents.function import CUT_OFF_ERRORS, AgentTask
from areno_serve.agents.hosts import ProcessHost, ThreadHost
from areno_serve.agents.proxy import Proxy
from areno_serve.agents.transcript import claimed
from areno_serve.agents.types import AgentBatch, AgentContext

_DEFAULT_EPISODES = 128

EpisodeId = tuple[int, int]  # (prompt index, sample index)


@dataclass(frozen=True, eq=False)
class EpisodeBatch:
    """An `EpisodeBatch` holds what the episodes of one batch share."""

    batch: AgentBatch
    params: SamplingParams
    proxy: Proxy
    ended: Callable[[int, int, EpisodeResult], None]  # takes the two indices and the result


@dataclass(frozen=True)
class _Running:
    episodes: EpisodeBatch
    place: EpisodeId | None  # None if one `run_agent` call has the whole batch
    episode: Episode
    key: str


class EpisodeRunner:
    """Plays an agent's episodes. It starts the proxy for the first episode."""

    def __init__(
        self, settings: SamplingSettings, chat: Chat, notice: Callable[[str], None]
    ) -> None:
        assert settings.agent_fn is not None
        self._settings, self._chat, self._notice = settings, chat, notice
        self._parser = chat.tool_parser(settings.tool_parser)
        usual = 1 if settings.agent_in_process else _DEFAULT_EPISODES
        self._max_episodes = settings.max_episodes or usual
        self._reports: queue.SimpleQueue[tuple[int, Any]] = queue.SimpleQueue()
        self._waiting: deque[tuple[EpisodeBatch, EpisodeId | None]] = deque()
        self._running: dict[int, _Running] = {}
        self._numbers = itertools.count()
        self._service: EngineService | None = None
        self._proxy: Proxy | None = None
        host_type = ThreadHost if settings.agent_in_process else ProcessHost
        self._host = host_type(settings.agent_fn, self._report)
        self.takes_batch = self._host.takes_batch

    def close(self) -> None:
        self._host.close()
        if self._proxy:
            self._proxy.close()
        self._service = self._proxy = None

    def begin(
        self,
        service: EngineService,
        batch: AgentBatch,
        params: SamplingParams,
        on_end: Callable[[int, int, EpisodeResult], None],
    ) -> Callable[[], None]:
        """Queues the batch's episodes, and returns a function that cancels them. `poll` calls
        `on_end` with the prompt's index and the sample's, for each episode that has ended."""
        self._service = service
        self._proxy = self._proxy or Proxy(service, self._chat, self._parser, self._notice)
        episodes = EpisodeBatch(batch, params, self._proxy, on_end)
        places = [(item.prompt_index, item.sample_index) for item in batch.iter_samples()]
        self._waiting += [(episodes, None)] if self.takes_batch else [(episodes, p) for p in places]
        return partial(self._cancel, episodes)

    def _cancel(self, episodes: EpisodeBatch) -> None:
        self._waiting = deque(entry for entry in self._waiting if entry[0] is not episodes)
        for number in [
            number for number, each in self._running.items() if each.episodes is episodes
        ]:
            self._host.stop(number)
            episodes.proxy.dismiss(self._running.pop(number).key)

    def poll(self) -> None:
        """Collects finished episodes, stops any that exceed a limit, and starts waiting ones."""
        while not self._reports.empty():
            number, result = self._reports.get()
            if isinstance(result, ArenoError):
                raise result
            if number in self._running:
                self._finish(number, result)
        for number, each in list(self._running.items()) if self._host.can_kill else ():
            looping = each.episode.overran == "turns" and not each.episode.is_shared
            if looping or each.episode.own_seconds > self._settings.agent_timeout_s:
                self._host.stop(number)
                limit = f"{self._settings.agent_timeout_s:g} s of its own (--agent-timeout-s)"
                self._finish(number, Failure("agent timeout", f"The agent took more than {limit}."))
        while self._waiting and len(self._running) < self._max_episodes:
            self._start(*self._waiting.popleft())

    def _start(self, episodes: EpisodeBatch, place: EpisodeId | None) -> None:
        seed = random.Random(f"{episodes.params.seed} {place}").getrandbits(64)
        params = episodes.params.model_copy(update={"seed": seed})
        episode = Episode(
            params, self._settings.max_turns * (1 if place else len(episodes.batch)), not place
        )
        context = AgentContext(
            episodes.proxy.base_url, episodes.proxy.admit(episode), self._max_episodes
        )
        self._running[number := next(self._numbers)] = _Running(
            episodes, place, episode, context.api_key
        )
        work = episodes.batch if place is None else episodes.batch.records[place[0]]
        self._host.start(number, AgentTask(work, context, seed))

    def _finish(self, number: int, result: Any) -> None:
        each = self._running.pop(number)
        episodes = each.episodes
        episodes.proxy.dismiss(each.key)
        if each.place is not None:
            episodes.ended(*each.place, _outcome(each.episode, result))
            return
        owned = {} if isinstance(result, Failure) else claimed(each.episode.turns, result)
        lost = EpisodeResult([], failure=result if isinstance(result, Failure) else _NO_TURNS)
        for place in (
            (item.prompt_index, item.sample_index) for item in episodes.batch.iter_samples()
        ):
            episodes.ended(*place, EpisodeResult(owned[place]) if place in owned else lost)

    def _report(self, number: int, result: Any) -> None:
        self._reports.put((number, result))
        if service := self._service:
            service.wake()


_NO_TURNS = Failure("agent error", "The agent got no reply from the model. Does it use its client?")


def _outcome(episode: Episode, result: Any) -> EpisodeResult:
    turns = list(episode.turns)
    # Some frameworks raise at a reply that was cut off. That counts as truncation, not a crash.
    was_cut = isinstance(result, Failure) and turns and turns[-1].response.finish_reason == "length"
    if turns and (episode.overran or (was_cut and result.error_type in CUT_OFF_ERRORS)):
        return EpisodeResult(turns, truncated=True)
    if episode.overran:
        return EpisodeResult(
            [], failure=Failure("agent error", "Its first prompt is over --max-context-len.")
        )
    if isinstance(result, Failure) or not turns:
        return EpisodeResult(turns, failure=result if isinstance(result, Failure) else _NO_TURNS)
    if isinstance(result, list) and len(result) != len(turns):
        detail = f"The agent returned {len(result)} rewards for {len(turns)} turns."
        return EpisodeResult(turns, failure=Failure("agent error", detail))
    if isinstance(result, list) and episode.had_overlap:
        detail = "The agent's requests overlapped, so its turns have no order. Return one number."
        return EpisodeResult(turns, failure=Failure("agent error", detail))
    return EpisodeResult(turns, result)
