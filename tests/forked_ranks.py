"""Starts ranks as forks of one process that has imported torch and transformers, which saves most
of a test's time. Tests that run `areno` as a process of its own start them as a user does."""

import multiprocessing
import os

from areno.parallel.follower import follow

_SERVER = multiprocessing.get_context("forkserver")
_SERVER.set_forkserver_preload(
    ["areno.rank", "torch.distributed.checkpoint", "transformers.modeling_utils"]
)


class Context:
    def __init__(self, _method):
        pass

    def Process(self, target, args, daemon):
        assert target is follow
        return _SERVER.Process(target=_follow, args=(dict(os.environ), *args), daemon=daemon)


def _follow(environment, rank, host, port, _parent):
    os.environ.clear()
    os.environ.update(environment)
    follow(rank, host, port, os.getppid())
