"""Carries commands from rank 0 to the workers, and their results back.

A command is a pickled function that takes a worker, with its other arguments.
"""

from collections.abc import Callable
from typing import Any

import cloudpickle
import torch.distributed as dist

from areno.plugin import ArenoError, Group
from areno_distributed.collectives import collective, handle_of


def pickled(content: Any) -> bytes:
    try:
        return bytes(cloudpickle.dumps(content))
    except Exception as error:
        raise ArenoError(f"A loss or plugin cannot be sent to the other ranks: {error}") from error


def result_or_error(work: Callable[[], Any]) -> Any:
    """Runs `work`, and returns rather than raises an error that leaves the ranks in sync.

    Such errors happen on all ranks alike, or after their last collective.
    """
    try:
        return work()
    except (ArenoError, OSError) as error:
        return error


def broadcast_command(group: Group, command: bytes | None) -> bytes | None:
    """Returns the first rank's `command` on every rank of `group`."""
    box = [command]
    if group.size > 1:
        with collective():
            dist.broadcast_object_list(box, group=handle_of(group), group_src=0)
    return box[0]


def gather_results(group: Group, result: Any) -> list[Any]:
    """Returns every rank's `result` on rank 0, in the order of the ranks."""
    results = [result] * group.size
    if group.size > 1:
        with collective():
            dist.gather_object(result, None if group.rank else results, 0, handle_of(group))
    return results
