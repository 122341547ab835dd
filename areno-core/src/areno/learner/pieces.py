"""Pieces of tensors: the boxes that each rank holds, and those that a checkpoint stores."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class Piece:
    """The values of a tensor of shape `whole` that start at `offsets`."""

    tensor: Tensor
    offsets: Sequence[int]
    whole: Sequence[int]

    @classmethod
    def all_of(cls, tensor: Tensor) -> "Piece":
        return cls(tensor, [0] * tensor.ndim, tensor.shape)


@dataclass(frozen=True)
class StoredPiece:
    """A piece in a file. Its values stay there until `read` is called."""

    shape: Sequence[int]
    offsets: Sequence[int]
    whole: Sequence[int]
    read: Callable[[], Tensor]


def overlap(*boxes: tuple[Sequence[int], Sequence[int]]) -> list[tuple[slice, ...]] | None:
    """Takes each box's shape and offsets. Returns the index of their common values in each box,
    or None if they have none."""
    dims = range(len(boxes[0][0]))
    starts = [max(offsets[dim] for _, offsets in boxes) for dim in dims]
    ends = [min(offsets[dim] + shape[dim] for shape, offsets in boxes) for dim in dims]
    if any(starts[dim] >= ends[dim] for dim in dims):
        return None
    return [tuple(slice(starts[d] - at[d], ends[d] - at[d]) for d in dims) for _, at in boxes]


def fill(piece: Piece, stored: Sequence[StoredPiece]) -> bool:
    """Reads `piece` from the stored pieces of its tensor, one at a time. Returns whether they
    have all of its values."""
    missing = piece.tensor.numel()
    for each in stored:
        if [*each.whole] != [*piece.whole]:
            return False
        if common := overlap((piece.tensor.shape, piece.offsets), (each.shape, each.offsets)):
            here, there = common
            missing -= piece.tensor[here].copy_(each.read()[there]).numel()
    return missing <= 0
