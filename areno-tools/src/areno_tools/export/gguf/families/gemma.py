"""Gemma 2, 3 and 4."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, ClassVar

import gguf
import torch
from torch import Tensor

from areno_tools.export.gguf import renderers
from areno_tools.export.gguf.family import Family, NamedTensors
from areno_tools.export.gguf.tokenizer_kinds import TokenizerKind

_NEVER_TURNS = 1e30  # a divisor that leaves nothing of a RoPE frequency


class _Gemma(Family):
    activation: ClassVar = "gelu_pytorch_tanh"

    @property
    def context_length(self) -> int:
        return self.hf.max_position_embeddings

    @property
    def rope(self) -> dict[str, Any]:
        return self.hf.rope_parameters.get("full_attention", self.hf.rope_parameters)

    @property
    def sliding_rope(self) -> dict[str, Any]:
        return self.hf.rope_parameters.get("sliding_attention", self.rope)

    @property
    def slides(self) -> list[bool]:
        return [kind == "sliding_attention" for kind in self.hf.layer_types]

    def unsupported(self) -> Iterator[str]:
        yield from super().unsupported()
        if self.hf.use_bidirectional_attention in (True, "all"):
            yield "bidirectional attention"
        if self.sliding_rope["rope_type"] != "default":
            yield "RoPE scaling in sliding layers"

    def describe(self, writer: gguf.GGUFWriter) -> None:
        super().describe(writer)
        writer.add_sliding_window(self.hf.sliding_window)
        writer.add_rope_freq_base_swa(self.sliding_rope["rope_theta"])
        writer.add_final_logit_softcapping(self.hf.final_logit_softcapping or 0)


class _BeforeGemma4(_Gemma):
    attention_interval: ClassVar[int]
    layers_of_27b: ClassVar[int]
    last_query_weight: ClassVar[str]

    def unsupported(self) -> Iterator[str]:
        yield from super().unsupported()
        interval = self.attention_interval
        if any(slides == (n % interval == 0) for n, slides in enumerate(self.slides, 1)):
            yield f"layer_types other than full attention in one layer of {interval}"

    def converted(self, name: str, tensor: Tensor) -> NamedTensors:
        hf = self.hf
        if name.endswith("norm.weight"):  # stored as an offset from 1
            tensor = tensor.float() + 1
        if name.endswith(self.last_query_weight):
            # GGUF has no key for the attention scale. llama.cpp guesses it from the model's depth.
            is_27b = hf.num_hidden_layers == self.layers_of_27b
            guessed = hf.hidden_size // hf.num_attention_heads if is_27b else self.head_dim
            tensor = tensor.float() * (guessed / hf.query_pre_attn_scalar) ** 0.5
        yield name, tensor


class Gemma2(_BeforeGemma4):
    architectures = ("Gemma2ForCausalLM",)
    model_types = ("gemma2",)
    arch = gguf.MODEL_ARCH.GEMMA2
    attention_interval, layers_of_27b, last_query_weight = 2, 46, "q_proj.weight"

    def unsupported(self) -> Iterator[str]:
        yield from super().unsupported()
        if not (self.hf.attn_logit_softcapping and self.hf.final_logit_softcapping):
            yield "soft caps turned off"
        if not self.hf.tie_word_embeddings:
            yield "an untied head"

    def describe(self, writer: gguf.GGUFWriter) -> None:
        super().describe(writer)
        writer.add_attn_logit_softcapping(self.hf.attn_logit_softcapping)


class Gemma3(_BeforeGemma4):
    architectures = ("Gemma3ForCausalLM", "Gemma3ForConditionalGeneration")
    model_types = ("gemma3_text",)
    arch = gguf.MODEL_ARCH.GEMMA3
    rope_types = ("default", "linear")
    attention_interval, layers_of_27b, last_query_weight = 6, 62, "q_norm.weight"

    def unsupported(self) -> Iterator[str]:
        yield from super().unsupported()
        if self.hf.attn_logit_softcapping:
            yield "attn_logit_softcapping"

    def describe(self, writer: gguf.GGUFWriter) -> None:
        super().describe(writer)
        writer.add_float32(
            "gemma3.rope.local.freq_base", self.sliding_rope["rope_theta"]
        )  # Ollama's
        if self.rope["rope_type"] == "linear":
            writer.add_rope_scaling_type(gguf.RopeScalingType.LINEAR)
            writer.add_rope_scaling_factor(self.rope["factor"])


class Gemma4(_Gemma):
    architectures = ("Gemma4ForCausalLM", "Gemma4ForConditionalGeneration")
    model_types = ("gemma4_text",)
    arch = gguf.MODEL_ARCH.GEMMA4
    renderers = (renderers.GEMMA4_SMALL, renderers.GEMMA4_LARGE)
    is_always_rendered: ClassVar = True
    rope_types = ("proportional",)
    names: ClassVar = {
        "layer_scalar": "layer_output_scale.weight",
        "router.scale": "ffn_gate_inp.scale",
        "router.per_expert_scale": "ffn_down_exps.scale",
        "experts.gate_proj.weight": "ffn_gate_exps.weight",
        "experts.up_proj.weight": "ffn_up_exps.weight",
        "experts.down_proj.weight": "ffn_down_exps.weight",
    }

    @property
    def _layers(self) -> list[Any]:
        return [self.hf.per_layer_config[layer] for layer in range(self.hf.num_hidden_layers)]

    @property
    def _layers_with_kv(self) -> int:
        return self.hf.num_hidden_layers - self.hf.num_kv_shared_layers

    @property
    def head_dim(self) -> int:
        return self._layers[-1].head_dim  # the last layer always has full attention

    @property
    def kv_heads(self) -> list[int]:
        return [layer.num_key_value_heads for layer in self._layers]

    @property
    def mlp_width(self) -> list[int]:
        hf, width = self.hf, self.hf.intermediate_size
        last = 2 * width if hf.use_double_wide_mlp else width
        return [width] * self._layers_with_kv + [last] * hf.num_kv_shared_layers

    def unsupported(self) -> Iterator[str]:
        yield from super().unsupported()
        hf = self.hf
        if hf.num_kv_shared_layers and self.slides[: self._layers_with_kv][-2:] != [True, False]:
            yield "shared keys that do not come from a sliding layer and the full one after it"
        if hf.hidden_size_per_layer_input and hf.vocab_size_per_layer_input != hf.vocab_size:
            yield "per-layer embeddings that lack some tokens"
        if self.rope.get("factor", 1) != 1:
            yield "a RoPE factor"

    def describe(self, writer: gguf.GGUFWriter) -> None:
        super().describe(writer)
        hf, sliding_head_dim = self.hf, self._layers[self.slides.index(any(self.slides))].head_dim
        writer.add_sliding_window_pattern(self.slides)
        writer.add_key_length_swa(sliding_head_dim)
        writer.add_value_length_swa(sliding_head_dim)
        writer.add_rope_dimension_count_swa(sliding_head_dim)
        writer.add_shared_kv_layers(hf.num_kv_shared_layers)
        writer.add_embedding_length_per_layer_input(hf.hidden_size_per_layer_input or 0)
        if hf.enable_moe_block:
            writer.add_expert_count(hf.num_experts)
            writer.add_expert_used_count(hf.top_k_experts)
            writer.add_expert_feed_forward_length(hf.moe_intermediate_size)

    def own_tokenizer(self, kind: TokenizerKind) -> TokenizerKind:
        is_published = kind.model == "llama" and not kind.adds_space
        return replace(kind, model="gemma4", pre_tokenizer="gemma4") if is_published else kind

    def computed_tensors(self) -> NamedTensors:
        turning = int(self.rope.get("partial_rotary_factor", 1) * self.head_dim // 2)
        pairs = torch.arange(self.head_dim // 2)
        yield "rope_freqs.weight", torch.where(pairs < turning, 1.0, _NEVER_TURNS)
