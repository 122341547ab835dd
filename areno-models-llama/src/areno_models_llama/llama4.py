"""Llama 4's language model. Most layers have RoPE and attend within a chunk of the text. The others
have no positions, and attend to all of it. A vision tower is carried along, and not run."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AutoConfig

from areno.plugin import (
    DENSE_WEIGHT_NAMES,
    Attention,
    Block,
    Cache,
    Decoder,
    DecoderConfig,
    Experts,
    Forest,
    GatedMLP,
    Group,
    ModelAdapter,
    Place,
    RMSNorm,
    Rotary,
    Router,
    SparseMLP,
    WeightNames,
    activate,
    attend,
    linear,
    renamed,
    require_silu,
)

_MLP = "model.layers.{}.feed_forward"
_WEIGHT_NAMES: WeightNames = {
    **DENSE_WEIGHT_NAMES,
    **{
        f"layers.{{}}.mlp{ours}.{part}": names
        for ours, theirs in (("", _MLP), (".shared", f"{_MLP}.shared_expert"))
        for part, names in (
            ("gate_up", (f"{theirs}.gate_proj", f"{theirs}.up_proj")),
            ("down", f"{theirs}.down_proj"),
        )
    },
    "layers.{}.mlp.routed": f"{_MLP}.experts",
    "layers.{}.mlp.routed.router": f"{_MLP}.router",
}
_CHUNK_CHANNELS = 8  # two are used, and GPU kernels want a multiple of 8
_HIDING_SCORE = -60_000  # fp16 holds it


class Llama4Attention(Attention):
    """A chunk's mask is a sliding window of its size, less the keys of the chunk before. Those are
    hidden by extra channels, whose product is 0 within a chunk, and very low between neighbours."""

    is_batch_invariant = True

    def __init__(self, hf: Any, layer: int, rotary: Rotary) -> None:
        has_rope, bias = hf.no_rope_layers[layer], hf.attention_bias
        chunk = hf.attention_chunk_size if hf.layer_types[layer] == "chunked_attention" else None
        heads = hf.hidden_size, hf.num_attention_heads, hf.num_key_value_heads, hf.head_dim
        turns = rotary if has_rope else None
        super().__init__(*heads, turns, qkv_bias=bias, out_bias=bias, window=chunk)
        if has_rope and hf.use_qk_norm:
            self.q_norm = self.k_norm = RMSNorm(hf.head_dim, hf.rms_norm_eps, weighted=False)
        is_tuned = hf.attn_temperature_tuning and not has_rope
        self._sharpening = (hf.floor_scale, hf.attn_scale) if is_tuned else None
        self._widen_cache()

    def split(self, tp: Group) -> None:
        super().split(tp)
        self._widen_cache()

    def _widen_cache(self) -> None:
        width = self.head_dim + _CHUNK_CHANNELS * bool(self.window)
        self.cached_shapes = ((self.cached_shapes[0][0], width),) * 2

    def forward(self, x: Tensor, forest: Forest, cache: Cache | None) -> Tensor:
        parts = self.qkv(x).split(self.qkv.out_sizes, 1)
        q, k, v = (each.unflatten(1, (-1, self.head_dim)) for each in parts)
        if self.rotary:  # its pairs are neighbours. Moving them into halves changes no score
            q, k = (self.rotary(torch.cat([t[..., ::2], t[..., 1::2]], 2), forest) for t in (q, k))
        q, k, positions = self.q_norm(q), self.k_norm(k), forest.positions[:, None, None]
        if self._sharpening:
            period, strength = self._sharpening
            q = (q * (1 + strength * ((positions + 1) // period).float().log1p())).to(x.dtype)
        if self.window:
            is_odd = (positions // self.window % 2).to(x.dtype)
            parity = F.pad(torch.cat([is_odd, 1 - is_odd], 2), (0, _CHUNK_CHANNELS - 2))
            other = F.pad(torch.cat([1 - is_odd, is_odd], 2), (0, _CHUNK_CHANNELS - 2))
            q = torch.cat([q, (_HIDING_SCORE * other).expand(-1, q.shape[1], -1)], 2)
            k, v = (torch.cat([t, parity.expand(-1, t.shape[1], -1)], 2) for t in (k, v))
        if cache is not None:
            k, v = cache.write(self, forest, k, v)
        mixed = attend(q, k, v, forest, self.head_dim**-0.5, self.window)
        return self.out(mixed[..., : self.head_dim].flatten(1))


class SigmoidRouter(Router):
    is_batch_invariant = True

    def scores(self, x: Tensor) -> Tensor:
        return activate(linear(x, self.weight).float(), "sigmoid")


class InputWeightedExperts(Experts):
    """The router's weight scales an expert's input, and not its output."""

    is_batch_invariant = True

    def mix(self, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        mix, choices = super().mix, zip(chosen.split(1, 1), weights.split(1, 1), strict=True)
        first, *others = (mix((x * w).to(x.dtype), own, torch.ones_like(w)) for own, w in choices)
        return sum(others, first)


class Llama4(ModelAdapter):
    weight_names = _WEIGHT_NAMES
    peft_swaps_experts = True

    def build(self, config: dict[str, Any]) -> Decoder:
        hf = AutoConfig.for_model(**config).get_text_config()
        require_silu(hf.hidden_act)
        sizes = hf.vocab_size, hf.hidden_size, hf.rms_norm_eps, hf.max_position_embeddings
        shape, size = DecoderConfig(*sizes, hf.tie_word_embeddings), hf.hidden_size
        rotary = Rotary(hf.head_dim, hf.rope_parameters)

        def mlp(layer: int) -> nn.Module:
            if layer not in hf.moe_layers:
                return GatedMLP(size, hf.intermediate_size_mlp)
            router = SigmoidRouter(size, hf.num_local_experts, hf.num_experts_per_tok, False)
            routed = InputWeightedExperts(router, hf.intermediate_size)
            return SparseMLP(routed, GatedMLP(size, hf.intermediate_size))

        layers = range(hf.num_hidden_layers)
        blocks = (Block(shape, Llama4Attention(hf, n, rotary), mlp(n)) for n in layers)
        return Decoder(shape, blocks)

    def locate(self, stored_name: str) -> Place:
        is_stacked = stored_name.endswith((".experts.gate_up_proj", ".experts.down_proj"))
        return Place(stored_name, is_transposed=True) if is_stacked else super().locate(stored_name)


class Llama4WithTower(Llama4):
    weight_names = renamed(_WEIGHT_NAMES, "", "language_model.")


LLAMA4, LLAMA4_WITH_TOWER = Llama4(), Llama4WithTower()
