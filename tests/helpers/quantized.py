"""These helpers make quantized checkpoints with other libraries, and ask those about them."""

import shutil

import torch
import transformers
from safetensors.torch import load_file, save_file

from areno.ops.quantized import QuantizedMatrix
from helpers import tiny

# With these sizes the C++ kernel runs, and with the tiny models' own, blocks cross rows.
ALIGNED = {"hidden_size": 64, "intermediate_size": 128}


def in_bitsandbytes(folder, dtype=torch.float32, **options):
    config = transformers.BitsAndBytesConfig(
        **{"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"} | options
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=config, dtype=dtype, device_map="cpu"
    )
    # Where it can, bitsandbytes repacks the weights for a bf16 kernel, which is no exact oracle.
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False
    return model


def save_bitsandbytes(plain, folder, **options):
    model = in_bitsandbytes(plain, **options)
    model.save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return model


def rewritten(plain, folder, settings, quantize):
    """Copies a checkpoint, with each tensor replaced by those that `quantize` gives for it."""
    shutil.copytree(plain, folder)
    tensors = {}
    for name, tensor in load_file(folder / "model.safetensors").items():
        tensors |= quantize(name, tensor) or {name: tensor}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    tiny.edit_json(folder / "config.json", quantization_config=settings)
    return folder


def random_matrix(shape, bits, block, dtype=torch.float32):
    """Returns a quantized matrix and its values, which are worked out without its help."""
    matrix = QuantizedMatrix(shape, bits, block, dtype)
    codes = torch.randint(1 << bits, shape, dtype=torch.uint8)
    matrix.table.normal_(), matrix.scales.uniform_(0.1, 1), matrix.codes.copy_(matrix.packed(codes))
    values = matrix.table[codes.long()] * matrix.scales.repeat_interleave(block, dim=-1)
    return matrix, values.to(dtype)
