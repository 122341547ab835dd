"""Turns rows and a loss into updates of the model's weights."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from areno.errors import ArenoError
from areno.learner import microbatch
from areno.learner.data_pack import data_pack
from areno.learner.loss import Loss, LossBatch, declared, mean_of
from areno.learner.optimizer import AdamW
from areno.learner.readouts import Readouts, column, policy_logprobs, sequence_ids
from areno.nn.decoder import Decoder
from areno.sequences import Draw, TrainSequence
from areno.signals import uninterrupted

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

    def budget(self, longest_prompt: int) -> int:
        useful = max(_EFFICIENT_TOKENS, _PROMPTS_PER_BUDGET * longest_prompt)
        return self.max_tokens if self.fill else min(self.max_tokens, useful)


@dataclass
class Tally:
    """What the micro-batches of one update add up to."""

    loss: float = 0.0
    computed_tokens: int = 0
    gaps: list[float] = field(default_factory=list)
    # name -> (value, weight) for each micro-batch
    metrics: dict[str, list[tuple[float, int]]] = field(default_factory=lambda: defaultdict(list))

    def summary(self) -> dict[str, float]:
        means = {name: fmean(*zip(*pairs, strict=True)) for name, pairs in self.metrics.items()}
        gap = {"logprob_gap_max": max(self.gaps)} if self.gaps else {}
        return means | gap | {"loss": self.loss, "computed_tokens": self.computed_tokens}


class Learner:
    def __init__(self, model: Decoder, optimizer: AdamW, limits: Limits) -> None:
        self.model = model
        self.optimizer = optimizer
        self.limits = limits

    def update(
        self, rows: Sequence[TrainSequence], loss_fn: LossFn, mini_bs: int | None, default: Draw
    ) -> dict[str, float]:
        try:
            metrics = self.accumulate(rows, loss_fn, mini_bs, default)
            with uninterrupted():
                return metrics | self.optimizer.step()
        except BaseException:
            self.optimizer.discard_gradients()  # or half of this update would join the next
            raise

    @torch.enable_grad()
    def accumulate(
        self, rows: Sequence[TrainSequence], loss_fn: LossFn, mini_bs: int | None, default: Draw
    ) -> dict[str, float]:
        """Adds one update's gradient to the parameters. `default` is for tokens with no draw."""
        tally = Tally()
        if loss := declared(loss_fn):
            self._declared(rows, loss, mini_bs, default, tally)
        else:
            self._plain(rows, loss_fn, mini_bs or len(rows), default, tally)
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
        divisor = sum(len(row.indices) for row in rows) if loss.divisor == "tokens" else len(rows)
        if loss.skip_zero_advantages:
            if not all(row.sequence.advantages for row in rows):
                raise ArenoError("This loss needs `advantages` on every TrainSequence.")
            rows = [row for row in rows if any(row.sequence.advantages[i] for i in row.indices)]

        budget = self.limits.budget(max((row.indices[0] for row in rows), default=0))
        for indices in microbatch.split([row.context for row in rows], budget, mini_bs):
            part = [rows[index] for index in indices]
            logprobs = self._forward(part, tally)
            rollout_logprobs = column(part, "logprobs", fallback=logprobs)
            terms, metrics = loss.evaluate(
                LossBatch(
                    logprobs, rollout_logprobs, column(part, "advantages"), sequence_ids(part)
                )
            )
            _backward(terms.sum() / divisor, tally)
            _note_gap(part, logprobs - rollout_logprobs, tally)
            for name, values in metrics.items():
                tally.metrics[name].append((mean_of(values), len(logprobs)))

    def _plain(
        self,
        sequences: Sequence[TrainSequence],
        loss_fn: LossFn,
        mini_bs: int,
        default: Draw,
        tally: Tally,
    ) -> None:
        """A loss that declares nothing: `mini_bs` rows at a time, averaged, nothing skipped."""
        rows = [Readouts.of(row, range(1, len(row.tokens)), default) for row in sequences]
        parts = [rows[start : start + mini_bs] for start in range(0, len(rows), mini_bs)]
        for part in parts:
            logprobs = self._forward(part, tally)
            pack = data_pack(part, logprobs)
            gaps = (logprobs - pack["packed_logprobs"]) * pack["packed_response_mask"]
            result = loss_fn(pack, logprobs)
            value, metrics = result if isinstance(result, tuple) else (result, {})
            if not (isinstance(value, Tensor) and value.numel() == 1 and value.requires_grad):
                raise ArenoError(
                    "loss_fn must return a scalar tensor computed from `logprobs`, "
                    "or (that tensor, a dict of metrics)."
                )
            _backward(value / len(parts), tally)
            _note_gap(part, gaps, tally)
            for name, number in metrics.items():
                tally.metrics[name].append((mean_of(number), 1))

    def _forward(self, rows: Sequence[Readouts], tally: Tally) -> Tensor:
        logprobs, tokens = policy_logprobs(self.model, rows, self.limits.recompute_above)
        tally.computed_tokens += tokens
        return logprobs


def _backward(value: Tensor, tally: Tally) -> None:
    value.backward()
    tally.loss += value.item()


def _note_gap(rows: Sequence[Readouts], gaps: Tensor, tally: Tally) -> None:
    if any(row.sequence.logprobs for row in rows):
        tally.gaps.append(gaps.abs().max().item())
