"""Granite 3 and 4, without experts or Mamba layers."""

from collections.abc import Iterator
from typing import ClassVar

import gguf
from torch import Tensor

from areno_tools.export.gguf.families.llama import InterleavedRope
from areno_tools.export.gguf.family import NamedTensors


class Granite(InterleavedRope):
    architectures = ("GraniteForCausalLM",)
    model_types = ("granite",)
    arch = gguf.MODEL_ARCH.GRANITE

    def describe(self, writer: gguf.GGUFWriter) -> None:
        super().describe(writer)
        writer.add_embedding_scale(self.hf.embedding_multiplier)
        writer.add_attention_scale(self.hf.attention_multiplier)
        writer.add_residual_scale(self.hf.residual_multiplier)
        writer.add_logit_scale(self.hf.logits_scaling)


class Granite4(Granite):
    """A dense Granite 4 is Granite 3, with the MLP stored as a fused shared expert."""

    architectures = ("GraniteMoeHybridForCausalLM",)
    model_types = ("granitemoehybrid",)
    names: ClassVar = {"shared_mlp.output_linear.weight": "ffn_down.weight"}

    @property
    def mlp_width(self) -> int:
        return self.hf.shared_intermediate_size

    def unsupported(self) -> Iterator[str]:
        yield from super().unsupported()
        if {*self.hf.layer_types} - {"attention", "full_attention"}:
            yield "Mamba layers"
        if self.hf.num_local_experts:
            yield "experts"
        if self.hf.position_embedding_type != "rope":
            yield "no RoPE"

    def converted(self, name: str, tensor: Tensor) -> NamedTensors:
        if "shared_mlp.input_linear" in name:
            for part, half in zip(("gate", "up"), tensor.chunk(2), strict=True):
                yield name.replace("shared_mlp.input_linear", f"mlp.{part}_proj"), half
        else:
            yield from super().converted(name, tensor)
