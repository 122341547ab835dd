"""This module reads torchrun's environment variables. Without them, this process is rank 0."""

import os


def launched_size() -> int | None:
    """Returns the world size if torchrun started this process, and otherwise None."""
    return int(os.environ["WORLD_SIZE"]) if "TORCHELASTIC_RUN_ID" in os.environ else None


def ranks_on_this_machine(world_size: int) -> int:
    return int(os.environ["LOCAL_WORLD_SIZE"]) if launched_size() else world_size


def is_launched_worker() -> bool:
    return bool(launched_size()) and os.environ["RANK"] != "0"
