"""What an algorithm provides. Data, evaluation, logging and saving are the run's."""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Generic, TypeVar

from areno.run.config import RunConfig

if TYPE_CHECKING:
    from areno.run.step import Step

C = TypeVar("C", bound=RunConfig)


class Algorithm(ABC, Generic[C]):
    config_type: type[C]

    def __init__(self, config: C) -> None:
        self.config = config

    @abstractmethod
    def step(self, step: "Step") -> None:
        """Makes sequences of `step.sample()`, and gives them to `step.train()` with a loss."""
