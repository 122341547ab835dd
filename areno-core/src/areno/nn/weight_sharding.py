"""This module says where a model's weights are: whole on its rank, or sharded by FSDP.

A sharded matrix keeps its shape and its identity in the model, but has values only while it is
gathered. Code outside a pass reads and writes it with `held_rows` and `all_rows`.
"""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from areno.distributed.group import ALONE, Group, collective

SHARDS = "fsdp_shards"  # the attribute of a sharded matrix that has its `DTensor`


class Residency:
    """These weights are whole and always there. `FullySharded` overrides every method."""

    group: Group = ALONE  # the ranks that share the weights out

    def gather(self) -> bool:
        """Makes all the weights whole, for generation, and returns whether they have moved. Every
        rank of `group` must call this."""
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


def shards_of(parameter: Tensor) -> Any:
    return vars(parameter).get(SHARDS)


def fsdp_rows(count: int, group: Group) -> slice:
    """Returns which of a matrix's `count` rows FSDP gives to this rank."""
    each = -(-count // group.size)
    return slice(min(count, each * group.rank), min(count, each * (group.rank + 1)))


def held_rows(parameter: Tensor) -> tuple[Tensor, int]:
    """Returns the rows of `parameter` that this rank keeps, and the index of the first."""
    if (shards := shards_of(parameter)) is None:
        return parameter.detach(), 0
    axis = Group(shards.device_mesh.size(), shards.device_mesh.get_local_rank())
    return shards.detach().to_local(), fsdp_rows(len(parameter), axis).start


@torch.no_grad()
def all_rows(parameter: Tensor) -> Tensor:
    """Returns the values of `parameter`. If it is sharded, every rank that has some must call."""
    if (shards := shards_of(parameter)) is None:
        return parameter.detach()
    with collective():
        return shards.detach().to(parameter.dtype).full_tensor()
