"""Adds up the loss and the metrics of an update's micro-batches."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from areno.distributed.group import Group
from areno.learner.loss import mean_of


class UpdateMetrics:
    """The numbers stay on the device until `summary`, so that the host can prepare the next
    micro-batch while this one runs."""

    def __init__(self) -> None:
        self.computed_tokens = self.reused_tokens = 0
        self._losses: list[Tensor | float] = []
        self._gaps: list[Tensor | float] = []
        # Each metric's name maps to one (mean, weight) pair for each micro-batch.
        self._metrics: dict[str, list[tuple[Tensor | float, int]]] = defaultdict(list)

    def add(self, loss: Tensor, metrics: Mapping[str, Any]) -> None:
        self._losses.append(loss.detach())
        for name, values in metrics.items():
            self._metrics[name].append((mean_of(values), torch.as_tensor(values).numel()))

    def note_gaps(self, gaps: Tensor) -> None:
        self._gaps.append(gaps.detach().abs().max())

    def summary(self, dp: Group) -> dict[str, float]:
        """Reads the numbers, and returns the metrics of all the replicas together."""
        self._losses, self._gaps = [*map(float, self._losses)], [*map(float, self._gaps)]
        for pairs in self._metrics.values():
            pairs[:] = [(float(mean), weight) for mean, weight in pairs]
        every, found = dp.objects(self), {}
        for name in dict.fromkeys(name for each in every for name in each._metrics):
            pairs = [pair for each in every for pair in each._metrics.get(name, ())]
            found[name] = fmean(*zip(*pairs, strict=True))
        if gaps := [float(gap) for each in every for gap in each._gaps]:
            found["logprob_gap_max"] = max(gaps)
        return found | {
            "loss": sum(sum(map(float, each._losses), 0.0) for each in every),
            "computed_tokens": sum(each.computed_tokens for each in every),
            "reused_tokens": sum(each.reused_tokens for each in every),
        }


def combine(updates: Sequence[Mapping[str, float]]) -> dict[str, float]:
    """Merges the metrics of several updates. Token counts are summed, and the rest averaged."""
    names = {name: None for update in updates for name in update}
    values = {name: [update[name] for update in updates if name in update] for name in names}
    merged = {n: sum(v) if n.endswith("_tokens") else fmean(v) for n, v in values.items()}
    # Only the first update sees the weights that the sampler saw.
    merged.pop("logprob_gap_max", None)
    return merged | {name: updates[0][name] for name in ["logprob_gap_max"] if name in updates[0]}
