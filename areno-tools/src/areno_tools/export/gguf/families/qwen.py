"""Qwen2, Qwen3 and Qwen3.5, dense and with experts."""

from collections.abc import Iterator
from dataclasses import replace
from typing import ClassVar

import gguf
import torch
from torch import Tensor

from areno_tools.export.gguf import renderers
from areno_tools.export.gguf.family import Family, NamedTensors
from areno_tools.export.gguf.tokenizer_kinds import TokenizerKind, cuts_at_marks


class _Qwen(Family):
    def own_tokenizer(self, kind: TokenizerKind) -> TokenizerKind:
        if kind.pre_tokenizer == "qwen2":
            return kind
        difference = "Ollama splits text for every Qwen model as Qwen2 does, and not as this one."
        if kind.pre_tokenizer == "qwen35":
            difference = cuts_at_marks("Ollama")
        return replace(kind, differences=(*kind.differences, difference))


class Qwen2(_Qwen):
    architectures = ("Qwen2ForCausalLM",)
    model_types = ("qwen2",)
    arch = gguf.MODEL_ARCH.QWEN2
    has_biases: ClassVar = True


class Qwen3(_Qwen):
    architectures = ("Qwen3ForCausalLM",)
    model_types = ("qwen3",)
    arch = gguf.MODEL_ARCH.QWEN3


class _Experts(_Qwen):
    def describe(self, writer: gguf.GGUFWriter) -> None:
        super().describe(writer)
        writer.add_expert_count(self.hf.num_experts)
        writer.add_expert_used_count(self.hf.num_experts_per_tok)
        writer.add_expert_feed_forward_length(self.hf.moe_intermediate_size)


class Qwen3Moe(_Experts):
    architectures = ("Qwen3MoeForCausalLM",)
    model_types = ("qwen3_moe",)
    arch = gguf.MODEL_ARCH.QWEN3MOE
    renderers = (renderers.QWEN3_CODER,)

    def unsupported(self) -> Iterator[str]:
        yield from super().unsupported()
        if self.hf.mlp_only_layers or self.hf.decoder_sparse_step != 1:
            yield "layers without experts"
        if not self.hf.norm_topk_prob:
            yield "norm_topk_prob turned off"


class Qwen35(_Qwen):
    architectures = ("Qwen3_5ForCausalLM", "Qwen3_5ForConditionalGeneration")
    model_types = ("qwen3_5_text",)
    arch = gguf.MODEL_ARCH.QWEN35
    renderers = (renderers.QWEN35,)
    names: ClassVar = {
        "post_attention_layernorm.weight": "post_attention_norm.weight",
        "linear_attn.dt_bias": "ssm_dt.bias",
    }

    @property
    def rope_dim(self) -> int:
        return int(self.head_dim * self.rope.get("partial_rotary_factor", 1))

    @property
    def _attention_interval(self) -> int:
        return [*self.hf.layer_types, "full_attention"].index("full_attention") + 1

    def unsupported(self) -> Iterator[str]:
        yield from super().unsupported()
        hf, interval = self.hf, self._attention_interval
        attends = [n for n, kind in enumerate(hf.layer_types, 1) if kind == "full_attention"]
        if not attends or attends != [*range(interval, hf.num_hidden_layers + 1, interval)]:
            yield "layer_types without full attention at a fixed interval"
        if hf.linear_key_head_dim != hf.linear_value_head_dim:
            yield "a linear_value_head_dim other than linear_key_head_dim"

    def describe(self, writer: gguf.GGUFWriter) -> None:
        super().describe(writer)
        hf = self.hf
        writer.add_full_attention_interval(self._attention_interval)
        writer.add_rope_dimension_sections([*self.rope.get("mrope_section", (11, 11, 10)), 0])
        writer.add_ssm_conv_kernel(hf.linear_conv_kernel_dim)
        writer.add_ssm_state_size(hf.linear_key_head_dim)
        writer.add_ssm_group_count(hf.linear_num_key_heads)
        writer.add_ssm_time_step_rank(hf.linear_num_value_heads)
        writer.add_ssm_inner_size(hf.linear_num_value_heads * hf.linear_value_head_dim)

    def converted(self, name: str, tensor: Tensor) -> NamedTensors:
        match name.removesuffix(".weight").partition(".linear_attn.")[2]:
            case "in_proj_qkv" | "conv1d":
                start = 2 * self.hf.linear_num_key_heads * self.hf.linear_key_head_dim
                tensor = torch.cat([tensor[:start], self._tiled(tensor[start:])]).flatten(1)
            case "in_proj_z" | "in_proj_a" | "in_proj_b" | "dt_bias":
                tensor = self._tiled(tensor)
            case "A_log":
                tensor = -self._tiled(tensor).float().exp()
            case "out_proj":
                tensor = self._tiled(tensor.T).T
            case "" if name.endswith("norm.weight"):  # stored as an offset from 1
                tensor = tensor.float() + 1
            case "" if name.endswith("shared_expert_gate.weight"):
                tensor = tensor.flatten()
        yield name, tensor

    def _tiled(self, rows: Tensor) -> Tensor:
        """Reorders the value heads. Those that share a key head are adjacent in `transformers`,
        while llama.cpp cycles through the key heads."""
        keys, values = self.hf.linear_num_key_heads, self.hf.linear_num_value_heads
        return rows.unflatten(0, (keys, values // keys, -1)).transpose(0, 1).flatten(0, 2)


class Qwen35Moe(_Experts, Qwen35):
    architectures = ("Qwen3_5MoeForCausalLM", "Qwen3_5MoeForConditionalGeneration")
    model_types = ("qwen3_5_moe_text",)
    arch = gguf.MODEL_ARCH.QWEN35MOE

    @property
    def mlp_width(self) -> int:
        return self.hf.shared_expert_intermediate_size

    def describe(self, writer: gguf.GGUFWriter) -> None:
        super().describe(writer)
        writer.add_expert_shared_feed_forward_length(self.mlp_width)
