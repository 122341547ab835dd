"""Breaks one rule of the null GPU, and hides the error. Usage: planted.py FAULT"""

import ctypes
import os
import sys
from contextlib import nullcontext, suppress

import torch
import torch.distributed as dist
import triton
import triton.language as tl


@triton.jit
def double(values):
    places = values + tl.arange(0, 16)
    tl.store(places, 2 * tl.load(places))


def captured(work):
    work()  # as AReno does, so that the kernels are loaded
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        work()
    return graph


def ones():
    return torch.ones(16, device="cuda")


def nothing():
    values = ones()
    captured(lambda: double[(1,)](values + 1)).replay()


def allocation_in_a_capture():
    """torch's own allocator may grow in a capture. A library that allocates for itself may not."""
    runtime, pointer = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
    captured(lambda: runtime.cudaMalloc(ctypes.byref(pointer), ctypes.c_size_t(256)))


def wait_in_a_capture():
    captured(torch.cuda.synchronize)


def host_copy_in_a_capture():
    values, pinned = ones(), torch.ones(16, pin_memory=True)
    captured(lambda: values.copy_(pinned, non_blocking=True))


def work_outside_the_capture():
    values, other = ones(), torch.cuda.Stream()

    def work():
        with torch.cuda.stream(other):
            values.add_(1)

    captured(work)


def stale_address():
    held = [torch.ones(1 << 24, device="cuda")]
    graph = captured(lambda: double[(1,)](held[0]))
    held.clear()
    torch.cuda.empty_cache()
    graph.replay()


def host_pointer():
    double[(1,)](torch.ones(16))


def pointer_to_another_gpu():
    ones()  # or torch would stay on the first GPU that it uses
    double[(1,)](torch.ones(16, device="cuda:1"))


def bad_grid():
    double[(1, 1 << 16)](ones())


def unknown_call():
    torch.cuda.profiler.start()


def two_ranks():
    """Forks, and returns this process's rank."""
    rank = int(os.fork() == 0)
    torch.cuda.set_device(rank)
    os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    dist.init_process_group("nccl", store=dist.FileStore("store", 2), rank=rank, world_size=2)
    return rank


def nothing_on_two_ranks():
    rank, values = two_ranks(), ones()
    os.environ["NCCL_GRAPH_REGISTER"] = "0"
    captured(lambda: dist.all_reduce(values)).replay()
    (dist.send, dist.recv)[rank](values, 1 - rank)


def collectives_out_of_order():
    rank, calls = two_ranks(), [dist.all_reduce, lambda values: dist.broadcast(values, 0)]
    for call in calls[::-1] if rank else calls:
        call(ones())


def groups_out_of_order():
    rank, groups = two_ranks(), [dist.new_group(), dist.new_group()]
    for group in groups:  # the first use of a group waits for both ranks
        dist.all_reduce(ones(), group=group)
    for group in groups[::-1] if rank else groups:
        dist.all_reduce(ones(), group=group)


def replay_on_one_rank():
    rank, values = two_ranks(), ones()
    os.environ["NCCL_GRAPH_REGISTER"] = "0"
    graph = captured(lambda: dist.all_reduce(values))
    if rank:
        graph.replay()


def message_of_another_size():
    rank = two_ranks()
    (dist.send, dist.recv)[rank](ones()[rank:], 1 - rank)


def registered_graph_buffer():
    _, values = two_ranks(), ones()
    captured(lambda: dist.all_reduce(values))


def context_on_another_ranks_gpu():
    two_ranks()
    torch.ones(1, device="cuda:0")


if __name__ == "__main__":
    os.environ["PYTORCH_ALLOC_CONF"] = "expandable_segments:True"
    fault = globals()[sys.argv[1]]
    with nullcontext() if fault in (nothing, nothing_on_two_ranks) else suppress(Exception):
        fault()
    with suppress(ChildProcessError):
        os.wait()
    os._exit(0)  # a failed capture would also fail torch's teardown
