"""Writes a checkpoint as a GGUF file, which llama.cpp and Ollama run."""

import math
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import gguf
import torch
from torch import Tensor
from transformers import AutoConfig

from areno.internal import Source, stored_slices
from areno.plugin import ArenoError
from areno_tools.export.gguf_vocabulary import add_vocabulary, pre_tokenizer_of
from areno_tools.export.modelfile import modelfile

_ARCHITECTURES = {
    "LlamaForCausalLM": gguf.MODEL_ARCH.LLAMA,
    "Qwen2ForCausalLM": gguf.MODEL_ARCH.QWEN2,
    "Qwen3ForCausalLM": gguf.MODEL_ARCH.QWEN3,
}
_FILE_TYPES = {"f16": gguf.LlamaFileType.MOSTLY_F16, "q8_0": gguf.LlamaFileType.MOSTLY_Q8_0}
_Q8_BLOCK = 32
_EMBEDDINGS, _HEAD = "model.embed_tokens.weight", "lm_head.weight"
_OTHERWISE = "Export it as a folder, and give that to llama.cpp's convert_hf_to_gguf.py."


class GgufWriter:
    def __init__(self, base: Source, outtype: str | None) -> None:
        """Refuses a model that cannot be written, before any adapter is merged into it."""
        self._outtype = (outtype or "f16").lower()
        if self._outtype not in _FILE_TYPES:
            raise ArenoError(f"--outtype can be {' or '.join(_FILE_TYPES)}.")
        if base.architecture not in _ARCHITECTURES or base.is_scorer:
            raise ArenoError(f"GGUF is written for {', '.join(_ARCHITECTURES)} alone. {_OTHERWISE}")
        hf = AutoConfig.for_model(**base.config_copy())
        if "sliding_attention" in (getattr(hf, "layer_types", None) or ()):
            raise ArenoError(f"GGUF is not written for sliding windows. {_OTHERWISE}")
        if (scaling := hf.rope_parameters["rope_type"]) not in ("default", "llama3"):
            raise ArenoError(f"GGUF is not written for the RoPE scaling '{scaling}'. {_OTHERWISE}")
        if not pre_tokenizer_of(base):
            raise ArenoError(
                f"GGUF is not written for the tokenizer of {base.name}, since llama.cpp or Ollama "
                f"may split a text into other tokens than it does. {_OTHERWISE}"
            )

    def write(self, source: Source, path: Path, say: Callable[[str], None]) -> None:
        """Writes the model to `path`, and a Modelfile beside it."""
        hf, architecture = (
            AutoConfig.for_model(**source.config_copy()),
            _ARCHITECTURES[source.architecture],
        )
        writer = gguf.GGUFWriter(path, gguf.MODEL_ARCH_NAMES[architecture], use_temp_file=True)
        _add_sizes(writer, hf)
        writer.add_file_type(_FILE_TYPES[self._outtype])
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        add_vocabulary(writer, source, hf.vocab_size)
        for name, tensor in _tensors(source, hf, architecture):
            kind = (
                gguf.GGMLQuantizationType.F32 if tensor.ndim == 1 else gguf.GGMLQuantizationType.F16
            )
            if self._outtype == "q8_0" and tensor.ndim > 1 and not tensor.shape[-1] % _Q8_BLOCK:
                kind = gguf.GGMLQuantizationType.Q8_0
            writer.add_tensor(name, gguf.quants.quantize(tensor.numpy(), kind), raw_dtype=kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        path.with_name("Modelfile").write_text(modelfile(source, path.name, say), encoding="utf-8")


def _head_dim(hf: Any) -> int:
    return getattr(hf, "head_dim", None) or hf.hidden_size // hf.num_attention_heads


def _add_sizes(writer: gguf.GGUFWriter, hf: Any) -> None:
    writer.add_vocab_size(hf.vocab_size)
    writer.add_block_count(hf.num_hidden_layers)
    writer.add_context_length(hf.max_position_embeddings)
    writer.add_embedding_length(hf.hidden_size)
    writer.add_feed_forward_length(hf.intermediate_size)
    writer.add_head_count(hf.num_attention_heads)
    writer.add_head_count_kv(hf.num_key_value_heads)
    writer.add_key_length(_head_dim(hf))
    writer.add_value_length(_head_dim(hf))
    writer.add_rope_dimension_count(_head_dim(hf))
    writer.add_rope_freq_base(hf.rope_parameters["rope_theta"])
    writer.add_layer_norm_rms_eps(hf.rms_norm_eps)


def _weights(source: Source, is_tied: bool) -> Iterator[tuple[str, Tensor]]:
    """Yields the weights as `transformers` loads them. Where the config says that the head is tied,
    a stored head is still used if it differs from the embeddings, or if they are not stored."""
    ends: dict[str, Tensor] = {}
    for name, stored in stored_slices(source):
        if name in (_EMBEDDINGS, _HEAD):
            ends[name] = stored[...]
        elif not name.endswith("inv_freq"):
            yield name, stored[...].float()
    if len(ends) < (1 if is_tied else 2):  # llama.cpp would tie a missing head
        missing = _HEAD if _EMBEDDINGS in ends else _EMBEDDINGS
        raise ArenoError(f"{source.name} lacks {missing}, which its config.json implies.")
    embeddings = ends[_EMBEDDINGS if _EMBEDDINGS in ends else _HEAD]
    yield _EMBEDDINGS, embeddings.float()
    if not (is_tied and torch.equal(ends.get(_HEAD, embeddings), embeddings)):
        yield _HEAD, ends[_HEAD].float()


def _tensors(
    source: Source, hf: Any, architecture: gguf.MODEL_ARCH
) -> Iterator[tuple[str, Tensor]]:
    names, head_dim = gguf.get_tensor_name_map(architecture, hf.num_hidden_layers), _head_dim(hf)
    for name, tensor in _weights(source, hf.tie_word_embeddings):
        if not (theirs := names.get_name(name, try_suffixes=(".weight", ".bias"))):
            raise ArenoError(f"GGUF has no place for the tensor {name}. {_OTHERWISE}")
        if architecture == gguf.MODEL_ARCH.LLAMA and re.search(r"\.[qk]_proj\.", name):
            # There, RoPE turns neighbouring channels of a head, and not its two halves.
            tensor = tensor.unflatten(0, (-1, 2, head_dim // 2)).transpose(1, 2).flatten(0, 2)
        yield theirs, tensor
    if (rope := hf.rope_parameters)["rope_type"] == "llama3":
        frequencies = rope["rope_theta"] ** -(torch.arange(0, head_dim, 2) / head_dim)
        turns = rope["original_max_position_embeddings"] * frequencies / math.tau
        low, high = rope["low_freq_factor"], rope["high_freq_factor"]
        unchanged = ((turns - low) / (high - low)).clamp(0, 1)
        yield "rope_freqs.weight", 1 / (unchanged + (1 - unchanged) / rope["factor"])
