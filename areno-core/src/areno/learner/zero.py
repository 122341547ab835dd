"""Which rows of an update, and of each parameter, belong to this rank."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from areno.distributed.group import Group, Mesh
from areno.learner.targets import Targets
from areno.nn.weight_sharding import held_rows, shards_of


def own_rows(rows: Sequence[Targets], dp: Group, unit_rows: int = 1) -> list[Targets]:
    """Returns this replica's rows, balanced by tokens. Rows that share a prompt stay together."""
    if dp.size == 1:
        return list(rows)
    groups: dict[tuple[int, ...], list[Targets]] = defaultdict(list)
    for start in range(0, len(rows), unit_rows):
        first = rows[start]
        groups[tuple(first.sequence.tokens[: first.indices[0]])] += rows[start : start + unit_rows]

    def tokens(prompt: tuple[int, ...]) -> int:
        return len(prompt) + sum(len(row.sequence.tokens) - len(prompt) for row in groups[prompt])

    return [row for prompt in dp.share(list(groups), tokens) for row in groups[prompt]]


def updated_rows(shape: Sequence[int], copies: Group, is_sharded: bool) -> slice:
    """Returns the rows of a parameter that this rank updates. Without FSDP, every rank updates all
    of a vector, and all of a matrix whose rows do not divide evenly."""
    is_divided = is_sharded or not (len(shape) < 2 or shape[0] % copies.size)
    return copies.chunk(shape[0]) if is_divided else slice(0, shape[0])


class Zero1:
    """ZeRO-1: the ranks that have a copy of a parameter each update some of its rows. A single rank
    updates them all, and areno-distributed's subclass adds the communication."""

    def __init__(self, mesh: Mesh | None = None) -> None:
        self.mesh = mesh or Mesh()

    def is_sharded(self, parameter: Tensor) -> bool:
        return shards_of(parameter) is not None

    def owned(self, parameter: Tensor) -> slice:
        return updated_rows(parameter.shape, self.mesh.copies, self.is_sharded(parameter))

    def own_values(self, parameter: Tensor) -> Tensor:
        held, first = held_rows(parameter)
        owned = self.owned(parameter)
        return held[owned.start - first : owned.stop - first]

    def own_gradient(self, parameter: Tensor) -> Tensor:
        gradient = gradient_of(parameter)
        return gradient if self.is_sharded(parameter) else gradient[self.owned(parameter)]

    def squared_norms(self, parameter: Tensor) -> Tensor:
        """Returns one for each owned row of the gradient, because a single fp32 sum over millions
        of values loses the small ones."""
        rows = self.own_gradient(parameter)[..., None].flatten(1)
        return torch.linalg.vector_norm(rows, dim=1).double().square()

    def reduce(self, parameter: Tensor) -> Tensor:
        """Reduces the owned rows' gradient, and returns this rank's part of its squared norm."""
        return self.squared_norms(parameter).sum()

    def all_gather(self, parameter: Tensor) -> None:
        """Gathers the rows that each rank has updated into every rank's whole `parameter`."""


def gradient_of(parameter: Tensor) -> Tensor:
    """Returns the gradient of the rows that this rank holds. An update whose rows were all skipped
    is still an update, with a gradient of zero."""
    if shards := shards_of(parameter):
        return shards.gradient()
    if parameter.grad is None:
        parameter.grad = torch.zeros_like(parameter, dtype=torch.float32)
    return parameter.grad
