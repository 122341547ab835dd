"""Turns rows and a loss into updates of the model's weights."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from areno.errors import ArenoError
from areno.learner import microbatch
from areno.learner.data_pack import data_pack
from areno.learner.loss import Loss, LossBatch, declared
from areno.learner.optimizer import AdamW
from areno.learner.readouts import Reading, Readouts, column, read, sequence_ids
from areno.learner.sharing import own_rows
from areno.learner.tally import Tally
from areno.nn.decoder import Decoder
from areno.parallel.mesh import Mesh
from areno.sequences import Draw, TrainSequence
from areno.usercode import user_traceback

LossFn = Callable[..., Any]

# Past this many tokens a CPU's matrix products get no faster, and activations only cost memory.
_EFFICIENT_TOKENS = 640
# A micro-batch repeats its prompt, so it should be at least this many prompts long.
_PROMPTS_PER_BUDGET = 5


@dataclass(frozen=True)
class Limits:
    """Sizes of one micro-batch, in forest tokens."""

    max_tokens: int
    recompute_above: float
    fill: bool = False  # use all of `max_tokens`, even where less is as fast

    def with_recorded_budget(self, max_tokens: int) -> "Limits":
        """A budget that the user has set stands."""
        return self if self.fill else replace(self, max_tokens=max_tokens)

    def budget(self, longest_prompt: int) -> int:
        useful = max(_EFFICIENT_TOKENS, _PROMPTS_PER_BUDGET * longest_prompt)
        return self.max_tokens if self.fill else min(self.max_tokens, useful)

    def micro_batches(
        self, rows: Sequence[Readouts], max_rows: int | None = None, unit_rows: int = 1
    ) -> Iterator[list[Readouts]]:
        units = [rows[start : start + unit_rows] for start in range(0, len(rows), unit_rows)]
        budget = self.budget(max((row.indices[0] for row in rows), default=0))
        contexts = [[tokens for row in unit for tokens, _ in row.contexts] for unit in units]
        for indices in microbatch.split(contexts, budget, max_rows and -(-max_rows // unit_rows)):
            yield [row for index in indices for row in units[index]]


class Learner:
    def __init__(self, model: Decoder, optimizer: AdamW, limits: Limits) -> None:
        self.model = model
        self.optimizer = optimizer
        self.limits = limits
        self.mesh = optimizer.sharing.mesh

    def update(
        self, rows: Sequence[TrainSequence], loss_fn: LossFn, mini_bs: int | None, default: Draw
    ) -> dict[str, float]:
        with self.updating():
            metrics = self.accumulate(rows, loss_fn, mini_bs, default)
            return metrics | self.optimizer.step()

    @contextmanager
    def updating(self) -> Iterator[None]:
        try:
            with torch.enable_grad():
                yield
        except BaseException:
            self.optimizer.discard_gradients()  # or half of this update would join the next
            raise

    def forward(self, rows: Sequence[Readouts], tally: Tally, entropy: bool = False) -> Reading:
        reading = read(self.model, rows, self.limits.recompute_above, entropy)
        tally.computed_tokens += reading.computed_tokens
        return reading

    def accumulate(
        self, rows: Sequence[TrainSequence], loss_fn: LossFn, mini_bs: int | None, default: Draw
    ) -> dict[str, float]:
        """Adds one update's gradient to the parameters. `default` is for tokens with no draw."""
        tally = Tally()
        with self.mesh.dp.agreeing():
            if loss := declared(loss_fn):
                self._declared(rows, loss, mini_bs, default, tally)
            else:
                self._plain(rows, loss_fn, mini_bs or len(rows), default, tally)
        tally.join(self.mesh.dp)
        return tally.summary() | {"sequence_tokens": sum(len(row.tokens) for row in rows)}

    def _declared(
        self,
        sequences: Sequence[TrainSequence],
        loss: Loss,
        mini_bs: int | None,
        default: Draw,
        tally: Tally,
    ) -> None:
        every = (Readouts.of(row, row.trained_indices(), default) for row in sequences)
        rows = [row for row in every if row.indices]
        if loss.unit_rows > 1 and (len(rows) < len(sequences) or len(rows) % loss.unit_rows):
            raise ArenoError("This loss needs whole pairs of rows, each with a token to train.")
        divisor = loss.count(len(rows), sum(len(row.indices) for row in rows))
        if loss.skip_zero_advantages and loss.unit_rows == 1:
            if not all(row.sequence.advantages for row in rows):
                raise ArenoError("This loss needs `advantages` on every TrainSequence.")
            rows = [row for row in rows if any(row.sequence.advantages[i] for i in row.indices)]

        rows = own_rows(rows, self.mesh.dp, loss.unit_rows)
        for part in self.limits.micro_batches(rows, mini_bs, loss.unit_rows):
            batch = _loss_batch(part, self.forward(part, tally, loss.needs_entropy))
            if any(row.sequence.logprobs for row in part):
                tally.note_gaps(batch.logprobs - batch.rollout_logprobs)
            terms, metrics = self._ask(loss.evaluate, batch)
            if not terms.requires_grad:
                raise ArenoError("The loss has no gradient. Compute it from `batch.logprobs`.")
            tally.backward(terms.sum() / divisor, metrics)

    def _plain(
        self,
        sequences: Sequence[TrainSequence],
        loss_fn: LossFn,
        mini_bs: int,
        default: Draw,
        tally: Tally,
    ) -> None:
        """A loss that declares nothing: `mini_bs` rows at a time, averaged, nothing skipped."""
        if any(row.restarts for row in sequences):
            raise ArenoError("A row with restarts needs a loss declared with areno.plugin.loss.")
        rows = [Readouts.of(row, range(1, len(row.tokens)), default) for row in sequences]
        parts = [rows[start : start + mini_bs] for start in range(0, len(rows), mini_bs)]
        for part in self.mesh.dp.share(parts, lambda part: sum(len(row.indices) for row in part)):
            logprobs = self.forward(part, tally).values
            pack = data_pack(part, logprobs)
            if any(row.sequence.logprobs for row in part):
                tally.note_gaps((logprobs - pack["packed_logprobs"]) * pack["packed_response_mask"])
            result = self._ask(loss_fn, pack, logprobs)
            value, metrics = result if isinstance(result, tuple) else (result, {})
            if not (isinstance(value, Tensor) and value.numel() == 1 and value.requires_grad):
                raise ArenoError(
                    "loss_fn must return a scalar tensor computed from `logprobs`, "
                    "or (that tensor, a dict of metrics)."
                )
            tally.backward(value / len(parts), metrics)

    def _ask(self, loss: LossFn, *arguments: Any) -> Any:
        """Among several ranks, a loss's error becomes one that they can all stop on and survive."""
        try:
            return loss(*arguments)
        except Exception as error:
            if isinstance(error, ArenoError) or self.mesh == Mesh():
                raise
            raise ArenoError(f"The loss failed:\n{user_traceback(error)}") from error


def _loss_batch(rows: Sequence[Readouts], reading: Reading) -> LossBatch:
    optional = {
        name: column(rows, name)
        for name in ("ref_logprobs", "proximal_logprobs")
        if all(getattr(row.sequence, name) for row in rows)
    }
    if reading.entropy is not None:
        optional["entropy"] = reading.entropy
    sampled = column(rows, "logprobs", fallback=reading.values)
    advantages = column(rows, "advantages")
    return LossBatch(reading.values, sampled, advantages, sequence_ids(rows), optional)
