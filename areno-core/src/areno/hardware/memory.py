"""Works out how much host memory this process may still allocate."""

import ctypes
import resource
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

# Threads that start later take address space for their stacks and their allocators' arenas.
_RESERVE_BYTES, _RESERVE_PER_CORE = 1 << 30, 160 << 20
# Each names a cgroup version's mount, limit file, usage file and statistic of reclaimable usage.
_CGROUP_V2 = "", "memory.max", "memory.current", "inactive_file"
_CGROUP_V1 = "memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"


def available_bytes(root: Path = Path("/")) -> int:
    """Returns the machine's available memory, or less where any kind of limit applies."""
    limited = *_cgroup_headroom(root), *_address_space_headroom(), *_commit_headroom(root)
    return max(0, min([psutil.virtual_memory().available, *limited]))


def _address_space_headroom() -> Iterator[int]:
    """Yields what `ulimit -v` and `ulimit -d` leave. They count memory that is never written."""
    used = psutil.Process().memory_info()
    reserve = _RESERVE_BYTES + _RESERVE_PER_CORE * (psutil.cpu_count() or 1)
    for kind, size in (
        (resource.RLIMIT_AS, used.vms),
        (resource.RLIMIT_DATA, getattr(used, "data", 0)),
    ):
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            yield limit - size - min(reserve, (limit - size) // 2)


def _commit_headroom(root: Path) -> Iterator[int]:
    """Yields what Linux will still promise, if it is set never to overcommit."""
    with suppress(OSError):
        if (root / "proc/sys/vm/overcommit_memory").read_text().strip() == "2":
            lines = map(str.split, (root / "proc/meminfo").read_text().splitlines())
            kibibytes = {name: int(size) for name, size, *_ in lines}
            yield 1024 * (kibibytes["CommitLimit:"] - kibibytes["Committed_AS:"])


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


def trim_heap() -> None:
    """Gives the system back the freed memory that glibc is keeping."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
