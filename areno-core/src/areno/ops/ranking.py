"""This module selects the largest values of a row with a fixed tie-break, which `topk` lacks."""

from torch import Tensor


def among_largest(row: Tensor, count: int, least: Tensor | None = None) -> Tensor:
    """Returns a mask of the `count` largest values of `row`. Ties go to the lowest index.

    `least` is the smallest of the selected values, if the caller has already found it.
    """
    if least is None:
        least = row.topk(count, sorted=False).values.min()
    above, tied = row > least, row == least
    return above | (tied & (tied.cumsum(0) <= count - above.sum()))
