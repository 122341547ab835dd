"""What a model family tells llama.cpp about itself. The defaults describe a plain decoder."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any, ClassVar

import gguf
from torch import Tensor

from areno_tools.export.gguf.renderers import Renderer
from areno_tools.export.gguf.tokenizer_kinds import TokenizerKind

NamedTensors = Iterator[tuple[str, Tensor]]


class Family:
    architectures: ClassVar[tuple[str, ...]]  # as config.json names them
    model_types: ClassVar[tuple[str, ...]]  # of the text model, since a wrapper may hold any
    arch: gguf.MODEL_ARCH
    activation: ClassVar = "silu"
    rope_types: ClassVar[tuple[str, ...]] = ("default",)
    has_biases: ClassVar = False
    renderers: ClassVar[tuple[Renderer, ...]] = ()  # Ollama's, for this family's chat formats
    is_always_rendered: ClassVar = False  # Ollama uses one unasked, and it writes the BOS
    # GGUF's names for the tensors that the library's table lacks or mistakes, within a layer.
    names: ClassVar[dict[str, str]] = {}

    def __init__(self, hf: Any) -> None:
        """`hf` is the `transformers` config of the text model."""
        self.hf = hf

    @property
    def head_dim(self) -> int:
        hf = self.hf
        return getattr(hf, "head_dim", None) or hf.hidden_size // hf.num_attention_heads

    @property
    def kv_heads(self) -> int | list[int]:
        return self.hf.num_key_value_heads

    @property
    def mlp_width(self) -> int | list[int]:
        return self.hf.intermediate_size

    @property
    def rope(self) -> dict[str, Any]:
        return self.hf.rope_parameters

    @property
    def rope_dim(self) -> int:
        return self.head_dim

    @property
    def context_length(self) -> int:
        """llama.cpp ignores most families' sliding windows, so the context ends at the window."""
        hf = self.hf
        slides = "sliding_attention" in (getattr(hf, "layer_types", None) or ["sliding_attention"])
        window = getattr(hf, "sliding_window", None) if slides else None
        return min(hf.max_position_embeddings, window or hf.max_position_embeddings)

    def unsupported(self) -> Iterator[str]:
        """Yields each feature of this model that llama.cpp would leave out or compute otherwise."""
        hf = self.hf
        if (scaling := self.rope["rope_type"]) not in self.rope_types:
            yield f"the RoPE scaling '{scaling}'"
        if (
            activation := getattr(hf, "hidden_activation", None) or hf.hidden_act
        ) != self.activation:
            yield f"the activation '{activation}'"
        for bias in ("attention_bias", "mlp_bias"):
            if getattr(hf, bias, False) and not self.has_biases:
                yield bias

    def describe(self, writer: gguf.GGUFWriter) -> None:
        hf = self.hf
        writer.add_vocab_size(hf.vocab_size)
        writer.add_block_count(hf.num_hidden_layers)
        writer.add_context_length(self.context_length)
        writer.add_embedding_length(hf.hidden_size)
        writer.add_feed_forward_length(self.mlp_width)
        writer.add_head_count(hf.num_attention_heads)
        writer.add_head_count_kv(self.kv_heads)
        writer.add_key_length(self.head_dim)
        writer.add_value_length(self.head_dim)
        writer.add_rope_dimension_count(self.rope_dim)
        writer.add_rope_freq_base(self.rope["rope_theta"])
        writer.add_layer_norm_rms_eps(hf.rms_norm_eps)

    def own_tokenizer(self, kind: TokenizerKind) -> TokenizerKind:
        """Returns `kind`, as the programs treat it in a model of this family."""
        return kind

    def converted(self, name: str, tensor: Tensor) -> NamedTensors:
        """Yields a stored tensor as llama.cpp lays it out, still under `transformers`' names."""
        yield name, tensor

    def computed_tensors(self) -> NamedTensors:
        """Yields the tensors that follow from the config, under GGUF's names."""
        return iter(())

    def gguf_name(self, name: str) -> str | None:
        match name.split(".", 3):
            case "model", "layers", layer, part if part in self.names:
                return f"blk.{layer}.{self.names[part]}"
        return self._library_names.get_name(name, try_suffixes=(".weight", ".bias"))

    @cached_property
    def _library_names(self) -> gguf.TensorNameMap:
        return gguf.get_tensor_name_map(self.arch, self.hf.num_hidden_layers)
