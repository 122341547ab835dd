"""This module carries commands from rank 0 to the workers, and their results back.

A command is a method of the workers' class and its arguments, pickled.
"""

from collections.abc import Callable
from typing import Any

import cloudpickle
import torch.distributed as dist

from areno.base.errors import ArenoError
from areno.distributed.group import Group, collective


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
            dist.broadcast_object_list(box, group=group.handle, group_src=0)
    return box[0]


def gather_results(group: Group, result: Any) -> list[Any]:
    """Returns every rank's `result` on rank 0, in the order of the ranks."""
    results = [result] * group.size
    if group.size > 1:
        with collective():
            dist.gather_object(result, None if group.rank else results, 0, group.handle)
    return results
