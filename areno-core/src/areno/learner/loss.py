"""What a loss sees and declares."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Literal, Self, get_args

import torch
from torch import Tensor

from areno.errors import ArenoError


@dataclass(frozen=True)
class LossBatch:
    """The trained tokens of whole sequences. Every tensor is [tokens]."""

    logprobs: Tensor  # the policy's, with gradient
    rollout_logprobs: Tensor
    advantages: Tensor
    sequence_ids: Tensor  # counted from 0 in this batch

    @cached_property
    def lengths(self) -> Tensor:
        """For each token, how many trained tokens its sequence has."""
        return self.sequence_ids.bincount()[self.sequence_ids]

    def sequence_mean(self, values: Tensor) -> Tensor:
        """For each token, the mean of `values` over its sequence."""
        sums = torch.zeros_like(values).index_add(0, self.sequence_ids, values)
        return sums[self.sequence_ids] / self.lengths


# Each token's term of the loss, and metrics that are also [tokens] and get averaged.
Terms = tuple[Tensor, Mapping[str, Tensor]]
Divisor = Literal["tokens", "sequences"]


@dataclass(frozen=True)
class Loss:
    """The sum of `terms`, divided once by the whole update's count of `divisor`.

    That makes the gradient the same however the update is cut into micro-batches.
    """

    terms: Callable[..., Terms | Tensor]
    divisor: Divisor = "tokens"
    # A sequence whose advantages are all zero has zero terms and gradient, so it is not computed.
    skip_zero_advantages: bool = False

    def __post_init__(self) -> None:
        if self.divisor not in get_args(Divisor):
            raise ArenoError(f"divisor is {self.divisor!r}; it must be one of {get_args(Divisor)}.")

    def evaluate(self, batch: LossBatch) -> Terms:
        result = self.terms(batch)
        terms, metrics = result if isinstance(result, tuple) else (result, {})
        if not (isinstance(terms, Tensor) and terms.shape == batch.logprobs.shape):
            raise ArenoError(
                "A declared loss returns one term for each entry of `batch.logprobs`, without "
                "summing or averaging them."
            )
        return terms, metrics

    def bind(self, **parameters: Any) -> Self:
        return replace(self, terms=partial(self.terms, **parameters))

    def __call__(
        self, data_pack: Mapping[str, Any], logprobs: Tensor, **parameters: Any
    ) -> tuple[Tensor, dict[str, float]]:
        """This loss as a plain `loss_fn`, for callers that wrap it in their own."""
        trained = data_pack["packed_response_mask"]
        rows, sequence_ids = data_pack["packed_seq_ids"][trained].unique(return_inverse=True)
        batch = LossBatch(
            logprobs[trained],
            data_pack["packed_logprobs"][trained],
            data_pack["packed_advantages"][trained],
            sequence_ids,
        )
        terms, metrics = self.bind(**parameters).evaluate(batch)
        count = len(terms) if self.divisor == "tokens" else len(rows)
        means = {name: mean_of(values) for name, values in metrics.items()}
        return terms.sum() / max(count, 1), means


def loss(
    *, divisor: Divisor = "tokens", skip_zero_advantages: bool = False
) -> Callable[[Callable[..., Terms | Tensor]], Loss]:
    """Declares a function `(batch: LossBatch, **parameters) -> Terms` as a `Loss`."""
    return lambda terms: Loss(terms, divisor, skip_zero_advantages)


def mean_of(metric: Tensor | float) -> float:
    return float(torch.as_tensor(metric).detach().float().mean())


def declared(loss_fn: Callable[..., Any]) -> Loss | None:
    """The `Loss` behind `loss_fn`, looking through `functools.partial`; None for a plain one."""
    if isinstance(loss_fn, partial) and not loss_fn.args and (inner := declared(loss_fn.func)):
        return inner.bind(**loss_fn.keywords)
    return loss_fn if isinstance(loss_fn, Loss) else None
