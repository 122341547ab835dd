"""Replicas schedule their own generation, and rank 0 only hands out requests."""

import random

import pytest

from areno.api import SamplingParams
from helpers.stub_replicas import Cluster


def test_what_rank_0_sends_grows_with_neither_tokens_nor_replicas():
    def run(replicas, tokens):
        cluster = Cluster(replicas, generates=False)
        results = cluster.roll_out(4 * replicas, 4, tokens)
        assert {len(each.resp_tokens) for each in results.values()} == {tokens}
        return cluster.sent / replicas, cluster.received / replicas

    assert run(8, 100)[0] == run(8, 10)[0]
    # An id over 255 would take one byte more.
    assert all(many <= one for many, one in zip(run(8, 100), run(1, 100), strict=True))


@pytest.mark.parametrize("seed", range(8))
def test_every_request_gets_one_replicas_tokens_whatever_interrupts_it(seed):
    def run(others):
        draw, cluster, tokens, aborted = random.Random(seed), Cluster(others), {}, set()
        router = cluster.router
        for number in range(150):
            params = SamplingParams(max_new_tokens=draw.randint(1, 20), seed=number)
            tokens[router.submit([draw.randrange(9)] * 3, params)] = []
            chosen, action = draw.randrange(number + 1), draw.randrange(8)
            if action == 0:
                router.abort(chosen)
                aborted.add(chosen)
            elif action == 1:
                router.pause(chosen)
            elif action == 2:  # as any command does
                cluster.commands_sent += 1
                for replica in cluster.replicas.values():
                    replica.is_held = True
                router.publish()
            for output in cluster.step():
                assert output.request_id not in aborted
                tokens[output.request_id].append(output.token)
        for request in tokens:
            router.resume(request)
        for _ in range(100):
            for output in cluster.step():
                tokens[output.request_id].append(output.token)
        assert not (router.busy or any(each.engine.busy for each in cluster.replicas.values()))
        assert router.load().running == router.load().pages_held == 0
        return {request: own for request, own in tokens.items() if request not in aborted}

    assert run(3) == run(0)
