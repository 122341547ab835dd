"""The SDK's facade: roll out, score, train, save."""

import random
import time
import warnings
from collections.abc import Mapping, Sequence
from contextlib import closing
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Self

from areno.agents.types import LossMaskPolicy
from areno.base.config import ArenoConfig, ModelRole
from areno.base.errors import ArenoError
from areno.base.signals import uninterrupted
from areno.batch.sequences import Draw, RolloutResult, SamplingParams, TrainSequence
from areno.chat.chat import Chat, Prompt
from areno.checkpoint.chat import chat_of
from areno.checkpoint.source import Source
from areno.distributed.worker_loop import run_worker_if_launched
from areno.engine.rollouts import Rollouts
from areno.learner.learner import LossFn
from areno.learner.targets import Targets
from areno.trainer.driver import Driver
from areno.trainer.session import RolloutSession

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

ScoredRow = Sequence[int] | TrainSequence


class Trainer:
    """A model that samples and learns. Nothing is loaded before `init()` or `with`."""

    def __init__(self, model: str | Path | Source, config: ArenoConfig) -> None:
        self._model_path = model
        self._config = config
        self._roles: dict[str, ModelRole] = {}
        self._seeds = random.Random(self._config.seed)
        self._loaded: Driver | None = None
        self._sessions: list[RolloutSession] = []
        self._last_params = SamplingParams()
        self._rollout_seconds = 0.0

    def init(self) -> None:
        """Loads the model. A second call does nothing."""
        if self._loaded is None:
            run_worker_if_launched()
            decode = self._chat.decode if self._source.has_tokenizer else None
            self._loaded = Driver(self._source, self._config, decode)

    def close(self) -> None:
        """Frees the model. Weights that were not saved are lost."""
        while self._sessions:
            self._sessions[-1].__exit__()
        if self._loaded:
            self._loaded.close()
        self._loaded = None
        self._roles.clear()

    def __enter__(self) -> Self:
        self.init()
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def weight_version(self) -> int:
        """How many updates have been applied."""
        return self._driver.engine.weight_version

    def get_tokenizer(self) -> "PreTrainedTokenizerBase":
        return self._source.tokenizer

    def rollout_session(
        self,
        *,
        sampling_params: SamplingParams,
        loss_mask_policy: LossMaskPolicy | None = None,
        max_running_prompts: int | None = None,
        timeout_s: float | None = 300.0,
        proxy: bool = True,
    ) -> RolloutSession:
        """A scope, for `async with` or `with`, whose rollouts default to these settings."""
        self._last_params = sampling_params
        seed = partial(self._seeds.getrandbits, 64)
        return RolloutSession(
            self._driver,
            self._sessions,
            sampling_params,
            seed,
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
        """Samples answers to texts or message lists; one result for each prompt."""
        if isinstance(prompts, str) or any(isinstance(prompt, dict) for prompt in prompts):
            raise ArenoError("prompts must be a list of texts or of chats. Write [prompt] for one.")
        tokens = [self._chat.encode_prompt(prompt) for prompt in prompts]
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
            prompts = [
                tuple(t if isinstance(t, int) else int(t) for t in prompt)
                for prompt in prompt_tokens
            ]
        except (TypeError, ValueError) as error:
            raise ArenoError("prompt_tokens must be a list of lists of token ids.") from error

        if params.seed is None:
            params = params.model_copy(update={"seed": self._seeds.getrandbits(64)})
        start, service = time.perf_counter(), self._driver.service
        results: dict[int, RolloutResult] = {}
        with closing(Rollouts(service, prompts, n_samples, params)) as rollouts:
            while len(results) < len(prompts):
                service.step()
                results.update(rollouts.ended())
        self._rollout_seconds += time.perf_counter() - start
        self._last_params = params
        return [results[index] for index in range(len(prompts))]

    def train(
        self,
        batch_data: Sequence[TrainSequence],
        loss_fn: LossFn,
        mini_bs: int | None = 8,
        gradient_accumulation_steps: int | None = None,
    ) -> dict[str, float]:
        """One update, or one for every `mini_bs * gradient_accumulation_steps` rows."""
        updates = _updates(batch_data, mini_bs, gradient_accumulation_steps)
        if not callable(loss_fn):
            raise ArenoError(f"loss_fn is {loss_fn!r}. Give a function, such as a <name>_loss_fn.")
        rows = (row for update in updates for row in update)
        if self._last_params.truncates and any(row.logprobs and not row.draws for row in rows):
            warnings.warn(
                "The last rollout used top-k or top-p, but these rows do not say which tokens "
                "were kept, so their importance ratios are off. Pass "
                "`draws=sequence.draws` to TrainSequence, or use TrainSequence.from_rollout.",
                stacklevel=2,
            )
        start = time.perf_counter()
        metrics = self._driver.train(updates, loss_fn, mini_bs, self._default_draw)
        train_seconds = time.perf_counter() - start
        rollout_seconds, self._rollout_seconds = self._rollout_seconds, 0.0
        return metrics | {
            "step_rollout_time_s": rollout_seconds,
            "step_train_time_s": train_seconds,
            "step_e2e_time_s": rollout_seconds + train_seconds,
        }

    def ensure_roles(self, roles: Mapping[str, ModelRole]) -> None:
        """Loads each role that is not loaded yet. The actor is the trainer's own model."""
        for name, role in roles.items():
            if name != role.name or self._roles.get(name, role) != role:
                raise ArenoError(f"The role '{name}' has another name, or is loaded differently.")
            if name in self._roles:
                continue
            same = role.path == self._source.name
            source = self._source if same else Source(role.path, self._source.hub)
            if name != "actor":
                self._driver.add_role(role, source)
            elif source.folder != self._source.folder:
                raise ArenoError(f"The actor is this Trainer's model, {self._source.name}.")
            elif role.optimizer_lr not in (None, self._config.optimizer.lr):
                raise ArenoError("Set the actor's learning rate in ArenoConfig.optimizer.")
            self._roles[name] = role

    def drop_role(self, name: str) -> None:
        """Frees a role's model."""
        if name != "actor" and name in self._roles:
            del self._roles[name]
            self._driver.drop_role(name)

    def score_logprobs(self, role: str, token_rows: Sequence[ScoredRow]) -> list[list[float]]:
        """Each token's log-prob given those before it, and 0 for the first.

        Of a `TrainSequence`, only the trained tokens are scored, as they were sampled.
        """
        return self._driver.score(role, [*map(self._readouts, token_rows)], scalar=False)

    def score_values(self, role: str, token_rows: Sequence[ScoredRow]) -> list[list[float]]:
        """For each token, the value of the state that it was chosen in, and 0 for the first."""
        return self._driver.score(role, [*map(self._readouts, token_rows)], scalar=True)

    def score_rewards(self, role: str, token_rows: Sequence[Sequence[int]]) -> list[float]:
        """The reward model's output at each row's last token."""
        if not all(map(len, token_rows)):
            raise ArenoError("A row with no tokens has no reward.")
        rows = [Targets(TrainSequence(tokens=[*row]), [len(row)], []) for row in token_rows]
        return [scores[-1] for scores in self._driver.score(role, rows, scalar=True)]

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
        """Fits a critic to the rows' `returns`, clipped around their `values`."""
        if min(cliprange_value, value_loss_coef) <= 0:
            raise ArenoError("cliprange_value and value_loss_coef must be above 0.")
        updates = _updates(batch_data, mini_bs, gradient_accumulation_steps)
        return self._driver.train_values(role, updates, mini_bs, cliprange_value, value_loss_coef)

    def save_checkpoint(self, path: str | Path) -> str:
        """Writes a folder that `transformers` loads (`peft`, under LoRA), and returns its path."""
        folder = Path(path).expanduser()
        with uninterrupted():
            self._driver.save(folder)
        return str(folder)

    def _readouts(self, row: ScoredRow) -> Targets:
        if not isinstance(row, TrainSequence):
            row = TrainSequence(tokens=[*row], draws=[self._default_draw] * (len(row) - 1))
        row.check_alignment()
        return Targets.of(row, row.trained_indices(), self._default_draw)

    @property
    def _default_draw(self) -> Draw:
        return Draw(temperature=self._last_params.logprob_temperature)

    @cached_property
    def _source(self) -> Source:
        # A run hands over the source that it has already opened and checked.
        path = self._model_path
        return path if isinstance(path, Source) else Source(path)

    @cached_property
    def _chat(self) -> Chat:
        return chat_of(self._source)

    @property
    def _driver(self) -> Driver:
        if self._loaded is None:
            raise ArenoError("This Trainer is not open. Call init(), or use `with Trainer(...)`.")
        return self._loaded


def _updates(
    batch_data: Sequence[TrainSequence], mini_bs: int | None, steps: int | None
) -> list[list[TrainSequence]]:
    rows = list(batch_data)
    if not rows or not all(isinstance(row, TrainSequence) for row in rows):
        raise ArenoError("batch_data must be a non-empty list of TrainSequence.")
    if any(size is not None and size < 1 for size in (mini_bs, steps)):
        raise ArenoError("mini_bs and gradient_accumulation_steps must be at least 1.")
    if steps and not mini_bs:
        raise ArenoError("gradient_accumulation_steps counts micro-batches of mini_bs: set it.")
    size = mini_bs * steps if mini_bs and steps else len(rows)
    return [rows[first : first + size] for first in range(0, len(rows), size)]
