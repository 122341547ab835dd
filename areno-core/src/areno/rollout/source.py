"""A feed gives a run its samples from outside, in place of a dataset that the run samples."""

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from areno.chat.chat import Chat
from areno.rollout.reward_manager import RewardSources
from areno.rollout.samples import Sample
from areno.run.display import Display
from areno.trainer.driver import Driver


@dataclass(frozen=True)
class FedRun:
    driver: Driver
    chat: Chat
    rewards: RewardSources
    folder: Path  # for the feed's own files
    display: Display


class Feed(ABC):
    @abstractmethod
    def opened(self, run: FedRun, state: dict[str, Any]) -> AbstractContextManager[None]:
        """Starts on a loaded model. `state` is that of the checkpoint which the run resumes."""

    @abstractmethod
    def take(self) -> tuple[list[Sample], dict[str, float]]:
        """Keeps the engine running until a step's samples are in, and returns them with metrics."""

    @abstractmethod
    def state(self) -> dict[str, Any]:
        """Returns what a checkpoint must hold, as JSON values, once what was taken is trained."""

    @abstractmethod
    def forget(self, state: dict[str, Any]) -> None:
        """Drops what had been trained by the time of `state`. No resume will go back so far."""
