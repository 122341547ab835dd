"""This module works out how much host memory this process may still allocate."""

from collections.abc import Iterator
from pathlib import Path

import psutil

# Each names a cgroup version's mount, limit file, usage file and statistic of reclaimable usage.
_CGROUP_V2 = "", "memory.max", "memory.current", "inactive_file"
_CGROUP_V1 = "memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"


def available_bytes(root: Path = Path("/")) -> int:
    """Returns the machine's available memory, or less where a cgroup sets a limit."""
    return min([psutil.virtual_memory().available, *_cgroup_headroom(root)])


def _cgroup_headroom(root: Path) -> Iterator[int]:
    memberships = root / "proc/self/cgroup"
    for line in memberships.read_text().splitlines() if memberships.exists() else []:
        _, controllers, own = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        mount, limit, usage, reclaimable = _CGROUP_V1 if controllers else _CGROUP_V2
        group = Path(own.lstrip("/"))
        # A limit on any ancestor binds too.
        for level in (group, *group.parents):
            folder = root / "sys/fs/cgroup" / mount / level
            try:
                room = int((folder / limit).read_text()) - int((folder / usage).read_text())
                stats = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
            except (OSError, ValueError):  # no such level here, or its limit is "max"
                continue
            yield max(0, room + int(stats.get(reclaimable, 0)))
