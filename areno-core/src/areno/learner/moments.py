"""AdamW's two moments, in fp32. areno-quant has a subclass that takes a byte for each value."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from areno.hardware.gpu_memory import pinned
from areno.learner.pieces import Piece
from areno.nn.sharding import ParameterShard

# A chunk is a slice of the flat parameter, with its `exp_avg` and `exp_avg_sq` in fp32 on the
# parameter's device. The caller's changes are stored when the caller takes the next chunk.
MomentChunk = tuple[slice, Tensor, Tensor]


class Moments:
    GPU_CHUNK = 1 << 23  # enough values to keep a GPU busy

    def __init__(self, size: int, home: torch.device, device: torch.device) -> None:
        """Makes moments that stay at `home`, for a parameter on `device`."""
        self._values, self._device = pinned(torch.zeros(2, size, device=home), device), device

    def tensors(self) -> dict[str, Tensor]:
        """Returns `exp_avg` and `exp_avg_sq`, under the names that checkpoints have for them."""
        return {"mean": self._values[0], "square": self._values[1]}

    def pieces(self, name: str, shard: ParameterShard, learner: Any) -> dict[str, Piece]:
        """Returns this rank's part of the moments of `shard`, by their keys in a checkpoint."""
        zero = learner.optimizer.zero
        shape, first = zero.own_values(shard.parameter).shape, zero.owned(shard.parameter).start
        return {
            f"{name}.{shard.part}.{kind}": Piece(
                *shard.within(tensor.view(shape), first), shard.whole_shape
            )
            for kind, tensor in self.tensors().items()
        }

    def chunks(self, step: int) -> Iterator[MomentChunk]:
        if self._values.device == self._device:
            yield slice(None), self._values[0], self._values[1]
            return
        for start in range(0, self._values.shape[1], self.GPU_CHUNK):
            part = slice(start, start + self.GPU_CHUNK)
            exp_avg, exp_avg_sq = (
                self.fetch(values[part], self._device) for values in self._values
            )
            yield part, exp_avg, exp_avg_sq
            self.store(self._values[0, part], exp_avg)
            self.store(self._values[1, part], exp_avg_sq)

    @staticmethod
    def fetch(stored: Tensor, device: torch.device) -> Tensor:
        return stored.to(device, non_blocking=True)

    @staticmethod
    def store(stored: Tensor, values: Tensor) -> None:
        """Starts a copy to `stored`. A conversion on the host would have to wait for the values."""
        stored.copy_(values.to(stored.dtype), non_blocking=True)
