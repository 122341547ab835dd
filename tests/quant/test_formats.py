"""Quantized checkpoints give exactly the values that the libraries which wrote them give."""

import bitsandbytes as bnb
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors
from transformers.quantizers.auto import AutoHfQuantizer

from areno.api import ArenoError
from areno.checkpoint.build import load_model
from areno.checkpoint.source import Source
from areno.checkpoint.weights import stored_tensors
from areno.hardware.device import HOST, Placement
from areno.ops.quantized import QuantizedMatrix
from areno_quant.nf4 import NF4
from helpers import tiny
from helpers.quantized import ALIGNED, in_bitsandbytes, rewritten, save_bitsandbytes


def our_values(folder, quantize=None):
    """Returns the tensors of a frozen model by name, and how many of its matrices are quantized."""
    source = Source(folder)
    model = load_model(source, placement=Placement(HOST, quantize=quantize), is_frozen=True)
    count = sum(isinstance(module, QuantizedMatrix) for module in model.modules())
    model.weight_format.dequantize(model)
    return dict(stored_tensors(model, source.adapter)), count


def bitsandbytes_values(model):
    return {
        name: bnb.functional.dequantize_4bit(each.data, each.quant_state)
        if isinstance(each, bnb.nn.Params4bit)
        else each.detach()
        for name, each in model.named_parameters()
    }


def assert_equal(found, expected):
    assert found.keys() == expected.keys()
    assert [name for name in expected if not torch.equal(found[name], expected[name])] == []


@pytest.mark.parametrize("sizes", [{}, ALIGNED], ids=["blocks cross rows", "aligned"])
@pytest.mark.parametrize(
    ("options", "matrices"),
    [
        ({}, 8),
        ({"bnb_4bit_use_double_quant": True}, 8),
        ({"bnb_4bit_quant_storage": torch.float32}, 8),
        # One projection that is stored whole keeps those that are fused with it whole.
        ({"llm_int8_skip_modules": ["lm_head", "model.layers.0.self_attn.k_proj"]}, 7),
    ],
)
def test_a_bitsandbytes_checkpoint_has_its_values(tmp_path, sizes, options, matrices):
    plain = tiny.save(tmp_path / "plain", "llama3", **sizes)
    theirs = save_bitsandbytes(plain, tmp_path / "nf4", **options)
    found, count = our_values(tmp_path / "nf4")
    assert_equal(found, bitsandbytes_values(theirs))
    assert count == matrices


def test_the_parts_of_a_matrix_may_lie_in_different_files(ckpt, tmp_path):
    (theirs := in_bitsandbytes(ckpt)).save_pretrained(tmp_path, max_shard_size="2KB")
    assert len([*tmp_path.glob("*.safetensors")]) > 9
    assert_equal(our_values(tmp_path)[0], bitsandbytes_values(theirs))


@pytest.mark.parametrize("sizes", [{}, ALIGNED], ids=["blocks cross rows", "aligned"])
def test_quantizing_at_load_gives_what_bitsandbytes_gives(tmp_path, sizes):
    plain = tiny.save(tmp_path, "qwen3", **sizes)
    assert_equal(our_values(plain, "nf4")[0], bitsandbytes_values(in_bitsandbytes(plain)))


@given(st.integers(1, 9), st.integers(1, 99), st.sampled_from([1e-20, 1, 1e20]), st.booleans())
def test_any_matrix_is_quantized_as_bitsandbytes_does(rows, pairs, size, is_bf16):
    torch.manual_seed(rows * pairs)
    weight = size * torch.randn(rows, 2 * pairs) * (torch.rand(rows, 1) > 0.2)
    weight = weight.bfloat16() if is_bf16 else weight
    expected = bnb.functional.dequantize_4bit(
        *bnb.functional.quantize_4bit(weight, quant_type="nf4")
    )
    assert torch.equal(
        NF4({}).quantize(weight).dequantized().to(weight.dtype), expected.view_as(weight)
    )


