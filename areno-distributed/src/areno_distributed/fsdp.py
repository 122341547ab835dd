"""Shards a model's matrices, their gradients and their fp32 masters with FSDP2.

Each layer's matrices are one unit, and those outside the layers are one more. Vectors, adapters and
a vision tower stay whole. `fully_shard` takes stand-ins, and a gathered stand-in lends its memory
to the model's own parameter. So the layers and the kernels see the same plain tensors as ever.
For generation, all the matrices are gathered into one block. On a GPU, that block keeps its address
from one rollout to the next, so the CUDA graphs stay valid.

A pass is a sweep over the layers, in which every rank must take part. Ranks have different numbers
of micro-batches and shared prefixes, so they vote before each sweep, and one that has nothing to
compute in that direction only sends and receives.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from enum import IntEnum
from functools import partial
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard, share_comm_ctx

from areno.internal import FixedAddress, Mesh, Model, WeightSharding, release_memory
from areno.plugin import ArenoError, Group
from areno_distributed.collectives import collective, handle_of
from areno_distributed.zero import TensorParallelGradients

_ALIGNMENT = 256  # bytes


class _Sweep(IntEnum):
    """The highest vote wins."""

    NONE = 0
    BACKWARD = 1
    FORWARD = 2


class _StandIns(nn.Module):
    def __init__(self, parameters: Iterable[nn.Parameter]) -> None:
        super().__init__()
        for index, parameter in enumerate(parameters):
            self.register_parameter(str(index), parameter)

    def __iter__(self) -> Iterator[nn.Parameter]:
        return self.parameters()

    def forward(self, token: Tensor) -> Tensor:
        return token.clone()


class _Shards:
    """Gives core this rank's rows of a matrix, which FSDP holds as a `DTensor`."""

    def __init__(self, sharded: Any, group: Group) -> None:
        self._sharded, self._group = sharded, group

    def held_rows(self) -> tuple[Tensor, int]:
        return self._sharded.detach().to_local(), self._group.chunk(len(self._sharded)).start

    @torch.no_grad()
    def all_rows(self, dtype: torch.dtype) -> Tensor:
        with collective():
            return self._sharded.detach().to(dtype).full_tensor()

    def gradient(self) -> Tensor:
        if self._sharded.grad is None:
            self._sharded.grad = torch.zeros_like(self._sharded, dtype=torch.float32)
        return self._sharded.grad.to_local()

    def discard_gradient(self) -> None:
        self._sharded.grad = None


