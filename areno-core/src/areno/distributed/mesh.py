"""A mesh holds the process groups that one rank belongs to."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import timedelta

import torch.distributed as dist

from areno.base.config import ParallelConfig
from areno.distributed.group import ALONE, Group

# A rank may wait any length of time for its next command. Heartbeats find the stuck ranks.
COLLECTIVE_TIMEOUT = timedelta(days=30)


@dataclass(frozen=True)
class Mesh:
    tp: Group = ALONE  # the ranks that hold one copy of the model between them
    dp: Group = ALONE  # the ranks that hold the same shard, one from each copy
    process_group: Group = ALONE  # all the ranks that sample, or train, as this one does
    trains: bool = True
    # With separate rollout ranks, this has the samplers of this shard, then a rank that trains it.
    relay: Group = ALONE

    @classmethod
    def join(cls, parallel: ParallelConfig) -> "Mesh":
        """Creates the process groups and returns this rank's mesh. Every rank must call this."""
        width, groups = parallel.tp_size, parallel.process_groups
        tp = own_group(g[at : at + width] for g in groups for at in range(0, len(g), width))
        dp = own_group(group[start::width] for group in groups for start in range(width))
        shards = range(width if parallel.rollout_devices else 0)
        relay = own_group(
            [*parallel.samplers[start::width], parallel.trainers[start]] for start in shards
        )
        return cls(tp, dp, own_group(groups), dist.get_rank() in parallel.trainers, relay)

    @classmethod
    def planned(cls, parallel: ParallelConfig) -> "Mesh":
        """Returns a mesh with sizes only, to work out a rank's shapes before the ranks start."""
        return cls(Group(parallel.tp_size), Group(parallel.replicas))


def own_group(every: Iterable[Sequence[int]]) -> Group:
    """Makes each group, as every rank must, and returns the one that this rank is in."""
    own = ALONE
    for ranks in (list(ranks) for ranks in every if len(ranks) > 1):
        handle = dist.new_group(ranks, timeout=COLLECTIVE_TIMEOUT)
        if dist.get_rank() in ranks:
            own = Group(len(ranks), ranks.index(dist.get_rank()), handle)
    return own
