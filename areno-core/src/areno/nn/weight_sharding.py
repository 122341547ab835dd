"""Weight sharding: a model's matrices are whole on its rank, or sharded by FSDP.

A sharded matrix keeps its shape and its identity in the model, but has values only while it is
gathered. Code outside a pass reads and writes it with `held_rows` and `all_rows`.
"""

from contextlib import AbstractContextManager, nullcontext
from typing import Protocol

import torch
from torch import Tensor

from areno.distributed.group import ALONE, Group

SHARDS = "fsdp_shards"  # the attribute of a sharded matrix that has its `Shards`


class Shards(Protocol):
    """The rows of a sharded matrix that this rank holds."""

    def held_rows(self) -> tuple[Tensor, int]: ...

    def all_rows(self, dtype: torch.dtype) -> Tensor: ...

    def gradient(self) -> Tensor: ...

    def discard_gradient(self) -> None: ...


class WeightSharding:
    """No sharding: the weights are always whole. areno-distributed has the subclass for FSDP."""

    group: Group = ALONE  # the ranks that share the weights out

    @staticmethod
    def attach(parameter: Tensor, shards: Shards) -> None:
        vars(parameter)[SHARDS] = shards

    def gather(self) -> bool:
        """Makes all the weights whole, for generation, and returns whether they are at other
        addresses than the last time. Every rank of `group` must call this."""
        return False

    def release(self) -> None:
        """Undoes `gather`."""

    def close(self) -> None:
        """Frees the shards."""

    def in_passes(self, trains: bool) -> AbstractContextManager[None]:
        """Every rank of `group` enters this block together, and then runs any number of passes."""
        return nullcontext()

    def forward_pass(self) -> AbstractContextManager[None]:
        return nullcontext()

    def backward_pass(self) -> AbstractContextManager[None]:
        return nullcontext()


def shards_of(parameter: Tensor) -> Shards | None:
    return vars(parameter).get(SHARDS)


def held_rows(parameter: Tensor) -> tuple[Tensor, int]:
    """Returns the rows of `parameter` that this rank holds, and the index of the first."""
    shards = shards_of(parameter)
    return shards.held_rows() if shards else (parameter.detach(), 0)


def all_rows(parameter: Tensor) -> Tensor:
    """Returns the values of `parameter`. If it is sharded, every rank that has some must call."""
    shards = shards_of(parameter)
    return shards.all_rows(parameter.dtype) if shards else parameter.detach()
