"""The CPU's counterpart of CUDA graphs.

A decode step is recorded once, and replayed at the same addresses. Consecutive calls of our kernels
are joined into one program, so no Python runs between them.
"""

import ctypes
import logging
import weakref
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from areno_kernels.cpu import native

_ALLOCATIONS = ("empty", "empty_like", "new_empty", "empty_strided")
_HOST_READS = (Tensor.tolist, Tensor.numpy, Tensor.item, Tensor.__array__)


class Recordings:
    """A `Recordings` captures decode steps for replay.

    All its steps share one pool of working memory, and a block returns to the pool once its tensor
    has been freed.
    """

    def __init__(self) -> None:
        self._free: dict[int, list[Tensor]] = defaultdict(list)  # keyed by size in bytes

    def capture(self, step: Callable[[], Tensor]) -> tuple[Tensor, Callable[[], Tensor] | None]:
        with _Recorder(self._lease) as recorder, _HostReads(recorder.obstacles):
            native.recording_hook.on_call = recorder.add_call
            try:
                output = step()
            finally:
                native.recording_hook.on_call = None
        if recorder.obstacles:
            logging.getLogger("areno").warning(
                "Decoding eagerly: the model's %s depends on values.", recorder.obstacles[0]
            )
            return output, None
        assert native.library is not None
        run = native.library.run
        actions = [partial(run, bytes(a)) if isinstance(a, bytearray) else a for a in recorder.log]
        return output, partial(self._replay, actions, output)

    def _replay(self, actions: list[Callable[[], Any]], output: Tensor) -> Tensor:
        for action in actions:
            action()
        return output

    def _lease(self, like: Tensor) -> Tensor:
        if not (size := like.untyped_storage().nbytes()):
            return like
        free = self._free[size]
        block = free.pop() if free else torch.empty(size, dtype=torch.uint8)
        weakref.finalize(lease := block.numpy(), free.append, block)  # the storage holds the array
        return _viewed(torch.from_numpy(lease), like)


class _Recorder(TorchDispatchMode):
    def __init__(self, lease: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self._lease = lease
        self.log: list[bytearray | Callable[[], Any]] = []
        self.obstacles: list[str] = []

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or torch would take half a second to import its compiler

    def add_call(self, program: bytes) -> None:
        if self.log and isinstance(last := self.log[-1], bytearray):
            last += program
        else:
            self.log.append(bytearray(program))

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = op(*args, **(kwargs := kwargs or {})), op.overloadpacket.__name__
        if name in _ALLOCATIONS:
            return self._lease(result)
        if op is torch.ops.aten.add.Tensor and not kwargs and _is_plain_sum(*args):
            a, b = args  # a residual or a bias add, which would split the program in every layer
            total = self._lease(result)
            native.call("add", *a.shape, a, b, a.shape[1] * (b.ndim == 2), total)
            return total
        inputs = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        outputs = tree_leaves(result)
        is_sized_by_values = torch.Tag.dynamic_output_shape in op.tags and (
            name != "index" or any(each.dtype == torch.bool for each in inputs[1:])
        )
        if name == "lift_fresh" or is_sized_by_values or not all(map(torch.is_tensor, outputs)):
            self.obstacles.append(name)
            return result
        is_alias = any(_start(each) == _start(outputs[0]) for each in inputs)
        if is_alias and not op._schema.is_mutable:
            return result
        args, kwargs = tree_map_only(Tensor, _at_its_address, (args, kwargs))
        if is_alias:
            self.log.append(partial(op, *args, **kwargs))
            return result
        result = tree_map_only(Tensor, lambda fresh: self._lease(fresh).copy_(fresh), result)
        targets = [*map(_at_its_address, tree_leaves(result))]
        self.log.append(partial(_compute_into, targets, partial(op, *args, **kwargs)))
        return result


class _HostReads(TorchFunctionMode):
    """A `_HostReads` notes calls such as `tolist`, which on a CPU bypass the dispatcher."""

    def __init__(self, obstacles: list[str]) -> None:
        super().__init__()
        self._obstacles = obstacles

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _HOST_READS:
            self._obstacles.append(func.__name__)
        with torch._C.DisableTorchFunction():
            return func(*args, **(kwargs or {}))


def _is_plain_sum(a: Tensor, b: Any) -> bool:
    fits = torch.is_tensor(b) and a.ndim == 2 and b.shape in (a.shape, a.shape[1:])
    return fits and all(x.dtype == torch.float32 and x.is_contiguous() for x in (a, b))


def _compute_into(targets: list[Tensor], compute: Callable[[], Any]) -> None:
    results = compute()
    for target, result in zip(
        targets, [results] if isinstance(results, Tensor) else results, strict=True
    ):
        target.copy_(result)


def _start(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _at_its_address(tensor: Tensor) -> Tensor:
    """Returns a non-owning view of `tensor`, so blocks can be reused and the cache freed."""
    if not (size := tensor.untyped_storage().nbytes()):
        return tensor
    memory = (ctypes.c_char * size).from_address(_start(tensor))
    return _viewed(torch.frombuffer(memory, dtype=torch.uint8), tensor)


def _viewed(memory: Tensor, like: Tensor) -> Tensor:
    return memory.view(like.dtype).as_strided(like.shape, like.stride(), like.storage_offset())
