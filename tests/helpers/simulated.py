"""A second device made of the CPU's memory, which gives the values that the null GPU cannot.

Triton's interpreter runs the kernels. The device's tensors do not mix with the host's. A copy to
the host arrives only when its event is waited for. A graph runs its recorded ops again on the same
tensors. Streams order nothing, but each allocates blocks as torch's expandable segments do.

torch cannot forget a device, so this is for a process of its own.
"""

import weakref
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace

import numpy
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import (
    _DummyBackendModule,
    _setup_privateuseone_for_python_backend,
)
from torch.utils.checkpoint import set_checkpoint_early_stop

from areno.hardware import device as placing
from areno.plugins.registry import installed
from areno_kernels.gpu import launch
from areno_kernels.gpu.table import KERNELS
from helpers import mixed_products  # noqa: F401

aten = torch.ops.aten
launched = set()
now = SimpleNamespace(graph=None, downloads=[], stream=None)


class Event:
    def record(self):
        self._downloads, now.downloads = now.downloads, []

    def synchronize(self):
        for target, source in self._downloads:
            target.copy_(source)


class Stream:
    """A stream's blocks lie in a segment of its own, which lasts while any block is held. A new
    block follows the last one held, and starts as NaN."""

    def __init__(self):
        self._blocks = []

    def allocate(self, size):
        self._blocks = [(block, end) for block, end in self._blocks if block() is not None]
        if not self._blocks:
            self._segment = numpy.empty(1 << 30, numpy.uint8)
        start = max((end for _, end in self._blocks), default=0)
        block = Remote(torch.from_numpy(self._segment[start : start + size]).fill_(255))
        self._blocks.append((weakref.ref(block), start + size))
        return block


@contextmanager
def on_stream(stream):
    before, now.stream = now.stream, stream
    try:
        yield
    finally:
        now.stream = before


class Runtime(_DummyBackendModule):
    Event, Stream, stream = Event, Stream, staticmethod(on_stream)
    synchronize = staticmethod(lambda: None)
    empty_cache = staticmethod(lambda: None)
    mem_get_info = staticmethod(lambda _: (1 << 29, 1 << 30))
    memory_reserved = staticmethod(lambda _: 0)
    get_per_process_memory_fraction = staticmethod(lambda _: 1.0)
    get_amp_supported_dtype = staticmethod(lambda: [torch.float16, torch.bfloat16])


_setup_privateuseone_for_python_backend("simulated", Runtime())
DEVICE = torch.device("simulated", 0)


class Remote(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, held):
        layout = held.shape, held.stride(), held.storage_offset()
        with torch.inference_mode(held.is_inference()):
            tensor = cls._make_wrapper_subclass(cls, *layout, dtype=held.dtype, device=DEVICE)
        tensor.held = held
        return tensor

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        return dispatch(op, args, kwargs or {})

    def __repr__(self):
        return f"Remote({self.held})"

    def data_ptr(self):
        return self.held.data_ptr()

    def tolist(self):
        return self.cpu().tolist()


class Everywhere(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.overloadpacket in (aten.pin_memory, aten._pin_memory):
            return args[0].clone()
        with self:
            result = op.decompose(*args, **(kwargs or {})) if is_composite(op) else NotImplemented
        return dispatch(op, args, kwargs or {}) if result is NotImplemented else result


def is_composite(op):
    implicit = torch._C.DispatchKey.CompositeImplicitAutograd
    return op.namespace == "aten" and op.has_kernel_for_dispatch_key(implicit)


def dispatch(op, args, kwargs):
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if torch.is_tensor(leaf)]
    is_there = any(isinstance(each, Remote) for each in tensors)
    target = kwargs.get("device")
    ends_there = is_there if target is None else target.type == DEVICE.type
    if not (is_there or ends_there):
        return op(*args, **kwargs)
    if now.stream and op is aten.empty.memory_format and kwargs["dtype"] == torch.uint8:
        return now.stream.allocate(*args[0])
    is_async = kwargs.get("non_blocking", op is aten.copy_.default and args[2:] == (True,))
    on_host = [each for each in tensors if not isinstance(each, Remote) and each.ndim]
    if on_host and target is None and op is not aten.copy_.default:
        is_indexed = op.overloadpacket in (aten.index, aten.index_put_, aten.index_put)
        assert is_indexed and isinstance(args[0], Remote), f"{op} got tensors on two devices"

    kwargs = kwargs | ({"device": torch.device("cpu")} if target else {})
    held, named = tree_map_only(Remote, lambda each: each.held, (args, kwargs))
    result = queue(partial(op, *held, **named), tree_leaves((held, named)))
    if op._schema.is_mutable:
        return kwargs.get("out", args[0])
    if is_async and not ends_there:
        now.downloads.append((late := torch.full_like(result, 99), result))
        return late
    return tree_map_only(torch.Tensor, Remote, result) if ends_there else result


def start(kernel, grid, arguments, constants):
    on_host = [each for each in arguments if torch.is_tensor(each) and not isinstance(each, Remote)]
    assert not on_host, f"{kernel.__name__} got a host tensor"
    launched.add(f"{kernel.fn.__module__}.{kernel.__name__}")
    held = tree_map_only(Remote, lambda each: each.held, arguments)
    with torch._C._DisableTorchDispatch():
        queue(partial(kernel[grid], *held, **constants), held)


def queue(work, inputs):
    if not (graph := now.graph):
        return work()
    for storage in (each.untyped_storage() for each in inputs if torch.is_tensor(each)):
        if storage.data_ptr() not in graph.before:
            graph.before[storage.data_ptr()] = storage, storage.clone()
    graph.log.append((work, result := work()))
    return result


class Graph:
    def __init__(self):
        self.log, self.before = [], {}

    def replay(self):
        with torch._C._DisableTorchDispatch():
            for work, recorded in self.log:
                for old, new in zip(tree_leaves(recorded), tree_leaves(work()), strict=True):
                    if torch.is_tensor(old) and old.data_ptr() != new.data_ptr():
                        old.copy_(new)


@contextmanager
def capturing(graph, pool, stream, capture_error_mode):
    """On a GPU, capturing computes nothing. Here it does, and is undone."""
    now.graph = graph
    try:
        yield
    finally:
        now.graph = None
        for storage, before in graph.before.values():
            storage.copy_(before)


@contextmanager
def as_the_gpu(monkeypatch):
    installed().register("kernels", DEVICE.type, lambda: KERNELS, replace=True)
    monkeypatch.setattr(
        placing, "choose_device", lambda name: DEVICE if name != "cpu" else placing.HOST
    )
    monkeypatch.setattr(launch, "start", start)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", Graph)
    monkeypatch.setattr(torch.cuda, "graph", capturing)
    monkeypatch.setattr(torch.cuda, "graph_pool_handle", object)
    monkeypatch.setattr(torch.cuda, "Stream", Stream)
    # An exception cannot pass through this backend's guards, and an early stop is one.
    with (
        Everywhere(),
        set_checkpoint_early_stop(False),
        torch.autograd.set_multithreading_enabled(False),
    ):
        yield
