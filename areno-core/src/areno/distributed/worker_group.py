"""The interface through which rank 0 calls the workers. Every rank has one worker."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Concatenate, Generic, ParamSpec, TypeVar

from areno.base.errors import ArenoError
from areno.distributed.group import Mesh

W = TypeVar("W")
P = ParamSpec("P")
R = TypeVar("R")
Method = Callable[Concatenate[W, P], R]


class RankLost(ArenoError):
    """The ranks can no longer work together."""


class WorkerGroup(Generic[W]):
    """One worker, which gets plain calls, so a debugger and Ctrl-C work anywhere in them.
    areno-distributed has the subclass for several."""

    lost: str | None = None  # why the ranks can no longer work together

    def __init__(self, build: Callable[[Mesh], W]) -> None:
        self.local = build(Mesh())
        self.on_arrival: Callable[[], None] = lambda: None  # called when another replica reports

    def on_samplers(self, method: Method[W, P, R], *args: P.args, **kwargs: P.kwargs) -> list[R]:
        """Calls `method` on each worker that samples, and returns their results in order."""
        return [method(self.local, *args, **kwargs)]

    def on_trainers(
        self,
        while_waiting: Callable[[], None] | None,
        method: Method[W, P, R],
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> list[R]:
        """Calls `method` on each worker that trains. If rank 0 is not one of them, it calls
        `while_waiting` again and again until they are done."""
        return self.on_samplers(method, *args, **kwargs)

    def on_all(self, method: Method[W, P, R], *args: P.args, **kwargs: P.kwargs) -> list[R]:
        return self.on_samplers(method, *args, **kwargs)

    def on_own_replica(self, method: Method[W, P, R], *args: P.args, **kwargs: P.kwargs) -> R:
        """Calls `method` on the ranks that share rank 0's copy, and returns rank 0's result."""
        return method(self.local, *args, **kwargs)

    def updating(
        self, while_waiting: Callable[[], None] | None
    ) -> AbstractContextManager[Callable[[], None] | None]:
        """Surrounds an update. If other ranks train, interrupts and the errors of `while_waiting`
        are deferred to the block's end. Yields the function to pass to `on_trainers`."""
        return nullcontext()

    def close(self, free_graphs: Callable[[W], None] | None = None) -> None:
        """Ends any other ranks. NCCL's shutdown waits for the CUDA graphs that use it, so
        `free_graphs` is first called on each worker that may have some."""
