"""This module carries commands from rank 0 to the workers, and their results back."""

from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from areno.base.errors import ArenoError
from areno.distributed.group import Group


def carry_out(member: Any, method: str, arguments: tuple[Any, ...]) -> Any:
    return getattr(member, method)(*arguments)


def attempt(work: Callable[[], Any]) -> Any:
    """These errors come to all ranks alike, or after their last collective: the team goes on."""
    try:
        return work()
    except (ArenoError, OSError) as error:
        return error


def hear(line: Group, order: bytes | None) -> bytes | None:
    box = [order]
    if line.size > 1:
        dist.broadcast_object_list(box, 0, line.handle)
    return box[0]


def tell(line: Group, result: Any) -> list[Any]:
    results = [result] * line.size
    if line.size > 1:
        dist.gather_object(result, None if line.rank else results, 0, line.handle)
    return results
