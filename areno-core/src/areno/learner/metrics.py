"""This module adds up the loss and the metrics of an update's micro-batches."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from areno.distributed.group import Group
from areno.learner.loss import mean_of


class UpdateMetrics:
    def __init__(self) -> None:
        self.loss = 0.0
        self.computed_tokens = self.reused_tokens = 0
        self._gaps: list[float] = []
        # Each metric's name maps to one (mean, weight) pair for each micro-batch.
        self._metrics: dict[str, list[tuple[float, int]]] = defaultdict(list)

    def backward(self, value: Tensor, metrics: Mapping[str, Any]) -> None:
        value.backward()
        self.loss += value.item()
        for name, values in metrics.items():
            self._metrics[name].append((mean_of(values), torch.as_tensor(values).numel()))

    def note_gaps(self, gaps: Tensor) -> None:
        self._gaps.append(gaps.abs().max().item())

    def join(self, dp: Group) -> None:
        """Gathers the metrics of every replica into this object."""
        every = dp.objects(self)
        self.loss = sum(each.loss for each in every)
        self.computed_tokens = sum(each.computed_tokens for each in every)
        self.reused_tokens = sum(each.reused_tokens for each in every)
        self._gaps = [gap for each in every for gap in each._gaps]
        names = dict.fromkeys(name for each in every for name in each._metrics)
        self._metrics = {
            n: [pair for each in every for pair in each._metrics.get(n, ())] for n in names
        }

    def summary(self) -> dict[str, float]:
        means = {name: fmean(*zip(*pairs, strict=True)) for name, pairs in self._metrics.items()}
        gap = {"logprob_gap_max": max(self._gaps)} if self._gaps else {}
        counts = {"computed_tokens": self.computed_tokens, "reused_tokens": self.reused_tokens}
        return means | gap | {"loss": self.loss} | counts


def combine(updates: Sequence[Mapping[str, float]]) -> dict[str, float]:
    """Merges the metrics of several updates. Token counts are summed, and the rest averaged."""
    names = {name: None for update in updates for name in update}
    values = {name: [update[name] for update in updates if name in update] for name in names}
    merged = {n: sum(v) if n.endswith("_tokens") else fmean(v) for n, v in values.items()}
    # Only the first update sees the weights that the sampler saw.
    merged.pop("logprob_gap_max", None)
    return merged | {name: updates[0][name] for name in ["logprob_gap_max"] if name in updates[0]}
