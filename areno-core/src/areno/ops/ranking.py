"""The largest values of a row, with ties broken one way. `topk` alone promises none."""

from torch import Tensor


def among_largest(row: Tensor, count: int, least: Tensor | None = None) -> Tensor:
    """A mask of `count` places. Of equal values, the first come first.

    `least` is the lowest of them, if the caller has found it.
    """
    if least is None:
        least = row.topk(count, sorted=False).values.min()
    above, tied = row > least, row == least
    return above | (tied & (tied.cumsum(0) <= count - above.sum()))
