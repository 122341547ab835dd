"""A process group shares work evenly, and Gloo's threads do not preempt others."""

import os
from concurrent.futures import ThreadPoolExecutor
from itertools import chain

import pytest
from hypothesis import given
from hypothesis import strategies as st

from areno_distributed import rendezvous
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
