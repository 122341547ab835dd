"""The available memory respects a container's limit."""

import pytest

from areno.hardware.memory import available_bytes


@pytest.mark.parametrize(
    "files",
    [
        {
            "proc/self/cgroup": "0::/job/task\n",
            "sys/fs/cgroup/job/task/memory.max": "max\n",
            "sys/fs/cgroup/job/memory.max": "1000\n",
            "sys/fs/cgroup/job/memory.current": "700\n",
            "sys/fs/cgroup/job/memory.stat": "anon 600\ninactive_file 50\n",
        },
        {
            "proc/self/cgroup": "5:cpu:/other\n4:memory:/docker/abc\n",
            "sys/fs/cgroup/memory/memory.limit_in_bytes": "1000\n",
            "sys/fs/cgroup/memory/memory.usage_in_bytes": "700\n",
            "sys/fs/cgroup/memory/memory.stat": "total_inactive_file 50\n",
        },
    ],
)
def test_a_cgroup_limit_counts(tmp_path, files):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert available_bytes(tmp_path) == 350
