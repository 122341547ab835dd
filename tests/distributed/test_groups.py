"""A process group shares work evenly, and Gloo's threads do not preempt others."""

import os
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from itertools import chain
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from areno.api import ArenoConfig
from areno_distributed import mesh, rendezvous
from areno_distributed.collectives import ProcessGroup


@given(st.lists(st.integers(1, 100), max_size=12), st.integers(1, 5))
def test_shares_cover_everything_once_and_differ_by_one_item_at_most(weights, size):
    shares = [
        ProcessGroup(size, rank).share(range(len(weights)), weights.__getitem__)
        for rank in range(size)
    ]
    assert sorted(chain(*shares)) == list(range(len(weights)))
    loads = [sum(weights[index] for index in share) for share in shares]
    assert max(loads) - min(loads) <= max(weights, default=0)


@pytest.mark.parametrize("is_launched", [False, True])
def test_nccl_starts_with_the_registration_of_graphs_off(monkeypatch, is_launched):
    launcher = {"TORCHELASTIC_RUN_ID": "a", "WORLD_SIZE": "2", "LOCAL_RANK": "1"}
    monkeypatch.setattr(os, "environ", {"OMP_NUM_THREADS": "1"} | (launcher if is_launched else {}))
    monkeypatch.setattr(rendezvous.Placement, "on_gpu", True)
    monkeypatch.setattr(rendezvous.torch.cuda, "set_device", lambda _: None)
    monkeypatch.setattr(rendezvous.Launcher, "has_own_group", False)

    def start(*_, **__):
        raise SystemExit(os.environ.get("NCCL_GRAPH_REGISTER"))

    monkeypatch.setattr(rendezvous.dist, "init_process_group", start)
    with pytest.raises(SystemExit, match=r"^0$"):
        rendezvous.join_process_groups(rendezvous.dist.HashStore(), 1, ArenoConfig(world_size=2))


@pytest.mark.parametrize(("worker_timeout_s", "minutes"), [(120, 30), (7200, 120)])
def test_only_nccl_gets_a_short_timeout(monkeypatch, worker_timeout_s, minutes):
    axis, handle = mock.Mock(), mock.Mock()
    axis.size.return_value, axis.get_group.return_value = 2, handle
    monkeypatch.setattr(mesh, "_axes", lambda *_, **sizes: dict.fromkeys(sizes, axis))
    monkeypatch.setattr(mesh.dist, "get_rank", lambda: 0)
    monkeypatch.setattr(mesh.dist, "new_group", lambda *_, **__: handle)
    mesh.join_mesh(ArenoConfig(world_size=2, tp_size=2, worker_timeout_s=worker_timeout_s), "cuda")
    handle.set_timeout.assert_called_with(mesh.COLLECTIVE_TIMEOUT)
    assert {call.args[0].type for call in handle._get_backend.call_args_list} == {"cuda"}
    handle._get_backend().set_timeout.assert_called_with(timedelta(minutes=minutes))


@pytest.mark.skipif(not hasattr(os, "SCHED_BATCH"), reason="needs Linux's scheduler")
def test_gloos_threads_give_up_preemption_and_the_callers_does_not():
    with ThreadPoolExecutor(1) as pool:
        pool.submit(rendezvous._schedule, os.SCHED_BATCH).result()
        is_allowed = pool.submit(os.sched_getscheduler, 0).result() == os.SCHED_BATCH
    if not is_allowed or os.sched_getscheduler(0) != os.SCHED_OTHER:
        pytest.skip("this process cannot choose its policy")
    with rendezvous._new_threads_never_preempt(), ThreadPoolExecutor(1) as pool:
        assert pool.submit(os.sched_getscheduler, 0).result() == os.SCHED_BATCH
    assert os.sched_getscheduler(0) == os.SCHED_OTHER