class _Unit:
    def __init__(self, shapes: Mapping[nn.Parameter, torch.Size], mesh: Mesh, trains: bool) -> None:
        """Gives each parameter, which has no values yet, its shape and its shards."""
        self._parameters, self._trains, self._gathering = [*shapes], trains, None
        stand_ins = (
            p.new_empty(shapes[p], dtype=torch.float32 if trains else p.dtype) for p in shapes
        )
        compute = self._parameters[0].dtype if trains else None
        policy = MixedPrecisionPolicy(compute, torch.float32 if trains else None)
        module = _StandIns(nn.Parameter(each, trains) for each in stand_ins)
        fully_shard(module, mesh=mesh.fsdp, reshard_after_forward=False, mp_policy=policy)
        self.module: Any = cast(Any, module)
        self.module.set_gradient_divide_factor(1)  # a loss has been divided already
        self.module.set_force_sum_reduction_for_comms(True)
        self.gather()
        for parameter, whole in zip(shapes, self.module, strict=True):
            parameter.data = whole.data
            if trains:
                whole.grad_dtype = torch.float32
        self._stand_ins = [parameter.data for parameter in shapes]
        self.release()
        for parameter, shards in zip(shapes, self.module, strict=True):
            WeightSharding.attach(parameter, _Shards(shards, mesh.copies))

    def prefetch(self) -> None:
        with collective(), torch.inference_mode(False):
            self._gathering = self._gathering or self.module.unshard(async_op=True)

    def gather(self) -> None:
        self.prefetch()
        handle: Any = self._gathering
        with collective(), torch.inference_mode(False):
            handle.wait()
        self._gathering = None

    def release(self) -> None:
        self.module.reshard()

    @property
    def sizes(self) -> list[int]:
        """Returns the bytes that each whole matrix takes in a block."""
        return [-(-each.nbytes // _ALIGNMENT) * _ALIGNMENT for each in self._parameters]

    @torch.inference_mode(False)
    def gather_into(self, block: Tensor) -> None:
        """Moves the parameters to `block`, whole, until `leave_block`."""
        self.gather()
        for parameter, place in zip(self._parameters, block.split(self.sizes), strict=True):
            whole = place[: parameter.nbytes].view(parameter.dtype).view(parameter.shape)
            parameter.data = whole.copy_(parameter.data)
        self.release()

    def leave_block(self) -> None:
        for parameter, stand_in in zip(self._parameters, self._stand_ins, strict=True):
            parameter.data = stand_in

    def reduce(self, across_tp: TensorParallelGradients) -> None:
        """Adds every rank's gradients to the shards' own, and releases the unit."""
        if self._trains:
            for parameter, whole in zip(self._parameters, self.module, strict=True):
                grad, parameter.grad = parameter.grad, None
                whole.grad = torch.zeros_like(whole, dtype=torch.float32) if grad is None else grad
                across_tp.sum_copies(parameter, whole.grad)
            del grad
            # FSDP reduces a module's gradients when a backward pass leaves it.
            with collective(), torch.enable_grad():
                self.module(self._parameters[0].new_zeros((), requires_grad=True)).backward()
        self.release()


class FullySharded(WeightSharding):
    def __init__(
        self, model: Model, matrices: Sequence[Sequence[nn.Parameter]], mesh: Mesh, trains: bool
    ) -> None:
        """Allocates the skeleton `model`, with at most one unit of it whole at any time. `matrices`
        lists those to shard by unit: the ones outside the layers, and then each layer's."""
        self.group = mesh.copies
        names = {parameter: name for name, parameter in model.named_parameters()}
        planned = [{names[p]: p.shape for p in unit} for unit in matrices]
        for matrix in (matrix for unit in matrices for matrix in unit):
            matrix.data = matrix.new_empty(0)
        model.allocate()
        self._outer, *self._layers = units = [
            _Unit({model.get_parameter(name): shape for name, shape in unit.items()}, mesh, trains)
            for unit in planned
        ]
        share_comm_ctx([unit.module for unit in units])  # or each would have streams of its own
        self._across_tp = TensorParallelGradients(model, mesh.tp)
        self._sweep, self._reached, self._is_gathered = _Sweep.NONE, 0, False
        self._memory = FixedAddress(model.placement.device)
        self._address: int | None = None
        for index, layer in enumerate(model.layers):
            layer.register_forward_pre_hook(partial(self._before_forward, index))
            layer.register_forward_hook(partial(self._after_forward, index))

    def gather(self) -> bool:
        if self._is_gathered:
            return False
        units = self._outer, *self._layers
        sizes = [sum(unit.sizes) for unit in units]
        release_memory(self._memory.device)
        with torch.inference_mode(False):
            block = self._memory.allocate(sum(sizes))
            for unit, own in zip(units, block.split(sizes), strict=True):
                unit.gather_into(own)
        before, self._address, self._is_gathered = self._address, block.data_ptr(), True
        return self._address != before

    def release(self) -> None:
        if self._is_gathered:
            for unit in (self._outer, *self._layers):
                unit.leave_block()
            self._is_gathered = False
            release_memory(self._memory.device)

    def close(self) -> None:
        self.release()
        self._memory.release()
        for unit in (self._outer, *self._layers):
            del unit.module

    @contextmanager
    def in_passes(self, trains: bool) -> Iterator[None]:
        """The embeddings and the head stay whole throughout, and are reduced once at the end."""
        self.release()
        self._outer.gather()
        with _then(partial(self._leave, trains)):
            yield

    def forward_pass(self) -> AbstractContextManager[None]:
        return self._pass(_Sweep.FORWARD)

    def backward_pass(self) -> AbstractContextManager[None]:
        return self._pass(_Sweep.BACKWARD)

    def _leave(self, trains: bool) -> None:
        self._wait_for(_Sweep.NONE)
        self._outer.reduce(self._across_tp) if trains else self._outer.release()

    def _pass(self, sweep: _Sweep) -> AbstractContextManager[None]:
        self._wait_for(sweep)
        return _then(self._finish_sweep)

    def _wait_for(self, wanted: _Sweep) -> None:
        """Serves the other ranks' sweeps, until they agree to start the `wanted` one."""
        while True:
            vote = torch.tensor([int(wanted)])
            with collective():
                dist.all_reduce(vote, dist.ReduceOp.MAX, handle_of(self.group))
            self._sweep, self._reached = _Sweep(int(vote)), 0
            if self._sweep == wanted:
                return
            self._finish_sweep()

    def _finish_sweep(self) -> None:
        self._advance(len(self._layers) + 1)
        self._sweep = _Sweep.NONE

    def _advance(self, count: int) -> None:
        """Goes on until the sweep has reached `count` layers. Only the last stays gathered."""
        is_forward = self._sweep == _Sweep.FORWARD
        order = self._layers if is_forward else self._layers[::-1]
        for at in range(self._reached, count):
            if at and is_forward:
                order[at - 1].release()
            elif at:
                order[at - 1].reduce(self._across_tp)
            for unit in order[at : at + 1]:
                unit.gather()
            for unit in order[at + 1 : at + 2]:
                unit.prefetch()
            self._reached = at + 1

    def _before_forward(self, index: int, *_: Any) -> None:
        if self._sweep == _Sweep.FORWARD:  # a layer that is recomputed has been gathered already
            self._advance(index + 1)

    def _after_forward(self, index: int, layer: nn.Module, inputs: Any, output: Any) -> None:
        hidden = output if isinstance(output, Tensor) else output[0]
        if self._sweep == _Sweep.FORWARD and hidden.requires_grad:
            hidden.register_hook(lambda _: self._advance(len(self._layers) - index))


@contextmanager
def _then(finish: Callable[[], None]) -> Iterator[None]:
    """Calls `finish` after the block, unless that ends in an error which no rank survives."""
    try:
        yield
    except ArenoError:
        finish()
        raise
    finish()
