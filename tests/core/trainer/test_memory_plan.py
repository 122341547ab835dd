import math

import pytest
import torch

import tiny
from areno.api import ArenoError
from areno.base.config import ArenoConfig
from areno.base.memory import available_bytes
from areno.batch.forest import merge
from areno.checkpoint.build import build_skeleton
from areno.checkpoint.source import Source
from areno.trainer.memory_plan import plan_memory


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


def test_sizes_follow_the_memory(smollm):
    model = build_skeleton(Source(smollm))
    roomy, tight = (plan_memory(model, ArenoConfig(), int(gb * 1e9)) for gb in (24, 2.6))
    assert roomy.cache_pages > 20 * tight.cache_pages > 0
    assert roomy.limits.budget(100) < roomy.limits.recompute_above
    assert tight.limits.budget(100) > tight.limits.recompute_above
    forced = plan_memory(
        model, ArenoConfig(runtime={"activation_checkpointing": False}), int(2.6e9)
    )
    assert forced.limits.recompute_above == math.inf
    with pytest.raises(ArenoError, match=r"takes 2\.2 GB"):
        plan_memory(model, ArenoConfig(), int(1e9)).check_training_fits()


def test_checkpointing_keeps_far_less(ckpt, backend):
    model, (forest, _) = tiny.ours(ckpt), merge([[3] * 200])

    def floats_kept(recompute):
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.numel()), id):
            model(forest, recompute=recompute)
        return sum(sizes)

    assert floats_kept(True) < floats_kept(False) / 3
