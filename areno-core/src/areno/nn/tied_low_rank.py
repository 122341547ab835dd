"""The LoRA adapter of a head that is tied to the embeddings."""

from torch import Tensor

from areno.nn.lora import Adapter, LowRank


class TiedLowRank(LowRank):
    """The embeddings' adapter, transposed. It has no parameters, so its gradients go to theirs."""

    _embeddings: LowRank

    def __init__(self, embeddings: LowRank, scale: float) -> None:
        Adapter.__init__(self)
        self.rank, self.scale = embeddings.rank, scale
        vars(self)["_embeddings"] = embeddings  # plain assignment would make it a submodule

    @property
    def down(self) -> Tensor:  # type: ignore[override]
        return self._embeddings.up.T.contiguous()

    @property
    def up(self) -> Tensor:  # type: ignore[override]
        return self._embeddings.down.T.contiguous()
