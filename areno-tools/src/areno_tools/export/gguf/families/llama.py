"""Llama, and the families that differ from it only in their positions: Mistral and SmolLM3."""

import math
import re
from collections.abc import Iterator
from typing import ClassVar

import gguf
import torch
from torch import Tensor

from areno_tools.export.gguf.family import Family, NamedTensors


class InterleavedRope(Family):
    """In llama.cpp, these families' RoPE turns neighbouring channels, and not a head's halves."""

    def converted(self, name: str, tensor: Tensor) -> NamedTensors:
        if re.search(r"\.[qk]_proj\.", name):
            tensor = tensor.unflatten(0, (-1, 2, self.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        yield name, tensor


class Llama(InterleavedRope):
    architectures = ("LlamaForCausalLM",)
    model_types = ("llama",)
    arch = gguf.MODEL_ARCH.LLAMA
    rope_types = ("default", "llama3")
    has_biases: ClassVar = True

    def computed_tensors(self) -> NamedTensors:
        if (rope := self.rope)["rope_type"] == "llama3":
            frequencies = rope["rope_theta"] ** -(torch.arange(0, self.head_dim, 2) / self.head_dim)
            turns = rope["original_max_position_embeddings"] * frequencies / math.tau
            low, high = rope["low_freq_factor"], rope["high_freq_factor"]
            unchanged = ((turns - low) / (high - low)).clamp(0, 1)
            yield "rope_freqs.weight", 1 / (unchanged + (1 - unchanged) / rope["factor"])


class Mistral(InterleavedRope):
    architectures = (
        "MistralForCausalLM",
        "MinistralForCausalLM",
        "Mistral3ForConditionalGeneration",
    )
    model_types = ("mistral", "ministral")
    arch = gguf.MODEL_ARCH.LLAMA


class Ministral3(InterleavedRope):
    architectures = ("Ministral3ForCausalLM", "Mistral3ForConditionalGeneration")
    model_types = ("ministral3",)
    arch = gguf.MODEL_ARCH.MISTRAL3
    rope_types = ("yarn",)

    def unsupported(self) -> Iterator[str]:
        yield from super().unsupported()
        usual = {"beta_fast": 32, "beta_slow": 1, "truncate": True, "attention_factor": None}
        yield from (f"YaRN's {k}" for k, value in usual.items() if self.rope.get(k, value) != value)
        yield from (f"YaRN's {k}" for k in ("mscale", "mscale_all_dim") if self.rope.get(k) != 1)

    def describe(self, writer: gguf.GGUFWriter) -> None:
        super().describe(writer)
        rope = self.rope
        writer.add_rope_scaling_type(gguf.RopeScalingType.YARN)
        writer.add_rope_scaling_factor(rope["factor"])
        writer.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])
        writer.add_rope_scaling_yarn_log_mul(rope["mscale_all_dim"])
        writer.add_attn_temperature_scale(rope["llama_4_scaling_beta"])
        # Ollama has its own keys for the last two.
        writer.add_float32("mistral3.rope.scaling.mscale", rope["mscale"])
        writer.add_float32("mistral3.rope.scaling.mscale_all_dim", rope["mscale_all_dim"])
        writer.add_float32("mistral3.rope.scaling_beta", rope["llama_4_scaling_beta"])


class SmolLM3(InterleavedRope):
    architectures = ("SmolLM3ForCausalLM",)
    model_types = ("smollm3",)
    arch = gguf.MODEL_ARCH.SMOLLM3

    def unsupported(self) -> Iterator[str]:
        yield from super().unsupported()
        layers = range(self.hf.num_hidden_layers)
        if any(bool(self.hf.no_rope_layers[layer]) == (layer % 4 == 3) for layer in layers):
            yield "no_rope_layers other than every fourth"
