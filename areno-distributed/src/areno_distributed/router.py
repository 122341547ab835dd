"""Rank 0's engine when there are several replicas: it generates for the first, and routes requests
to the others."""

from collections import deque
from collections.abc import Callable, Hashable
from dataclasses import astuple, replace
from typing import Any, Protocol

from areno.internal import Engine, EngineLoad, NewRequest, RequestOutput
from areno_distributed.replica import Action, FromReplica, ReplicaSettings, ToReplica

_MOST_AFFINITY_KEYS = 100_000


class Links(Protocol):
    commands_sent: int  # any command holds the other replicas until their next message
    arrived: deque[tuple[int, FromReplica]]

    def post(self, replica: int, message: ToReplica) -> None: ...


class Router(Engine):
    def __init__(self, replicas: int, links: Links, *engine_arguments: Any) -> None:
        super().__init__(*engine_arguments)
        self.before_step: Callable[[], None] = lambda: None  # called only if there are requests
        self._links = links
        self._homes: dict[int, tuple[int, int]] = {}  # each request's replica, and greatest length
        self._paused_anywhere: set[int] = set()
        self._affinities: dict[Hashable, int] = {}
        self._tokens_in_hand = [0] * replicas
        self._unsent: dict[int, list[NewRequest | tuple[Action, int]]] = {}
        self._loads: dict[int, EngineLoad] = {}
        self._synced_at: tuple[ReplicaSettings, int] | None = None

    @property
    def busy(self) -> bool:
        return len(self._homes) > len(self._paused_anywhere)

    @property
    def can_step(self) -> bool:
        is_behind = self.busy and self._synced_at != self._state()
        return super().busy or bool(self._links.arrived or self._unsent) or is_behind

    @property
    def max_running(self) -> int:
        return self.scheduler.max_running * len(self._tokens_in_hand)

    @max_running.setter
    def max_running(self, count: int) -> None:
        each = -(-count // len(self._tokens_in_hand))
        self.scheduler.max_running = min(each, self.max_running_seqs or each)

    def load(self) -> EngineLoad:
        """Adds up the replicas' loads, as each last reported its own."""
        own = super().load()
        idle = EngineLoad(0, 0, 0, own.pages, 0)
        every = [own]
        for replica, tokens in [*enumerate(self._tokens_in_hand)][1:]:
            last = self._loads.get(replica, idle)
            every.append(last if tokens else replace(idle, preemptions=last.preemptions))
        return EngineLoad(*map(sum, zip(*map(astuple, every), strict=True)))

    def add(self, new: NewRequest, affinity_key: Hashable = None) -> None:
        # A logits processor, such as a grammar, cannot leave this process.
        key = affinity_key or hash(tuple(new.prompt))
        home = 0 if new.logits_processor else self._home_for(key)
        self._homes[new.id] = home, new.max_length
        self._tokens_in_hand[home] += new.max_length
        if home:
            client = None if new.client is None else hash(new.client)
            self._unsent.setdefault(home, []).append(replace(new, client=client))
        else:
            super().add(new)

    def abort(self, request_id: int) -> None:
        if not self._forwarded("abort", request_id):
            super().abort(request_id)
        self._forget(request_id)

    def pause(self, request_id: int) -> None:
        if request_id in self._homes:
            self._paused_anywhere.add(request_id)
        if not self._forwarded("pause", request_id):
            super().pause(request_id)

    def resume(self, request_id: int) -> None:
        self._paused_anywhere.discard(request_id)
        if not self._forwarded("resume", request_id):
            super().resume(request_id)

    def drop_cache(self) -> None:
        super().drop_cache()
        if not self.busy:
            self._affinities.clear()

    def step(self) -> list[RequestOutput]:
        if self.busy:
            self.before_step()
        self._send()
        outputs = super().step() if super().busy else []
        arrived = self._links.arrived
        # An error waits for a step of its own, so that no output is lost with it.
        while arrived and not (outputs and arrived[0][1].error):
            outputs += self._take(*arrived.popleft())
        return outputs

    def _state(self) -> tuple[ReplicaSettings, int]:
        own = self.weight_version, self.restarts, self.scheduler.max_running, self.keeps_activations
        return ReplicaSettings(*own), self._links.commands_sent

    def _send(self) -> None:
        """Sends the calls that wait, and the settings to each replica that is held or behind."""
        state, replicas = self._state(), {*self._unsent}
        if self.busy and state != self._synced_at:
            replicas |= {
                home for home, tokens in enumerate(self._tokens_in_hand) if home and tokens
            }
            self._synced_at = state
        for replica in replicas:
            self._links.post(replica, ToReplica(state[0], self._unsent.pop(replica, [])))

    def _take(self, replica: int, message: FromReplica) -> list[RequestOutput]:
        self._loads[replica] = message.load
        self.computed_tokens += message.computed_tokens
        if message.error:
            self._synced_at = None
            if self._tokens_in_hand[replica]:  # or its requests have failed with another's error
                raise message.error
        outputs = [output for output in message.outputs if output.request_id in self._homes]
        for output in outputs:
            if output.result:
                self._forget(output.request_id)
        return outputs

    def _forwarded(self, action: Action, request_id: int) -> bool:
        if home := self._homes.get(request_id, (0, 0))[0]:
            self._unsent.setdefault(home, []).append((action, request_id))
        return bool(home)

    def _forget(self, request_id: int) -> None:
        home, length = self._homes.pop(request_id, (0, 0))
        self._tokens_in_hand[home] -= length
        self._paused_anywhere.discard(request_id)

    def _home_for(self, key: Hashable) -> int:
        if len(self._affinities) >= _MOST_AFFINITY_KEYS:
            self._affinities.clear()
        if key not in self._affinities:
            self._affinities[key] = self._tokens_in_hand.index(min(self._tokens_in_hand))
        return self._affinities[key]
