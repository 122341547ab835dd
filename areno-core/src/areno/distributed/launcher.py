"""Detects a launcher, and loads the parts of the plugin that runs several ranks.

torchrun announces itself in the environment. A host, such as Ray Train, sets the same variables and
starts `torch.distributed` itself. Without either, this process is rank 0.
"""

import os
import sys
from typing import Any

from areno.base.errors import ArenoError
from areno.plugins.registry import installed


class Launcher:
    """What started this process."""

    has_own_group = False  # AReno, and not a host, has started `torch.distributed`

    @classmethod
    def is_host(cls) -> bool:
        dist = sys.modules.get("torch.distributed")  # importing it would slow the command line
        has_group = dist is not None and dist.is_initialized() and not cls.has_own_group
        return has_group and "LOCAL_WORLD_SIZE" in os.environ

    @classmethod
    def world_size(cls) -> int | None:
        """Returns how many ranks the launcher started, or None if there is no launcher."""
        is_launched = "TORCHELASTIC_RUN_ID" in os.environ or cls.is_host()
        return int(os.environ["WORLD_SIZE"]) if is_launched else None

    @classmethod
    def local_ranks(cls, world_size: int) -> int:
        """Returns how many of `world_size` ranks are on this machine."""
        return int(os.environ["LOCAL_WORLD_SIZE"]) if cls.world_size() else world_size


class WorkerDone(SystemExit):
    """A hosted rank other than 0 has served to the end. Its process belongs to the host."""


def parallel_part(name: str) -> Any:
    """Loads an entry of the hook `areno_parallelism`. A single rank never calls this."""
    return installed().load("parallelism", name)


def check_parallelism(world_size: int) -> None:
    """Raises if there are several ranks and their plugin is missing. It loads nothing."""
    is_needed = max(world_size, Launcher.world_size() or 1) > 1
    if is_needed and "workers" not in installed().names("parallelism"):
        missing = installed().explain_missing("parallelism", "workers")
        raise ArenoError(f"Several ranks need a plugin. {missing}")


def run_worker_if_launched() -> None:
    """Turns every rank but 0 into a worker under a launcher, where all run the same program."""
    if world_size := Launcher.world_size():
        check_parallelism(world_size)
        if os.environ["RANK"] != "0":
            parallel_part("worker_loop")()  # it returns only under a host
            raise WorkerDone
