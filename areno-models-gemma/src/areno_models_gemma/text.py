"""Builds Gemma 4's language model."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoConfig

from areno.plugin import (
    DENSE_WEIGHT_NAMES,
    ArenoError,
    Cache,
    Decoder,
    DecoderConfig,
    Embedding,
    Experts,
    Forest,
    GatedMLP,
    Group,
    Linear,
    ModelAdapter,
    Place,
    RMSNorm,
    Rotary,
    Router,
    Vision,
    activate,
    geglu,
)
from areno_models_gemma.attention import GemmaAttention, Lent

# A module that is not listed here already has the name that the checkpoint uses.
WEIGHT_NAMES = {
    **DENSE_WEIGHT_NAMES,
    "layers.{}": "model.layers.{}",
    "layers.{}.experts.router": "model.layers.{}.router",
    "layers.{}.experts.router.weight": "model.layers.{}.router.proj.weight",
    "per_layer.embedding": "model.embed_tokens_per_layer",
    "per_layer.projection": "model.per_layer_model_projection",
    "per_layer.norm": "model.per_layer_projection_norm",
}


class GemmaRouter(Router):
    is_batch_invariant = True

    def __init__(self, hf: Any) -> None:
        super().__init__(hf.hidden_size, hf.num_experts, hf.top_k_experts)
        self.norm = RMSNorm(hf.hidden_size, hf.rms_norm_eps, weighted=False)
        self.scale = nn.Parameter(torch.empty(hf.hidden_size))
        self.per_expert_scale = nn.Parameter(torch.empty(hf.num_experts))

    def scores(self, x: Tensor) -> Tensor:
        return super().scores(self.norm(x) * (self.scale * len(self.scale) ** -0.5).to(x.dtype))

    def weigh(self, scores: Tensor, chosen: Tensor) -> Tensor:
        return super().weigh(scores, chosen) * self.per_expert_scale[chosen]


class GemmaBlock(nn.Module):
    is_batch_invariant = True
    layer_scalar: Tensor

    def __init__(self, hf: Any, config: DecoderConfig, layer: int, rotary: Rotary) -> None:
        super().__init__()
        size, norm = hf.hidden_size, config.norm
        self.mixer = GemmaAttention(hf, layer, rotary)
        is_wide = hf.use_double_wide_mlp and hf.kv_sharing_modes[layer] == "reuse"
        self.mlp = GatedMLP(size, hf.intermediate_size * (1 + is_wide), gate=geglu)
        self.input_layernorm, self.post_attention_layernorm = norm(), norm()
        self.pre_feedforward_layernorm, self.post_feedforward_layernorm = norm(), norm()
        self.register_buffer("layer_scalar", torch.empty(1))
        self.experts = None
        if hf.enable_moe_block:
            self.experts = Experts(GemmaRouter(hf), hf.moe_intermediate_size, geglu)
            self.pre_feedforward_layernorm_2 = norm()
            self.post_feedforward_layernorm_1, self.post_feedforward_layernorm_2 = norm(), norm()
        if width := hf.hidden_size_per_layer_input:
            self.per_layer_input_gate = Linear(size, width)
            self.per_layer_projection = Linear(width, size)
            self.post_per_layer_input_norm = norm()

    def forward(
        self, x: Tensor, forest: Forest, cache: Cache | None, lent: Lent, own_input: Tensor | None
    ) -> Tensor:
        x = x + self.post_attention_layernorm(
            self.mixer(self.input_layernorm(x), forest, cache, lent)
        )
        y = self.mlp(self.pre_feedforward_layernorm(x))
        if self.experts:  # the experts run beside the dense MLP, not in its place
            routed = self.experts(self.pre_feedforward_layernorm_2(x), forest, cache, routed_by=x)
            y = self.post_feedforward_layernorm_1(y) + self.post_feedforward_layernorm_2(routed)
        x = x + self.post_feedforward_layernorm(y)
        if own_input is not None:
            gated = activate(self.per_layer_input_gate(x), "gelu_tanh") * own_input
            x = x + self.post_per_layer_input_norm(self.per_layer_projection(gated))
        return x * self.layer_scalar.to(x.dtype)


class PerLayerInputs(nn.Module):
    """`PerLayerInputs` computes Gemma's per-layer embeddings: one extra input for each layer."""

    def __init__(self, hf: Any) -> None:
        super().__init__()
        self._width, self._pad = hf.hidden_size_per_layer_input, hf.pad_token_id
        self.embedding = Embedding(
            hf.vocab_size_per_layer_input, hf.num_hidden_layers * self._width
        )
        self.projection = Linear(hf.hidden_size, hf.num_hidden_layers * self._width)
        self.norm = RMSNorm(self._width, hf.rms_norm_eps)

    def forward(self, x: Tensor, forest: Forest) -> Tensor:
        """Returns the inputs [tokens, layers, width]. Image tokens are looked up as padding."""
        tokens = forest.tokens
        if places := forest.image_places:
            tokens = tokens.index_fill(0, forest.upload(places), self._pad)
        looked_up = self.embedding(tokens).to(x.dtype) * self._width**0.5
        projected = self.projection(x) * x.shape[1] ** -0.5
        shape = len(x), -1, self._width
        return (self.norm(projected.view(shape)) + looked_up.view(shape)) * 2**-0.5


class GemmaDecoder(Decoder):
    def __init__(self, hf: Any, tied_head: bool, vision: Vision | None = None) -> None:
        if hf.hidden_activation != "gelu_pytorch_tanh" or hf.use_bidirectional_attention == "all":
            raise ArenoError("Only causal Gemma 4 models with tanh GELU are supported.")
        if hf.hidden_size_per_layer_input and hf.vocab_size_per_layer_input < hf.vocab_size:
            raise ArenoError(
                "vocab_size_per_layer_input must cover the vocabulary, so no token can be added. "
                "Train one of the tokenizer's unused tokens instead."
            )
        sizes = hf.vocab_size, hf.hidden_size, hf.rms_norm_eps, hf.max_position_embeddings
        config = DecoderConfig(*sizes, tied_head, logit_cap=hf.final_logit_softcapping)
        rotaries = {
            kind: Rotary(hf.per_layer_config[layer].head_dim, hf.rope_parameters[kind])
            for layer, kind in enumerate(hf.layer_types)
        }
        blocks = (
            GemmaBlock(hf, config, i, rotaries[kind]) for i, kind in enumerate(hf.layer_types)
        )
        super().__init__(config, blocks, vision)
        self.per_layer = PerLayerInputs(hf) if hf.hidden_size_per_layer_input else None

    def split(self, tp: Group) -> None:
        super().split(tp)
        if self.per_layer:
            self.per_layer.embedding.split(tp, tp.cut(len(self.per_layer.embedding.weight)))

    def embed(self, forest: Forest, scale: float | None = None) -> Tensor:
        return super().embed(forest, self.config.hidden_size**0.5)

    def layer_inputs(self, embeddings: Tensor, forest: Forest) -> Iterable[tuple[Any, ...]]:
        lent: Lent = {}
        own = (
            self.per_layer(embeddings, forest).unbind(1)
            if self.per_layer
            else [None] * len(self.layers)
        )
        return [(lent, each) for each in own]


class Gemma4(ModelAdapter):
    weight_names = WEIGHT_NAMES

    def build(self, config: dict[str, Any]) -> Decoder:
        hf = AutoConfig.for_model(**config).get_text_config()
        return GemmaDecoder(hf, hf.tie_word_embeddings)

    def locate(self, stored_name: str) -> Place:
        return super().locate(stored_name.replace("model.language_model.", "model."))


GEMMA4 = Gemma4()
