"""What an algorithm provides. Data, evaluation, logging and saving are the run's."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from areno.base.config import ModelRole
from areno.batch.sequences import TrainSequence
from areno.chat.chat import Chat
from areno.data.layouts import tools_of
from areno.data.rows import Row, check_text_or_chat
from areno.run.config import RewardConfig, RunConfig
from areno.run.settings import InputSettings, SamplingSettings

if TYPE_CHECKING:
    from areno.run.step import Step

C = TypeVar("C", bound=RunConfig)


def check_prompt(config: InputSettings, row: Row) -> None:
    if _reads_prompt(config, row):
        check_text_or_chat(row, "prompt")


def encode_prompt(config: InputSettings, row: Row, chat: Chat) -> list[TrainSequence]:
    tokens = chat.encode_prompt(row["prompt"], tools_of(row)) if _reads_prompt(config, row) else []
    return [TrainSequence(tokens=tokens)]


def _reads_prompt(config: InputSettings, row: Row) -> bool:
    """An agent may make its own prompts from any row."""
    return isinstance(row.get("prompt"), str | list) or not (
        isinstance(config, SamplingSettings) and config.agent_fn
    )


class Algorithm(ABC, Generic[C]):
    """The defaults suit an algorithm that samples answers to each row's `prompt`."""

    config_type: type[RunConfig] = RewardConfig
    experimental = False

    def __init__(self, config: C) -> None:
        self.config = config
        # What must outlast a resume goes here, as values that JSON can hold.
        self.state: dict[str, Any] = {}

    @abstractmethod
    def step(self, step: "Step") -> None:
        """Makes sequences of the step's examples or samples, and gives them to `step.train`."""

    def check(self, row: Row) -> None:
        """Raises `ArenoError` for a row of the wrong form. Every row passes here at the start."""
        check_prompt(self.config, row)

    def encode(self, row: Row, chat: Chat) -> list[TrainSequence]:
        return encode_prompt(self.config, row, chat)

    def check_length(self, steps: int) -> None:
        """Raises `ArenoError` if a run of at most this many steps is of no use."""

    def adapt_loss(self, loss_fn: Callable[..., Any]) -> Callable[..., Any]:
        """A program's own loss, as it should stand in for this algorithm's."""
        return loss_fn

    def roles(self) -> list[ModelRole]:
        """The models to load beside the actor."""
        return []

    def prepare(self, steps: "Iterable[Step]") -> None:
        """Runs before training. Between them, `steps` hold each example that the run will use."""

    def evaluate(self, step: "Step") -> dict[str, float]:
        """Measures of the held-out examples. With no reward, a lower first one is better."""
        step.sample()
        return {}


class CustomLoop(Algorithm[C]):
    """An algorithm of this kind brings a whole training loop, which runs in place of ours."""

    @abstractmethod
    def run(self) -> None: ...

    def step(self, step: "Step") -> None:
        raise AssertionError("a custom loop takes its own steps")
