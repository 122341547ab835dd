"""Sample sources. Core's own draws completions; a plugin's can run agents or serve clients."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from areno.batch.sequences import SamplingParams, TrainSequence
from areno.chat.chat import Chat
from areno.data.examples import Example
from areno.engine.rollouts import Rollouts
from areno.engine.service import EngineService
from areno.plugins.registry import installed
from areno.rollout.reward_manager import RewardManager
from areno.rollout.samples import Sample
from areno.settings.rollout_plan import RolloutPlan
from areno.trainer.driver import Driver

# Takes an example's index and its samples.
Deliver = Callable[[int, list[Sample]], None]


@dataclass(frozen=True)
class SampleRequest:
    """A request for `n_samples` samples of each example."""

    examples: Sequence[Example]
    n_samples: int
    params: SamplingParams
    is_trained: bool  # False in an evaluation
    deliver: Deliver  # call it once for each example, and the run then scores the samples


@dataclass(frozen=True)
class SourceContext:
    """What a run lends to its sample source. The model is loaded only after the source is made."""

    config: Any  # the command's settings
    chat: Chat
    say: Callable[[str], None]  # prints a line
    notice: Callable[[str], None]  # prints a line, unless it has been printed before
    _driver: Driver
    _rewards: RewardManager

    @property
    def engine(self) -> EngineService:
        return self._driver.service

    @property
    def reward_manager(self) -> RewardManager:
        """For our own plugins, which are released with core. Others call `score`."""
        return self._rewards

    @property
    def has_rewards(self) -> bool:
        """Returns whether the user gave a reward function or a reward model."""
        return bool(self._rewards.for_training.scorer or self._rewards.for_training.model)

    @property
    def longest_sample(self) -> tuple[int, str]:
        """Returns the most tokens that one training row can have, and what limits them."""
        memory, context = self._driver.memory, self._driver.local.model.config.context_len
        in_memory = max(memory.longest_row, memory.limits.max_tokens)
        return min((in_memory, "the memory"), (context, "the model's context"))

    def check_row(self, row: TrainSequence) -> None:
        """Raises `ArenoError` if the model cannot be trained on `row`."""
        row.check_alignment()
        self._driver.local.model.check_row(row)

    def score(self, group: Sequence[Sample], metadata: dict[str, int]) -> list[Sample]:
        """Returns scored copies of the samples of one row. Any thread may call this."""
        return self._rewards.start(group, metadata).result()


class SampleSource:
    """Makes a run's samples. Override `generate` to answer the dataset's rows in another way, or
    set `reads_dataset = False` and override `take` to bring samples from elsewhere."""

    reads_dataset: ClassVar[bool] = True
    makes_prompts: ClassVar[bool] = False  # if so, a row needs no `prompt`
    # If so, a sample's `rewards` may arrive with terms, and the run needs no other reward.
    gives_rewards: ClassVar[bool] = False

    def __init__(self, context: SourceContext) -> None:
        self.context = context
        self._completing: dict[Rollouts, tuple[list[Example], Deliver]] = {}

    def generate(self, request: SampleRequest) -> Callable[[], None]:
        """Starts on a request without waiting, and returns a function that cancels it."""

        return self.complete(request.examples, request.n_samples, request.params, request.deliver)

    def complete(
        self, examples: Sequence[Example], n_samples: int, params: SamplingParams, deliver: Deliver
    ) -> Callable[[], None]:
        """Queues completions of the examples' prompts, and returns a function that cancels them."""
        prompts = [example.prompt_tokens for example in examples]
        rollouts = Rollouts(self.context.engine, prompts, n_samples, params)
        self._completing[rollouts] = [*examples], deliver
        return rollouts.close

    def poll(self) -> None:
        """Delivers what has finished. The run calls this after each step of the engine."""
        for rollouts, (examples, deliver) in [*self._completing.items()]:
            for index, responses in rollouts.ended():
                deliver(index, [Sample(examples[index], index, each) for each in responses])
            if not rollouts.unfinished:
                del self._completing[rollouts]

    def close(self) -> None:
        """Frees whatever the source holds, when the command ends."""

    @contextmanager
    def opened(self, folder: Path, state: dict[str, Any]) -> Iterator[None]:
        """Spans a run's training. `folder` is for the source's own files, and `state` is what
        `state()` gave for the checkpoint that the run resumes."""
        yield

    def take(self) -> tuple[list[Sample], dict[str, float]]:
        """Keeps the engine running until a step's samples are scored. Returns them and metrics."""
        raise NotImplementedError("A source that reads no dataset must define `take`.")

    def state(self) -> dict[str, Any]:
        """Returns the JSON values that a checkpoint must hold, once what was taken is trained."""
        return {}

    def forget(self, state: dict[str, Any]) -> None:
        """Drops what had been trained by the time of `state`. No resume will go back so far."""


def source_type(plan: RolloutPlan) -> type[SampleSource]:
    return installed().load("sample_sources", plan.source) if plan.source else SampleSource
