"""A replica on another rank schedules its own generation, for the requests that it is sent."""

from dataclasses import dataclass
from typing import Literal

from areno.internal import Engine, EngineLoad, NewRequest, RequestOutput
from areno.plugin import ArenoError

Action = Literal["abort", "pause", "resume"]


@dataclass(frozen=True)
class ReplicaSettings:
    """Every replica takes these from the engine on rank 0."""

    weight_version: int
    restarts: int
    max_running: int
    keeps_activations: bool


@dataclass(frozen=True)
class ToReplica:
    settings: ReplicaSettings
    calls: list[NewRequest | tuple[Action, int]]


@dataclass(frozen=True)
class FromReplica:
    outputs: list[RequestOutput]
    load: EngineLoad
    computed_tokens: int  # since its last message
    error: ArenoError | None = None


class Replica:
    def __init__(self, engine: Engine) -> None:
        self.engine, self._restarts = engine, 0
        self.is_held = True  # it must not generate until rank 0 next sends it a message

    @property
    def busy(self) -> bool:
        return self.engine.busy and not self.is_held

    def receive(self, message: ToReplica) -> None:
        engine, settings, self.is_held = self.engine, message.settings, False
        if settings.restarts != self._restarts:
            self._restarts = settings.restarts
            engine.drop_cache()
        engine.weight_version, engine.max_running = settings.weight_version, settings.max_running
        engine.keeps_activations = settings.keeps_activations
        for call in message.calls:
            if isinstance(call, NewRequest):
                engine.add(call)
            else:
                getattr(engine, call[0])(call[1])

    def step(self) -> FromReplica | None:
        """Runs one pass, and returns any message for rank 0."""
        outputs, error = [], None
        try:
            outputs = self.engine.step()
        except ArenoError as fault:
            error, self.is_held = fault, True
        if not (outputs or error):
            return None
        computed, self.engine.computed_tokens = self.engine.computed_tokens, 0
        return FromReplica(outputs, self.engine.load(), computed, error)
