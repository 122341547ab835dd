"""Writes a checkpoint as a GGUF file, which llama.cpp and Ollama run."""

import re
import shutil
import subprocess
from collections.abc import Callable
from pathlib import Path

import gguf
import numpy as np
from torch import Tensor
from transformers import AutoConfig

from areno.internal import Source, scratch_in
from areno.plugin import ArenoError
from areno_tools.export.gguf.families import FAMILIES
from areno_tools.export.gguf.family import Family, NamedTensors
from areno_tools.export.gguf.modelfile import modelfile
from areno_tools.export.gguf.vocabulary import add_vocabulary, tokenizer_kind
from areno_tools.export.gguf.weights import text_weights

_OWN_TYPES = {"f16": gguf.LlamaFileType.MOSTLY_F16, "q8_0": gguf.LlamaFileType.MOSTLY_Q8_0}
_OUTTYPES = (*_OWN_TYPES, "q4_k_m")
_QUANTIZER = "llama-quantize"  # the `gguf` package cannot write K-quants
# Routers pick other experts when rounded, and llama.cpp's convolution takes only fp32.
_FP32_MATRICES = re.compile(r"\.(ffn_gate_inp|ssm_conv1d)\b")
_Q8_BLOCK = 32
_ROWS_AT_ONCE = 4096
_OTHERWISE = "Export it as a folder, and give that to llama.cpp's convert_hf_to_gguf.py."


class GgufWriter:
    def __init__(self, base: Source, outtype: str | None) -> None:
        """Refuses a model that cannot be written, before any adapter is merged into it."""
        self._outtype = (outtype or "f16").lower()
        if self._outtype not in _OUTTYPES:
            raise ArenoError(f"--outtype can be {', '.join(_OUTTYPES)}.")
        _check(base)
        if self._outtype not in _OWN_TYPES and not shutil.which(_QUANTIZER):
            raise ArenoError(
                f"--outtype {self._outtype} needs llama.cpp's {_QUANTIZER} on the PATH. Install it "
                "with `conda install -c conda-forge llama.cpp` or `brew install llama.cpp`, or use "
                "--outtype q8_0."
            )

    def write(self, source: Source, path: Path, say: Callable[[str], None]) -> None:
        """Writes the model to `path`, and a Modelfile beside it."""
        family = _check(source)  # an adapter may have added tokens
        if source.config.get("vision_config") or source.config.get("audio_config"):
            say("The GGUF file has the text model alone, without images or audio.")
        if family.context_length < family.hf.max_position_embeddings:
            say(
                f"llama.cpp ignores this model's sliding window, so the file's context length is "
                f"the window's {family.context_length:,} tokens."
            )
        for difference in tokenizer_kind(source, family).differences:
            say(difference)
        recipe = modelfile(source, family, path.name, say)
        if self._outtype in _OWN_TYPES:
            _write(source, family, path, self._outtype)
        else:
            with scratch_in(path.parent) as scratch:
                _write(source, family, scratch / "f16.gguf", "f16")
                _quantize(scratch / "f16.gguf", path, self._outtype)
        path.with_name("Modelfile").write_text(recipe, encoding="utf-8")


def _check(source: Source) -> Family:
    """Returns the family of a model that can be written, and refuses any other."""
    named = [each for each in FAMILIES if source.architecture in each.architectures]
    if not named or source.is_scorer:
        architecture = source.config["architectures"][0]
        raise ArenoError(f"GGUF is not written for {architecture}. {_OTHERWISE}")
    hf = AutoConfig.for_model(**source.config_copy()).get_text_config()
    family = next((each(hf) for each in named if hf.model_type in each.model_types), None)
    features = [*family.unsupported()] if family else [f"a text model of type {hf.model_type}"]
    if features or not family:
        raise ArenoError(
            f"GGUF is not written for {source.architecture} with {', or '.join(features)}. "
            + _OTHERWISE
        )
    try:
        tokenizer_kind(source, family)
    except LookupError as error:
        raise ArenoError(
            f"GGUF is not written for the tokenizer of {source.name}, since llama.cpp would split "
            f"a text into other tokens: {error}. {_OTHERWISE}"
        ) from error
    return family


def _write(source: Source, family: Family, path: Path, outtype: str) -> None:
    writer = gguf.GGUFWriter(path, gguf.MODEL_ARCH_NAMES[family.arch], use_temp_file=True)
    family.describe(writer)
    writer.add_file_type(_OWN_TYPES[outtype])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    add_vocabulary(writer, source, family)
    for name, tensor in _tensors(source, family):
        kind = gguf.GGMLQuantizationType.F16
        if tensor.ndim == 1 or _FP32_MATRICES.search(name):
            kind = gguf.GGMLQuantizationType.F32
        elif outtype == "q8_0" and not tensor.shape[-1] % _Q8_BLOCK:
            kind = gguf.GGMLQuantizationType.Q8_0
        writer.add_tensor(name, _encoded(tensor, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _tensors(source: Source, family: Family) -> NamedTensors:
    is_tied = AutoConfig.for_model(**source.config_copy()).tie_word_embeddings
    for stored in text_weights(source, family.hf, is_tied):
        for name, tensor in family.converted(*stored):
            if not (theirs := family.gguf_name(name)):
                raise ArenoError(f"GGUF has no place for the tensor {name}. {_OTHERWISE}")
            yield theirs, tensor
    yield from family.computed_tensors()


def _encoded(tensor: Tensor, kind: gguf.GGMLQuantizationType) -> np.ndarray:
    """Widens a few rows at a time, since some embedding tables would take 10 GB in fp32."""
    pieces = tensor.reshape(-1, tensor.shape[-1]).split(_ROWS_AT_ONCE)
    rows = [gguf.quants.quantize(piece.float().contiguous().numpy(), kind) for piece in pieces]
    return np.concatenate(rows).reshape(*tensor.shape[:-1], -1)


def _quantize(wide: Path, path: Path, outtype: str) -> None:
    command = [_QUANTIZER, str(wide), str(path), outtype.upper()]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if done.returncode:
        reason = "\n".join(done.stderr.splitlines()[-3:])
        raise ArenoError(
            f"{_QUANTIZER} failed. If it does not know this model, update llama.cpp.\n{reason}"
        )
