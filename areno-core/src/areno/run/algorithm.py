"""The base class of algorithms. An algorithm defines a step, and the run does the rest."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from areno.base.config import ModelRole
from areno.batch.sequences import TrainSequence
from areno.chat.chat import Chat
from areno.data.layouts import tools_of
from areno.data.rows import Row, Rows, check_text_or_chat
from areno.plugins.registry import installed
from areno.settings.groups import InputSettings
from areno.settings.run import RewardConfig, RunConfig

if TYPE_CHECKING:
    from areno.run.row_context import RowContext
    from areno.run.step import Step

C = TypeVar("C", bound=RunConfig)


@dataclass(frozen=True)
class Defaults:
    """A run scales these to its model, its rows and its ranks. The usual ones suit RL."""

    lr: float = 3e-6  # for all the weights of a model that is 4,096 wide
    batch_size: int = 4  # for a small dataset on one replica
    one_pass_rows: int = 128  # fewer rows than this get several passes


def check_prompt(config: InputSettings, row: Row) -> None:
    if _reads_prompt(config, row):
        check_text_or_chat(row, "prompt")


def encode_prompt(config: InputSettings, row: Row, chat: Chat) -> list[TrainSequence]:
    tokens = chat.encode_prompt(row["prompt"], tools_of(row)) if _reads_prompt(config, row) else []
    return [TrainSequence(tokens=tokens)]


def _reads_prompt(config: InputSettings, row: Row) -> bool:
    """Returns whether the row's `prompt` is used. An agent may make its own from any row."""
    if isinstance(row.get("prompt"), str | list) or not (name := config.rollout_plan().source):
        return True
    return not installed().load("sample_sources", name).makes_prompts


class Algorithm(ABC, Generic[C]):
    """An algorithm defines a step. The defaults suit one that samples answers to each `prompt`."""

    config_type: type[RunConfig] = RewardConfig
    experimental = False
    defaults = Defaults()
    # The metric of `evaluate` that ranks checkpoints. With None, the held-out reward does.
    metric_for_best: str | None = None
    greater_is_better = False
    # If `prepare` treats each row on its own, a resumed run leaves out the rows it is done with.
    prepares_each_row = False
    _why_chosen = ""  # if the user named no algorithm

    def __init__(self, config: C) -> None:
        self.config = config  # the run replaces it as it chooses what the user left open
        # State that must survive a resume goes here, as values that JSON can hold.
        self.state: dict[str, Any] = {}

    @classmethod
    def suits(cls, rows: Sequence[Row]) -> str | None:
        """Says what these rows have that calls for this algorithm, in a run that names no algorithm
        and no reward. They come from all over the dataset."""
        return None

    @abstractmethod
    def step(self, step: "Step") -> None:
        """Makes sequences of the step's examples or samples, and gives them to `step.train`."""

    def adapt_rows(self, rows: Rows, context: "RowContext") -> Rows:
        """Returns the rows to use in place of a dataset's, before any are held out. It is called
        for each dataset, the main one first."""
        return rows

    def check(self, row: Row) -> None:
        """Raises `ArenoError` for a malformed row. The run checks every row at its start."""
        check_prompt(self.config, row)

    def encode(self, row: Row, chat: Chat) -> list[TrainSequence]:
        return encode_prompt(self.config, row, chat)

    def check_length(self, steps: int) -> None:
        """Raises `ArenoError` if a run of at most this many steps is of no use."""

    def defaults_for(self, steps: int) -> dict[str, Any]:
        """Returns values for its own `CHOSEN` settings. `steps` is 0 for a run with no end."""
        return {}

    def updates_in(self, steps: int) -> int:
        """Returns how many passes `step.train` makes in that many steps."""
        return steps

    def adapt_loss(self, loss_fn: Callable[..., Any]) -> Callable[..., Any]:
        """Adapts a program's own `loss_fn` to stand in for this algorithm's loss."""
        return loss_fn

    def roles(self) -> list[ModelRole]:
        """Returns the models to load beside the actor."""
        return []

    def prepare(self, steps: "Iterable[Step]") -> None:
        """Runs before training. Together, `steps` hold every example that the run will use."""

    def evaluate(self, step: "Step") -> dict[str, float]:
        """Returns metrics of the held-out examples."""
        step.sample()
        return {}


class CustomLoop(Algorithm[C]):
    """An algorithm of this kind brings a whole training loop, which replaces AReno's."""

    @abstractmethod
    def run(self) -> None: ...

    def step(self, step: "Step") -> None:
        raise AssertionError("a custom loop takes its own steps")