@pytest.mark.parametrize("name", ["dense", "qwen3-moe"])
def test_an_fp8_checkpoint_has_the_values_that_transformers_gives(family, tmp_path, name):
    plain = tiny.save(tmp_path / "plain", "llama3", **ALIGNED) if name == "dense" else family(name)
    block = (16, 32) if name == "dense" else (4, 4)
    config, expected = transformers.FineGrainedFP8Config(weight_block_size=block), {}
    quantizer = AutoHfQuantizer.from_config(config)

    def quantize(key, tensor):
        expected[key] = tensor
        if key.endswith("_proj.weight"):
            parts = Fp8Quantize(quantizer)._quantize_one(key, tensor)
            stored = parts[key], parts[f"{key}_scale_inv"]
            expected[key] = Fp8Dequantize(quantizer)._dequantize_one(*stored, torch.float32)
            return parts

    found, count = our_values(rewritten(plain, tmp_path / "fp8", config.to_dict(), quantize))
    assert_equal(found, expected)
    assert count >= 8


def test_mxfp4_experts_have_the_values_that_transformers_gives(tmp_path):
    config = transformers.Qwen3MoeConfig(
        **ALIGNED,
        **{"vocab_size": 50, "num_hidden_layers": 2, "num_attention_heads": 4},
        **{"moe_intermediate_size": 32, "num_experts": 4, "num_experts_per_tok": 2},
    )
    torch.manual_seed(0)
    model, expected = transformers.Qwen3MoeForCausalLM(config), {}
    model.save_pretrained(tmp_path / "plain", save_original_format=False)

    def quantize(key, tensor):
        expected[key] = tensor
        if tensor.ndim == 3:
            shape = *tensor.shape[:2], tensor.shape[2] // 32
            blocks = torch.randint(256, (*shape, 16), dtype=torch.uint8)
            scales = torch.randint(110, 130, shape, dtype=torch.uint8)
            expected[key] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32).mT
            return {f"{key}_blocks": blocks, f"{key}_scales": scales}

    settings = transformers.Mxfp4Config().to_dict()
    found, count = our_values(rewritten(tmp_path / "plain", tmp_path / "mx", settings, quantize))
    assert_equal(found, expected)
    assert count == 4


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"quant_method": "gptq", "bits": 4}, "quantized with gptq"),
        ({"quant_method": "awq"}, "quantized with awq"),
        ({"quant_method": "compressed-tensors"}, "quantized with compressed-tensors"),
        ({"quant_method": "bitsandbytes", "load_in_8bit": True}, "8-bit, and only nf4"),
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, "fp4, and only nf4"),
        ({"quant_method": "fp8"}, "only block-wise FP8"),
    ],
)
def test_other_formats_are_refused_by_name(own_ckpt, settings, words):
    tiny.edit_json(own_ckpt / "config.json", quantization_config=settings)
    with pytest.raises(ArenoError, match=words):
        our_values(own_ckpt)


def test_a_checkpoint_is_not_quantized_twice(own_ckpt):
    settings = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    tiny.edit_json(own_ckpt / "config.json", quantization_config=settings)
    with pytest.raises(ArenoError, match="already quantized, to fp8"):
        our_values(own_ckpt, "nf4")


@pytest.mark.parametrize("part", ["", ".absmax", ".quant_map", ".quant_state.bitsandbytes__nf4"])
def test_a_missing_part_is_an_error_that_names_the_matrix(ckpt, tmp_path, part):
    save_bitsandbytes(ckpt, tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    del tensors[f"model.layers.1.mlp.up_proj.weight{part}"]
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(ArenoError, match=r"layers\.1\.mlp\.up_proj"):
        our_values(tmp_path)


def test_8_bit_weights_with_no_scales_are_refused(ckpt, tmp_path):
    def narrowed(key, tensor):
        return {key: tensor.to(torch.float8_e4m3fn)} if "up_proj" in key else None

    with pytest.raises(ArenoError, match="has 8 bits, and no scales"):
        our_values(rewritten(ckpt, tmp_path / "bare", None, narrowed))
