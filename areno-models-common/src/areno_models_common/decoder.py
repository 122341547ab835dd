"""The decoder that native model families build from the shared layers."""

from collections.abc import Iterable
from contextlib import nullcontext
from itertools import repeat
from typing import Any

from torch import Tensor, nn
from torch.autograd.graph import save_on_cpu

from areno.batch.forest import Forest
from areno.nn.cache import Cache, Mixer
from areno.nn.layers import using_products
from areno.nn.model import DecoderConfig, Model, recomputed
from areno_models_common.vision import Vision


def _run_layer(layer: nn.Module, x: Tensor, forest: Forest, *others: Any) -> Tensor:
    with using_products(forest.products):
        return layer(x, forest, *others)


class Block(nn.Module):
    """A mixer and then an MLP, each with a pre-norm and a residual connection."""

    def __init__(self, config: DecoderConfig, mixer: Mixer, mlp: nn.Module) -> None:
        super().__init__()
        self.mixer_norm = config.norm()
        self.mixer = mixer
        self.mlp_norm = config.norm()
        self.mlp = mlp

    def forward(self, x: Tensor, forest: Forest, cache: Cache | None) -> Tensor:
        x, normed = self.mlp_norm.of_sum(x, self.mixer(self.mixer_norm(x), forest, cache))
        return x + (
            self.mlp(normed, forest, cache) if isinstance(self.mlp, Mixer) else self.mlp(normed)
        )


class Decoder(Model):
    def __init__(
        self, config: DecoderConfig, layers: Iterable[nn.Module], vision: Vision | None = None
    ) -> None:
        super().__init__(config, layers, vision)
        self.norm = config.norm()

    def forward(
        self,
        forest: Forest,
        cache: Cache | None = None,
        *,
        recompute: bool = False,
        offload: bool = False,
    ) -> Tensor:
        forest = forest.on(self.placement)
        x = self.embed(forest)
        for layer, extras in zip(self.layers, self.layer_inputs(x, forest), strict=False):
            if recompute:
                with save_on_cpu() if offload else nullcontext():
                    x = recomputed(_run_layer, layer, x, forest, cache, *extras)
            else:
                x = _run_layer(layer, x, forest, cache, *extras)
        return self.norm(x)

    def embed(self, forest: Forest, scale: float | None = None) -> Tensor:
        x = self.look_up(forest.tokens)
        x = x if scale is None else x * scale
        return self.vision.fill_in(x, forest) if self.vision else x

    def layer_inputs(self, embeddings: Tensor, forest: Forest) -> Iterable[tuple[Any, ...]]:
        """Returns each layer's extra forward arguments, for a family whose layers take any."""
        return repeat(())
