"""The public `Trainer`: ours, with the original's constructor and its other method names."""

import asyncio
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from areno.base.config import ParallelConfig
from areno.base.errors import ArenoError
from areno.batch.sequences import RolloutResult, SamplingParams, TrainSequence
from areno.checkpoint.build import build_skeleton
from areno.compat.config import Areno, ArenoConfig
from areno.data.rows import Row, check_text_or_chat, errors_at
from areno.learner.learner import LossFn
from areno.trainer import trainer


@dataclass(frozen=True)
class PromptItem:
    prompt: Any
    solutions: Any
    input_tokens: list[int]
    record: Row


@dataclass(frozen=True)
class PromptBatch:
    items: list[PromptItem]
    scanned: int
    skipped_long: int
    total_skipped_long: int

    @property
    def prompts(self) -> list[Any]:
        return [item.prompt for item in self.items]


class Trainer(trainer.Trainer):
    def __init__(
        self,
        world_size: int = 1,
        model_path: str | Path | None = None,
        backend_type: type[Areno] | None = None,
        custom_config: ArenoConfig | None = None,
        metrics_log_dir: str | Path | None = None,
    ) -> None:
        config = ArenoConfig.model_validate(custom_config or {})
        if not isinstance(world_size, int):
            raise ArenoError(f"world_size is {world_size!r}. Use Trainer(1, model_path).")
        if "world_size" in config.model_fields_set and config.world_size != world_size:
            raise ArenoError("Trainer and ArenoConfig give different world sizes. Keep one.")
        config = config.model_copy(update={"world_size": world_size})
        try:
            replicas = ParallelConfig(
                **config.model_dump(include={*ParallelConfig.model_fields})
            ).replicas
        except ValidationError as error:
            raise ArenoError(f"world_size is {world_size}: {error.errors()[0]['msg']}") from error
        if config.dp_size not in (None, replicas):
            raise ArenoError(
                f"dp_size is {config.dp_size}, but this layout has {replicas} replicas."
            )
        if not (path := model_path or config.model_path):
            raise ArenoError("Trainer needs model_path: a checkpoint's folder or its hub id.")
        if config.model_path not in (None, str(path)):
            raise ArenoError("Trainer and ArenoConfig name different models. Keep one.")
        if backend_type not in (None, Areno):
            raise ArenoError("backend_type can only be areno.api.Areno. Leave it out.")
        super().__init__(path, config)
        self._board: Any = _open_board(metrics_log_dir) if metrics_log_dir else None
        self._one_rollout = threading.Lock()

    def dp_size(self) -> int:
        return self._config.replicas

    def model_context_len(self) -> int:
        return build_skeleton(self._source).config.context_len

    def train(
        self,
        batch_data: Sequence[TrainSequence],
        loss_fn: LossFn,
        mini_bs: int | None = 8,
        gradient_accumulation_steps: int | None = None,
    ) -> dict[str, float]:
        metrics = super().train(batch_data, loss_fn, mini_bs, gradient_accumulation_steps)
        for name, value in metrics.items() if self._board is not None else ():
            group = "time" if name.endswith("_time_s") else "train"
            self._board.add_scalar(f"{group}/{name}", value, self.weight_version)
        return metrics

    def finish_step(self) -> None:
        """Ends a step that did not train, so that its rollout time is not the next step's."""
        self._rollout_seconds = 0.0

    def close(self) -> None:
        super().close()
        if self._board:
            self._board.close()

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
        """Runs in a thread. Calls made at the same time take turns."""

        def roll_out() -> list[RolloutResult]:
            with self._one_rollout:
                return self.rollout_token_batch(prompt_tokens, n_samples, sampling_params)

        return await asyncio.to_thread(roll_out)

    def load_prompt_batches(
        self,
        dataset: Sequence[Row],
        *,
        batch_size: int,
        max_prompt_tokens: int,
        prompt_key: str = "prompt",
        solutions_key: str = "solutions",
    ) -> Iterator[PromptBatch]:
        """One pass over the rows, in order, skipping those with longer prompts."""
        items: list[PromptItem] = []
        skipped = total_skipped = 0
        for index in range(len(dataset)):
            row = dataset[index]
            with errors_at(f"Row {index}"):
                check_text_or_chat(row, prompt_key)
                tokens = self._chat.encode_prompt(row[prompt_key])
            if len(tokens) > max_prompt_tokens:
                skipped, total_skipped = skipped + 1, total_skipped + 1
            else:
                items.append(PromptItem(row[prompt_key], row.get(solutions_key), tokens, row))
            if len(items) == batch_size or (items and index == len(dataset) - 1):
                yield PromptBatch(items, len(items) + skipped, skipped, total_skipped)
                items, skipped = [], 0
        if total_skipped == len(dataset) > 0:
            raise ArenoError(f"Every prompt is longer than max_prompt_tokens={max_prompt_tokens}.")


def _open_board(folder: str | Path) -> Any:
    from tensorboardX import SummaryWriter

    return SummaryWriter(str(Path(folder).expanduser()))
