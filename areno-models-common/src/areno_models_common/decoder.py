"""The decoder that native model families build from the shared layers."""

from collections.abc import Iterable
from contextlib import nullcontext
from itertools import repeat
from typing import Any

from torch import Tensor, nn
from torch.autograd.graph import save_on_cpu

from areno.internal import Model, recomputed, using_products
from areno.plugin import Cache, DecoderConfig, Forest, GatedMLP, Mixer
from areno_models_common.attention import Attention
from areno_models_common.vision import Vision


def _run_layer(layer: nn.Module, x: Tensor, forest: Forest, *others: Any) -> Tensor:
    with using_products(forest.products):
        return layer(x, forest, *others)


class Block(nn.Module):
    """A mixer and then an MLP, each with a pre-norm and a residual connection."""

    is_batch_invariant = True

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

    def saved_values(self, inputs: int, rebuilds_inputs: bool) -> int | None:
        """Returns what autograd keeps for a token besides the projections' outputs, if that is
        known exactly. `inputs` is the size of the projections' inputs."""
        mixer = self.mixer
        if not (type(self) is Block and type(mixer) is Attention and type(self.mlp) is GatedMLP):
            return None
        # The CPU kernels rebuild every projection's input but the one that attention made.
        inputs = mixer.out.weight.shape[1] if rebuilds_inputs else inputs
        normed = 0 if isinstance(mixer.q_norm, nn.Identity) else sum(mixer.qkv.out_sizes[:2])
        gates = 2 * (mixer.qkv.out_sizes[0] - mixer.out.weight.shape[1])
        return inputs + normed + gates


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
