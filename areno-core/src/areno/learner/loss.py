"""`Loss`, and the `LossBatch` that a loss function receives."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, Literal, Self, get_args

import torch
from torch import Tensor

from areno.base.errors import ArenoError


@dataclass(frozen=True)
class LossBatch:
    """A batch holds the trained tokens of whole sequences, in order. Every tensor is [tokens]."""

    logprobs: Tensor  # under the current policy, with gradient
    rollout_logprobs: Tensor
    advantages: Tensor
    sequence_ids: Tensor  # counted from 0 in this batch
    optional: Mapping[str, Tensor] = field(default_factory=dict)
    sequence_count: int | None = None  # without it, `sequence_sums` must wait for the GPU

    @property
    def values(self) -> Tensor:
        """Returns the value head's outputs, with gradient. They take the place of `logprobs`."""
        return self._needed("values", 'train a role that has head="value"')

    @property
    def old_values(self) -> Tensor:
        """Returns the rows' recorded `values`, or the current values for a row that has none."""
        return self._needed("old_values", 'train a role that has head="value"')

    @property
    def returns(self) -> Tensor:
        return self._needed("returns", "set `returns` on every TrainSequence")

    @property
    def ref_logprobs(self) -> Tensor:
        return self._needed("ref_logprobs", "declare needs_ref=True, or set it on every row")

    @property
    def entropy(self) -> Tensor:
        """Returns the entropy of each token's sampling distribution, with gradient."""
        return self._needed("entropy", "declare needs_entropy=True")

    @property
    def top_logprobs(self) -> tuple[Tensor, Tensor]:
        """Returns the log-probs [tokens, k] of the rows' `top_tokens`: under the current policy,
        with gradient, and as the rows give them."""
        remedy = "set `top_tokens` on every TrainSequence"
        return self._needed("top_logprobs", remedy), self._needed("given_top_logprobs", remedy)

    @property
    def proximal_logprobs(self) -> Tensor:
        """Returns the policy's log-probs from before it first trained on these rows."""
        return self.optional.get("proximal_logprobs", self.logprobs.detach())

    @cached_property
    def lengths(self) -> Tensor:
        """Returns, for each token, the number of trained tokens in its sequence."""
        return self._summed(torch.ones_like(self.sequence_ids))[self.sequence_ids]

    def sequence_sums(self, values: Tensor) -> Tensor:
        """Sums `values` [tokens] over each sequence, and returns [sequences]."""
        count = self.sequence_count
        if count is None:
            count = int(self.sequence_ids[-1]) + 1 if len(values) else 0
        return values.new_zeros(count).index_add(0, self.sequence_ids, values)

    def sequence_mean(self, values: Tensor) -> Tensor:
        """Returns, for each token, the mean of `values` over its sequence."""
        return self._summed(values)[self.sequence_ids] / self.lengths

    def with_rollout_logprobs(self, logprobs: Tensor) -> Self:
        """Returns this batch as if another policy had sampled it, for a loss that wraps another."""
        optional = {**self.optional, "proximal_logprobs": logprobs}
        return replace(self, rollout_logprobs=logprobs, optional=optional)

    def _summed(self, values: Tensor) -> Tensor:
        """Returns each sequence's sum, and then zeros. Counting them would wait for the GPU."""
        return values.new_zeros(len(values)).index_add(0, self.sequence_ids, values)

    def _needed(self, name: str, remedy: str) -> Tensor:
        if name not in self.optional:
            raise ArenoError(f"The loss reads `{name}`, which this batch lacks: {remedy}.")
        return self.optional[name]


# A loss returns one term for each token, and metrics that are averaged over the update.
Terms = tuple[Tensor, Mapping[str, Tensor]]
# "pairs" also keeps each two consecutive rows in one micro-batch.
Divisor = Literal["tokens", "sequences", "pairs"]


@dataclass(frozen=True)
class Loss:
    """The sum of its `terms`, divided once by the whole update's count of `divisor`.

    The gradient is therefore the same however the update is split into micro-batches.
    """

    terms: Callable[..., Terms | Tensor]
    divisor: Divisor = "tokens"
    # A sequence whose advantages are all zero has zero terms and gradient, so it is not computed.
    skip_zero_advantages: bool = False
    needs_entropy: bool = False
    needs_ref: bool = False

    @property
    def unit_rows(self) -> int:
        return 2 if self.divisor == "pairs" else 1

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

    def count(self, sequences: int, tokens: int) -> int:
        return max(1, tokens if self.divisor == "tokens" else sequences // self.unit_rows)

    def __call__(
        self, data_pack: Mapping[str, Any], logprobs: Tensor, **parameters: Any
    ) -> tuple[Tensor, dict[str, float]]:
        """Computes this loss as a plain `loss_fn`, for callers that wrap it in their own."""
        trained = data_pack["packed_response_mask"]
        rows, sequence_ids = data_pack["packed_seq_ids"][trained].unique(return_inverse=True)
        sampled = data_pack["packed_logprobs"]
        optional = {"proximal_logprobs": data_pack.get("packed_proximal_logprobs", sampled)}
        if "packed_ref_logprobs" in data_pack:
            optional["ref_logprobs"] = data_pack["packed_ref_logprobs"]
        batch = LossBatch(
            logprobs[trained],
            sampled[trained],
            data_pack["packed_advantages"][trained],
            sequence_ids,
            {name: values[trained] for name, values in optional.items()},
            len(rows),
        )
        if len(rows) % self.unit_rows:
            raise ArenoError("This loss reads rows in pairs. Use an even mini_bs.")
        terms, metrics = self.bind(**parameters).evaluate(batch)
        means = {name: float(mean_of(values)) for name, values in metrics.items()}
        return terms.sum() / self.count(len(rows), len(sequence_ids)), means


def loss(
    *,
    divisor: Divisor = "tokens",
    skip_zero_advantages: bool = False,
    needs_entropy: bool = False,
    needs_ref: bool = False,
) -> Callable[[Callable[..., Terms | Tensor]], Loss]:
    """Declares a function `(batch: LossBatch, **parameters) -> Terms` as a `Loss`."""
    return lambda terms: Loss(terms, divisor, skip_zero_advantages, needs_entropy, needs_ref)


def mean_of(metric: Tensor | float) -> Tensor:
    if isinstance(metric, str | None):
        raise ArenoError(f"A loss's metrics must be numbers or tensors, not {metric!r}.")
    return torch.as_tensor(metric).detach().float().mean()


def declared(loss_fn: Callable[..., Any]) -> Loss | None:
    """Returns the `Loss` behind `loss_fn` or a `partial` of it, or None for a plain function."""
    if isinstance(loss_fn, partial) and not loss_fn.args and (inner := declared(loss_fn.func)):
        return inner.bind(**loss_fn.keywords)
    return loss_fn if isinstance(loss_fn, Loss) else None
