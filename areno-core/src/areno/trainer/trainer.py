"""`Trainer` is the SDK's interface to a model: it rolls out, scores, trains and saves."""

import asyncio
import random
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Self

from areno.base.config import ArenoConfig, ModelRole
from areno.base.errors import ArenoError
from areno.base.signals import uninterrupted
from areno.batch.sequences import RolloutResult, RolloutSequence, SamplingParams, TrainSequence
from areno.chat.chat import Prompt
from areno.checkpoint.build import build_skeleton
from areno.data.rows import Row, errors_at
from areno.engine.rollouts import Rollouts, full_collections_deferred
from areno.learner.learner import LossFn
from areno.plugins.registry import installed
from areno.plugins.trackers import TrackedRun, Tracker
from areno.trainer.driver import Driver
from areno.trainer.prompt_batches import PromptBatch, prompt_batches
from areno.trainer.session import RolloutSession

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

ScoredRow = Sequence[int] | TrainSequence


class Areno:
    """Names the one backend, for `Trainer(backend_type=Areno)`."""


class BackendType:
    """The original AReno lists its backends here."""

    Areno = Areno


DefaultBackend = Areno


class Trainer:
    """A trainer holds a model that samples and learns. Nothing loads before `init()` or `with`."""

    def __init__(
        self,
        world_size: int = 1,
        model_path: str | Path | None = None,
        backend_type: type[Areno] | None = None,
        custom_config: ArenoConfig | None = None,
        metrics_log_dir: str | Path | None = None,
    ) -> None:
        config = _with_world_size(ArenoConfig.model_validate(custom_config or {}), world_size)
        if not (path := model_path or config.model_path):
            raise ArenoError("Trainer needs model_path: a checkpoint's folder or its hub id.")
        if config.model_path not in (None, str(path)):
            raise ArenoError("Trainer and ArenoConfig name different models. Keep one.")
        if backend_type not in (None, Areno):
            raise ArenoError("backend_type can only be areno.api.Areno. Leave it out.")
        self._driver = Driver(path, config)
        self._seeds = random.Random(config.seed)
        self._sessions: list[RolloutSession] = []
        self._rollout_seconds = 0.0
        self._one_rollout = threading.Lock()
        self._board = _tensorboard(Path(metrics_log_dir)) if metrics_log_dir else None

    def init(self) -> None:
        """Loads the model. A second call does nothing."""
        self._driver.start()

    def close(self) -> None:
        """Frees the model. Weights that were not saved are lost."""
        while self._sessions:
            self._sessions[-1].__exit__()
        self._driver.close()

    def __enter__(self) -> Self:
        self.init()
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def weight_version(self) -> int:
        """Counts the updates that the actor has taken."""
        return self._driver.engine.weight_version

    def get_tokenizer(self) -> "PreTrainedTokenizerBase":
        return self._driver.source.tokenizer

    def dp_size(self) -> int:
        return self._driver.config.replicas

    def model_context_len(self) -> int:
        return build_skeleton(self._driver.source).config.context_len

    def load_prompt_batches(
        self,
        dataset: Sequence[Row],
        *,
        batch_size: int,
        max_prompt_tokens: int,
        prompt_key: str = "prompt",
        solutions_key: str = "solutions",
    ) -> Iterator[PromptBatch]:
        """Yields the rows once, in order, and skips those whose prompts are too long."""
        chat = self._driver.chat
        yield from prompt_batches(
            dataset, chat, batch_size, max_prompt_tokens, prompt_key, solutions_key
        )

    def rollout_session(
        self,
        *,
        sampling_params: SamplingParams,
        loss_mask_policy: object = None,
        max_running_prompts: int | None = None,
        timeout_s: float | None = 300.0,
        proxy: bool = True,
    ) -> RolloutSession:
        """Returns a scope, for `async with` or `with`, whose rollouts default to these settings."""
        return RolloutSession(
            self._driver,
            self._sessions,
            sampling_params,
            partial(self._seeds.getrandbits, 64),
            loss_mask_policy,
            max_running_prompts,
            timeout_s,
            proxy,
        )

    def rollout_batch(
        self,
        prompts: Sequence[Prompt],
        n_samples: int = 1,
        sampling_params: SamplingParams | None = None,
    ) -> list[RolloutResult]:
        """Samples answers to texts or chats, and returns one result for each prompt."""
        if isinstance(prompts, str) or any(isinstance(prompt, dict) for prompt in prompts):
            raise ArenoError("prompts must be a list of texts or of chats. Write [prompt] for one.")
        tokens = [self._driver.chat.encode_prompt(prompt) for prompt in prompts]
        return self.rollout_token_batch(tokens, n_samples, sampling_params)

    def rollout_token_batch(
        self,
        prompt_tokens: Sequence[Sequence[int]],
        n_samples: int = 1,
        sampling_params: SamplingParams | None = None,
    ) -> list[RolloutResult]:
        if n_samples < 1:
            raise ArenoError(f"n_samples is {n_samples}, and must be at least 1.")
        params = sampling_params or (
            self._sessions[-1].sampling_params if self._sessions else SamplingParams()
        )
        params = SamplingParams.model_validate(params)
        try:
            prompts = [[t if isinstance(t, int) else int(t) for t in row] for row in prompt_tokens]
        except (TypeError, ValueError) as error:
            raise ArenoError("prompt_tokens must be a list of lists of token ids.") from error

        if params.seed is None:
            params = params.model_copy(update={"seed": self._seeds.getrandbits(64)})
        start, service = time.perf_counter(), self._driver.service
        groups: dict[int, list[RolloutSequence]] = {}
        with (
            full_collections_deferred(),
            closing(Rollouts(service, prompts, n_samples, params)) as rollouts,
        ):
            while len(groups) < len(prompts):
                service.step()
                groups.update(rollouts.ended())
        self._rollout_seconds += time.perf_counter() - start
        for index, prompt in enumerate(prompts):
            self._driver.note_rollouts(prompt, groups[index])
        return [RolloutResult(prompt_tokens=p, sequences=groups[i]) for i, p in enumerate(prompts)]

    def train(
        self,
        batch_data: Sequence[TrainSequence],
        loss_fn: LossFn,
        mini_bs: int | None = 8,
        gradient_accumulation_steps: int | None = None,
    ) -> dict[str, float]:
        """Updates the actor once, or once every `mini_bs * gradient_accumulation_steps` rows."""
        rows, start = list(batch_data), time.perf_counter()
        metrics = self._driver.train("actor", rows, loss_fn, mini_bs, gradient_accumulation_steps)
        train_seconds = time.perf_counter() - start
        rollout_seconds, self._rollout_seconds = self._rollout_seconds, 0.0
        metrics = _original_metrics(rows, metrics) | metrics
        metrics |= {
            "sequence_tokens": sum(len(row.tokens) for row in rows),
            "step_rollout_time_s": rollout_seconds,
            "step_train_time_s": train_seconds,
            "step_e2e_time_s": rollout_seconds + train_seconds,
        }
        if self._board:
            named = {
                f"{'time' if n.endswith('_time_s') else 'train'}/{n}": v for n, v in metrics.items()
            }
            self._board.log(self.weight_version, named)
        return metrics

    def finish_step(self) -> None:
        """Ends a step that did not train, so that its rollout time is not the next step's."""
        self._rollout_seconds = 0.0

    def ensure_roles(self, roles: Mapping[str, ModelRole]) -> None:
        """Loads each role that is not loaded yet. The actor is the trainer's own model."""
        for name, role in roles.items():
            if name != role.name:
                raise ArenoError(f"The role '{name}' has another name, or is loaded differently.")
            self._driver.ensure_role(role)

    def drop_role(self, name: str) -> None:
        """Frees a role's model."""
        self._driver.drop_role(name)

    def score_logprobs(self, role: str, token_rows: Sequence[ScoredRow]) -> list[list[float]]:
        """Returns each token's log-prob given the tokens before it, and 0 for the first token.

        In a `TrainSequence`, only the trained tokens are scored, as they were sampled.
        """
        if not self._driver.gives_logprobs(role):
            raise ArenoError(f"The role '{role}' gives values or rewards, not log-probs.")
        return self._driver.score(role, token_rows)

    def score_values(self, role: str, token_rows: Sequence[ScoredRow]) -> list[list[float]]:
        """Returns the value of the state that each token was chosen in, and 0 for the first."""
        self._refuse_language_model(role)
        return self._driver.score(role, token_rows)

    def score_rewards(self, role: str, token_rows: Sequence[Sequence[int]]) -> list[float]:
        """Returns the reward model's output at each row's last token that is not padding."""
        self._refuse_language_model(role)
        return self._driver.score_last(role, token_rows)

    def train_values(
        self,
        role: str,
        batch_data: Sequence[TrainSequence],
        mini_bs: int | None = 8,
        gradient_accumulation_steps: int | None = None,
        *,
        cliprange_value: float = 0.5,
        value_loss_coef: float = 0.5,
    ) -> dict[str, float]:
        """Fits a critic to the rows' `returns`, with the loss `clipped_value` of areno-algos."""
        if min(cliprange_value, value_loss_coef) <= 0:
            raise ArenoError("cliprange_value and value_loss_coef must be above 0.")
        if self._driver.gives_logprobs(role):
            raise ArenoError(f"The role '{role}' is not a trainable critic.")
        loss = installed().load("losses", "clipped_value")
        loss = loss.bind(clip=cliprange_value, coef=value_loss_coef)
        return self._driver.train(role, [*batch_data], loss, mini_bs, gradient_accumulation_steps)

    def save_checkpoint(self, path: str | Path) -> str:
        """Writes a folder that `transformers` loads (`peft`, under LoRA), and returns its path."""
        folder = Path(path).expanduser()
        with uninterrupted():
            self._driver.save(folder)
        return str(folder)

    # The original AReno has these other spellings of `rollout_session` and `rollout_token_batch`.

    def begin_rollout_session(self) -> None:
        self.rollout_session(sampling_params=SamplingParams()).__enter__()

    def end_rollout_session(self) -> None:
        if self._sessions:
            self._sessions[-1].__exit__()

    async def begin_rollout_session_async(self) -> None:
        self.begin_rollout_session()

    async def end_rollout_session_async(self) -> None:
        self.end_rollout_session()

    async def rollout_token_batch_async(
        self,
        prompt_tokens: Sequence[Sequence[int]],
        n_samples: int = 1,
        sampling_params: SamplingParams | None = None,
    ) -> list[RolloutResult]:
        """Runs `rollout_token_batch` in a thread. Concurrent calls take turns."""

        def roll_out() -> list[RolloutResult]:
            with self._one_rollout:
                return self.rollout_token_batch(prompt_tokens, n_samples, sampling_params)

        return await asyncio.to_thread(roll_out)

    def _refuse_language_model(self, role: str) -> None:
        if self._driver.gives_logprobs(role):
            raise ArenoError(f"The role '{role}' gives log-probs, not values or rewards.")


