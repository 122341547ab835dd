"""`Model`: what the engine, the learner and checkpoints need of any architecture.

A model is embeddings, a stack of layers and a head. A subclass gives the forward pass over a
forest, which serves prefill, decode and training alike. The rest of AReno finds a model's parts by
their type: `Linear`, `ExpertBank` and `Mixer`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from areno import ops
from areno.base.errors import ArenoError
from areno.batch.forest import Forest
from areno.batch.sequences import TrainSequence
from areno.batch.tokens import about_images, ids_of
from areno.distributed.group import ALONE, Cut, Group
from areno.hardware.device import ON_HOST, Placement, upload
from areno.nn.cache import Cache, mixers
from areno.nn.experts import ExpertBank
from areno.nn.layers import Embedding, Linear, RMSNorm
from areno.nn.lora import Adapters, active
from areno.nn.sharding import split_layers
from areno.nn.weight_sharding import WeightSharding
from areno.ops import dispatch
from areno.ops.quantized import IntegerMatrix, Matrix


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


class Model(nn.Module, ABC):
    logit_scale = 1.0
    # A copy of a frozen head, for its products. It is no submodule, as no checkpoint has it.
    integer_head: IntegerMatrix | None = None
    # While the model serves several adapters at once, this numbers each row's in the present call.
    row_adapters: Tensor | None = None

    def __init__(
        self, config: DecoderConfig, layers: Iterable[nn.Module], vision: Any = None
    ) -> None:
        super().__init__()
        self.config = config
        # The model does not run these tensors of the checkpoint, but its exports must include them.
        self.unused_tensors: dict[str, Tensor] = {}
        self.embedding = Embedding(config.vocab_size, config.hidden_size)
        self.layers = nn.ModuleList(layers)
        self.head = None if config.tied_head else Linear(config.hidden_size, config.vocab_size)
        self.score: Linear | None = None
        self.vision = vision  # a `Vision`, if the model takes images
        self.places: dict[str, Any] = {}  # the checkpoint's tensor layout, which exports restore
        self.weight_format: Any = None  # the `WeightFormat` of its quantized matrices, if any
        self.adapters: Adapters | None = None  # those of the embeddings and of the head
        self.originals = nn.ModuleList()  # of the tensors that an adapter trains copies of
        self.experts = [module for module in mixers(self) if isinstance(module, ExpertBank)]
        columns = pairwise([0, *accumulate(layer.top_k for layer in self.experts)])
        for layer, (first, end) in zip(self.experts, columns, strict=True):
            layer.columns = slice(first, end)
        self.tp, self.cp, self.placement = ALONE, ALONE, ON_HOST
        self.weight_sharding = WeightSharding()
        self.vocabulary = Cut(1, 0, config.vocab_size, config.vocab_size)  # this rank's logits

    def split(self, tp: Group) -> None:
        """Shards the model for tensor parallelism. The model must still be on the meta device."""
        split_layers(self.layers, tp)
        rows = tp.cut(self.config.vocab_size)
        self.tp, self.vocabulary = tp, replace(rows, dim=1)
        self.embedding.split(tp, rows)
        if self.head:
            self.head.split_outputs(tp, rows)

    def share_tokens(self, cp: Group) -> None:
        """Makes training divide each forest's tokens among the ranks of `cp`."""
        for mixer in mixers(self) if cp.size > 1 else ():
            if mixer.cached_shapes and not mixer.shares_tokens:
                raise ArenoError(f"{type(mixer).__name__} cannot share tokens. Drop --cp-size.")
        self.cp = cp

    def place(self, placement: Placement) -> Self:
        """Sets the device and dtype that a model still on the meta device will compute with."""
        widens = dispatch.kernels_for(placement.device.type).widens_bf16
        self.placement = replace(placement, widens=widens)
        for matrix in self.matrices():
            matrix.data = matrix.data.to(placement.dtype)
        return self

    def matrices(self) -> list[nn.Parameter]:
        """Returns the parameters that take the placement's dtype. The others stay in fp32."""
        towers = set(self.vision.parameters()) if self.vision else set()
        return [each for each in self.parameters() if each.ndim > 1 and each not in towers]

    def verify(self) -> None:
        """Raises if the model, whose weights are now loaded, finds that it computes wrongly."""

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

    @abstractmethod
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

    def choose_adapters(self, chosen: Tensor | Iterable[int]) -> None:
        if self.row_adapters is not None:
            device = self.placement.device
            self.row_adapters = chosen if isinstance(chosen, Tensor) else upload([*chosen], device)

    def look_up(self, tokens: Tensor) -> Tensor:
        x = self.embedding(tokens).to(self.placement.activation_dtype)
        adapter = active(self.adapters, "embedding")
        return adapter.adapt_embeddings(x, tokens) if adapter else x

    def logits(self, hidden: Tensor) -> Tensor:
        """Projects `hidden` [rows, hidden] to logits [rows, this rank's share of the vocabulary].
        Callers pass only the rows whose logits they read."""
        x, cap = self.tp.fan_out(self.scaled(hidden)), self.config.logit_cap
        weight: Matrix = self.head_weight
        if self.integer_head is not None and self.integer_head.made_from is weight:
            weight = self.integer_head  # no adapter has put a trained head in its place
        if self.has_plain_head:
            return ops.head_logits(x, weight, cap)
        logits = ops.head_logits(x, weight, None)
        if adapter := active(self.adapters, "head"):
            logits = adapter.adapt_logits(logits, x, self.tp, self.vocabulary)
        return self.finish_logits(logits, self.head.bias if self.head else None)

    def scaled(self, x: Tensor) -> Tensor:
        """Applies the logits' scale to the head's input or bias, which are far smaller."""
        return x if self.logit_scale == 1 else x * self.logit_scale

    def finish_logits(self, products: Tensor, bias: Tensor | None) -> Tensor:
        logits = products if bias is None else products + self.scaled(bias)
        return logits if (cap := self.config.logit_cap) is None else (logits / cap).tanh() * cap

    @property
    def has_plain_head(self) -> bool:
        """Returns whether the logits are one matrix product, with at most a soft cap after it."""
        has_bias = self.head is not None and self.head.bias is not None
        return not (has_bias or active(self.adapters, "head"))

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
                + about_images(tokens)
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
