"""This module finds out whether a launcher has started the ranks. If none has, this is rank 0.

torchrun says so in the environment. A host, such as Ray Train, sets the same variables and starts
`torch.distributed` itself.
"""

import os
import sys

_starts_its_own = False


def note_own_process_group(is_starting: bool) -> None:
    global _starts_its_own
    _starts_its_own = is_starting


def is_hosted() -> bool:
    dist = sys.modules.get("torch.distributed")  # importing it would slow the command line
    has_group = dist is not None and dist.is_initialized() and not _starts_its_own
    return has_group and "LOCAL_WORLD_SIZE" in os.environ


def launched_size() -> int | None:
    """Returns the world size if a launcher started this process, and otherwise None."""
    is_launched = "TORCHELASTIC_RUN_ID" in os.environ or is_hosted()
    return int(os.environ["WORLD_SIZE"]) if is_launched else None


def ranks_on_this_machine(world_size: int) -> int:
    return int(os.environ["LOCAL_WORLD_SIZE"]) if launched_size() else world_size


def is_launched_worker() -> bool:
    return bool(launched_size()) and os.environ["RANK"] != "0"


class WorkerDone(SystemExit):
    """A hosted rank other than 0 has served to the end. Its process belongs to the host."""