def _original_metrics(rows: list[TrainSequence], metrics: dict[str, float]) -> dict[str, float]:
    """Returns two metrics that the original AReno gave for rows with advantages."""
    advantages = [
        row.advantages[i] for row in rows if row.advantages for i in row.trained_indices()
    ]
    return (
        {"policy_loss": metrics["loss"], "advantage_mean": fmean(advantages)} if advantages else {}
    )


def trainer_for(driver: Driver) -> Trainer:
    """Returns a `Trainer` that wraps the driver of a run."""
    trainer = Trainer(driver.config.world_size, driver.source.name, custom_config=driver.config)
    trainer._driver = driver
    return trainer


def driver_of(trainer: Trainer) -> Driver:
    """Returns the driver behind a trainer that a program has handed to a run."""
    return trainer._driver


def _tensorboard(folder: Path) -> Tracker:
    tracker = installed().load("trackers", "tensorboard")()
    tracker.open(TrackedRun(id="", folder=folder, settings={}, next_step=0))
    return tracker


def _with_world_size(config: ArenoConfig, world_size: int) -> ArenoConfig:
    if not isinstance(world_size, int) or world_size < 1:
        raise ArenoError(f"world_size is {world_size!r}. Use Trainer(1, model_path).")
    if "world_size" in config.model_fields_set and config.world_size != world_size:
        raise ArenoError("Trainer and ArenoConfig give different world sizes. Keep one.")
    config = config.model_copy(update={"world_size": world_size})
    with errors_at(f"world_size is {world_size}"):
        config.check_sizes()
    if config.dp_size not in (None, replicas := config.replicas):
        raise ArenoError(f"dp_size is {config.dp_size}, but this layout has {replicas} replicas.")
    return config
