"""This module defines the decoder-only model. One forward serves prefill, decode and training."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise, repeat
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.autograd.graph import save_on_cpu
from torch.utils.checkpoint import checkpoint

from areno import ops
from areno.base.device import ON_HOST, Placement
from areno.base.errors import ArenoError
from areno.batch.forest import Forest
from areno.batch.sequences import TrainSequence
from areno.batch.tokens import ids_of
from areno.distributed.group import ALONE, Cut, Group
from areno.nn.cache import Cache, Mixer, mixers
from areno.nn.experts import Experts
from areno.nn.layers import Embedding, Linear, RMSNorm, using_products
from areno.nn.lora import Adapters, active
from areno.nn.sharding import split_layers
from areno.nn.vision import Vision
from areno.ops import dispatch


@dataclass(frozen=True)
class DecoderConfig:
    vocab_size: int
    hidden_size: int
    norm_eps: float
    context_len: int
    tied_head: bool
    norm_offset: float = 0.0  # norms scale by norm_offset + weight
    logit_cap: float | None = None

    def norm(self, size: int | None = None) -> RMSNorm:
        return RMSNorm(size or self.hidden_size, self.norm_eps, self.norm_offset)


def recomputed(function: Callable[..., Tensor], *arguments: Any) -> Tensor:
    """Runs `function` with activation checkpointing. RNG state is not kept: no layer uses it."""
    return checkpoint(function, *arguments, use_reentrant=False, preserve_rng_state=False)


def _run_layer(layer: nn.Module, x: Tensor, forest: Forest, *others: Any) -> Tensor:
    with using_products(forest.products):
        return layer(x, forest, *others)


class Block(nn.Module):
    """A `Block` is a mixer and then an MLP, each with a pre-norm and a residual connection."""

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


class Decoder(nn.Module):
    def __init__(
        self, config: DecoderConfig, layers: Iterable[nn.Module], vision: Vision | None = None
    ) -> None:
        super().__init__()
        self.config = config
        # The model does not run these tensors of the checkpoint, but its exports must include them.
        self.unused_tensors: dict[str, Tensor] = {}
        self.embedding = Embedding(config.vocab_size, config.hidden_size)
        self.layers = nn.ModuleList(layers)
        self.norm = config.norm()
        self.head = None if config.tied_head else Linear(config.hidden_size, config.vocab_size)
        self.score: Linear | None = None
        self.vision = vision
        self.places: dict[str, Any] = {}  # the checkpoint's tensor layout, which exports restore
        self.weight_format: Any = None  # the `WeightFormat` of its quantized matrices, if any
        self.adapters: Adapters | None = None  # those of the embeddings and of the head
        self.originals = nn.ModuleList()  # of the tensors that an adapter trains copies of
        self.experts = [module for module in self.modules() if isinstance(module, Experts)]
        columns = pairwise([0, *accumulate(layer.router.top_k for layer in self.experts)])
        for layer, (first, end) in zip(self.experts, columns, strict=True):
            layer.columns = slice(first, end)
        self.tp, self.placement = ALONE, ON_HOST
        self.vocabulary = Cut(1, 0, config.vocab_size, config.vocab_size)  # this rank's logits

    def split(self, tp: Group) -> None:
        """Shards the model for tensor parallelism. The model must still be on the meta device."""
        split_layers(self.layers, tp)
        rows = tp.cut(self.config.vocab_size)
        self.tp, self.vocabulary = tp, replace(rows, dim=1)
        self.embedding.split(tp, rows)
        if self.head:
            self.head.split_outputs(tp, rows)

    def place(self, placement: Placement) -> Self:
        """Sets the device and dtype that a model still on the meta device will compute with."""
        widens = dispatch.kernels_for(placement.device.type).widens_bf16
        self.placement = replace(placement, widens=widens)
        towers = set(self.vision.parameters()) if self.vision else set()
        for parameter in self.parameters():
            if parameter.ndim > 1 and parameter not in towers:
                parameter.data = parameter.data.to(placement.dtype)
        return self

    @property
    def can_replay(self) -> bool:
        return all(mixer.can_replay for mixer in mixers(self))

    def allocate(self) -> Self:
        """Moves the model from the meta device to uninitialised memory on its own device."""
        vision, self.vision = self.vision, None
        self.to_empty(device=self.placement.device)
        if vision:
            vision.rebuild()
            vision.to(self.placement.device)
        self.vision = vision
        return self

    def swap_head_for_score(self) -> None:
        """Replaces the LM head with one score per token, as a critic or a reward model needs."""
        self.head = None
        self.score = Linear(self.config.hidden_size, 1).to(self.embedding.weight.device)

    def untie_head(self) -> None:
        """Gives a tied model a head of its own, whose weight is still the embeddings'."""
        if self.head is None:
            with torch.device("meta"):
                self.head = Linear(self.config.hidden_size, self.config.vocab_size)
            if self.tp.size > 1:
                self.head.split_outputs(self.tp, replace(self.vocabulary, dim=0))
            self.head.weight = self.embedding.weight

    def forward(
        self,
        forest: Forest,
        cache: Cache | None = None,
        *,
        recompute: bool = False,
        offload: bool = False,
    ) -> Tensor:
        """Returns hidden states [tokens, hidden]. `recompute` checkpoints each layer, and with
        `offload` each layer's input then waits for the backward pass in the host's memory."""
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
        x = self.embedding(forest.tokens).to(self.placement.activation_dtype)
        if adapter := active(self.adapters, "embedding"):
            x = adapter.adapt_embeddings(x, forest.tokens)
        x = x if scale is None else x * scale
        return self.vision.fill_in(x, forest) if self.vision else x

    def layer_inputs(self, embeddings: Tensor, forest: Forest) -> Iterable[tuple[Any, ...]]:
        """Returns each layer's extra forward arguments, for a family whose layers take any."""
        return repeat(())

    def logits(self, hidden: Tensor) -> Tensor:
        """Projects `hidden` [rows, hidden] to logits [rows, this rank's share of the vocabulary].
        Callers pass only the rows whose logits they read."""
        x, cap = self.tp.fan_out(hidden), self.config.logit_cap
        if not (adapter := active(self.adapters, "head")):
            return ops.head_logits(x, self.head_weight, cap)
        logits = ops.head_logits(x, self.head_weight, None)
        logits = adapter.adapt_logits(logits, x, self.tp, self.vocabulary)
        return logits if cap is None else (logits / cap).tanh() * cap

    @property
    def head_weight(self) -> Tensor:
        return (self.head or self.embedding).weight

    def whole_logits(self, logits: Tensor) -> Tensor:
        """Gathers every rank's `logits` into [rows, vocab]. The result has no gradient."""
        return (
            self.tp.added(logits.detach(), self.vocabulary) if self.tp.size > 1 else logits.detach()
        )

    def check_row(self, row: TrainSequence) -> None:
        for start, end in row.spans:
            self.check_tokens(row.tokens[start:end])

    def check_tokens(self, tokens: Sequence[int]) -> None:
        """Raises if `tokens` is too long or has an id outside the vocabulary. Kernels index by id
        unchecked, so every id from outside must pass through here first."""
        if len(tokens) > self.config.context_len:
            raise ArenoError(
                f"A sequence has {len(tokens)} tokens; the model takes {self.config.context_len}."
            )
        for token in ids_of(tokens):
            if not 0 <= token < self.config.vocab_size:
                if token < 0 and self.vision:
                    raise ArenoError(
                        "An image's tokens lost their image. Store them with pickle, not as JSON."
                    )
                raise ArenoError(
                    f"Token id {token} is outside this model's vocabulary of "
                    f"{self.config.vocab_size}. Use the checkpoint's own tokenizer."
                )
