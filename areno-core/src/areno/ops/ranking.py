"""Selects the largest values of a row with a fixed tie-break, which `topk` lacks."""

import torch
from torch import Tensor

from areno.ops.dispatch import Fused


def among_largest(row: Tensor, count: int, least: Tensor | None = None) -> Tensor:
    """Returns a mask of the `count` largest values of `row`. Ties go to the lowest index.

    `least` is the smallest of the selected values, if the caller has already found it.
    """
    if least is None:
        least = row.topk(min(count, len(row)), sorted=False).values.min()
    above, tied = row > least, row == least
    return above | (tied & (tied.cumsum(0) <= count - above.sum()))


@Fused
def top_mask(logits: Tensor, goals: Tensor, temperature: Tensor | None = None) -> Tensor:
    """Returns a mask of the `goals` [rows] largest of each row of `logits` [rows, vocab].

    With a `temperature` [rows], a goal is a probability, and a row keeps the fewest tokens that
    reach it. Ties go to the lowest index. A kernel sorts nothing.
    """
    if temperature is not None:
        ordered = logits.sort(descending=True).values / temperature[:, None]
        goals = (ordered.softmax(1).cumsum(1) < goals[:, None]).sum(1) + 1
    return torch.stack([*map(among_largest, logits, goals.long().tolist())])
