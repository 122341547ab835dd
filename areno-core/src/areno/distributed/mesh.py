"""One rank's place among the others."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import timedelta

import torch.distributed as dist

from areno.base.config import ParallelConfig
from areno.distributed.group import ALONE, Group

# A rank may wait any length of time for its next order. Heartbeats find the ones that are stuck.
COLLECTIVE_TIMEOUT = timedelta(days=30)


@dataclass(frozen=True)
class Mesh:
    tp: Group = ALONE  # the ranks that hold one copy of the model between them
    dp: Group = ALONE  # the ranks that hold the same slice, one from each copy
    process_group: Group = ALONE  # all that have this rank's job
    trains: bool = True
    # Where rollout has ranks of its own: those with this slice, and last, the one that trains it.
    relay: Group = ALONE

    @classmethod
    def join(cls, parallel: ParallelConfig) -> "Mesh":
        """Every rank calls this together."""
        width, process_groups = parallel.tp_size, parallel.process_groups
        tp = own_group(
            c[start : start + width] for c in process_groups for start in range(0, len(c), width)
        )
        dp = own_group(
            process_group[start::width]
            for process_group in process_groups
            for start in range(width)
        )
        slices = range(width if parallel.rollout_devices else 0)
        relay = own_group(
            [*parallel.samplers[start::width], parallel.trainers[start]] for start in slices
        )
        return cls(tp, dp, own_group(process_groups), dist.get_rank() in parallel.trainers, relay)

    @classmethod
    def planned(cls, parallel: ParallelConfig) -> "Mesh":
        """The sizes alone, for working out a rank's shapes before there is any other."""
        return cls(Group(parallel.tp_size), Group(parallel.replicas))


def own_group(every: Iterable[Sequence[int]]) -> Group:
    """Makes each group, as every rank must, and returns the one that this rank is in."""
    own = ALONE
    for ranks in (list(ranks) for ranks in every if len(ranks) > 1):
        handle = dist.new_group(ranks, timeout=COLLECTIVE_TIMEOUT)
        if dist.get_rank() in ranks:
            own = Group(len(ranks), ranks.index(dist.get_rank()), handle)
    return own
