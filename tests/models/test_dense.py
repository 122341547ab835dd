"""The dense architectures match `transformers`."""

import json
import random

import pytest
import torch
import transformers

from areno.api import ArenoError, SamplingParams, Trainer
from areno.checkpoint.build import build_skeleton
from areno.checkpoint.source import Source
from helpers import tiny


@pytest.mark.parametrize("variant", tiny.VARIANTS)
def test_logits_and_every_gradient_match(checkpoints, variant, backend):
    folder = checkpoints(variant)
    model, reference = tiny.ours(folder), tiny.oracle(folder)
    tokens = random.Random(0).choices(range(tiny.VOCAB), k=90)
    actual, expected = tiny.our_logits(model, tokens), reference(torch.tensor([tokens])).logits[0]
    assert tiny.relative_error(actual, expected) < 1e-4

    direction = torch.randn(expected.shape, generator=torch.Generator().manual_seed(0))
    actual.backward(direction)
    expected.backward(direction)
    tiny.assert_same_gradients(model, folder, reference)


@pytest.mark.parametrize("variant", ["llama3", "qwen3-yarn"])
def test_the_published_rope_spelling_gives_the_same_model(tmp_path, variant):
    folder = tiny.save(tmp_path, variant)
    tokens = list(range(tiny.VOCAB))
    expected = tiny.our_logits(tiny.ours(folder), tokens)
    config = json.loads((folder / "config.json").read_text())
    scaling = config.pop("rope_parameters")
    scaling["type"] = scaling.pop("rope_type")
    config |= {"rope_theta": scaling.pop("rope_theta"), "rope_scaling": scaling}
    (folder / "config.json").write_text(json.dumps(config))
    assert torch.equal(tiny.our_logits(tiny.ours(folder), tokens), expected)


@pytest.mark.parametrize("name", ["Meta-Llama-3.1-8B", "Qwen2.5-7B-Instruct", "Qwen3-0.6B"])
def test_published_configs_give_the_parameter_count(shared, tmp_path, name):
    (tmp_path / "config.json").write_bytes((shared / "configs" / f"{name}.json").read_bytes())
    with torch.device("meta"):
        config = transformers.AutoConfig.from_pretrained(tmp_path)
        expected = transformers.AutoModelForCausalLM.from_config(config).num_parameters()
    assert sum(p.numel() for p in build_skeleton(Source(tmp_path)).parameters()) == expected


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"hidden_act": "gelu"}, "gelu"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "dynamic"),
        ({"layer_types": ["sliding_attention"] * 2}, "no sliding_window"),
        ({"quantization_config": {"bits": 4}}, "quantized"),
    ],
)
def test_features_that_would_change_the_result_are_refused(own_ckpt, change, words):
    tiny.edit_json(own_ckpt / "config.json", **change)
    with pytest.raises(ArenoError, match=words):
        build_skeleton(Source(own_ckpt))


@torch.no_grad()
def test_smollm2_logits_and_greedy_text_match(smollm):
    reference = tiny.oracle(smollm)
    question = [{"role": "user", "content": "What is the capital of France?"}]
    with Trainer(1, smollm) as trainer:
        params = SamplingParams(greedy=True, max_new_tokens=20)
        (result,) = trainer.rollout_batch([question[0]["content"]], 1, params)
        prompt = trainer.get_tokenizer().apply_chat_template(question, add_generation_prompt=True)
    assert result.prompt_tokens == prompt["input_ids"]

    expected = reference.generate(torch.tensor([result.prompt_tokens]), max_new_tokens=20)
    tokens = result.prompt_tokens + result.sequences[0].resp_tokens
    assert tokens == expected[0].tolist()
    assert "Paris" in result.sequences[0].text
    actual = tiny.our_logits(tiny.ours(smollm), tokens)
    assert tiny.relative_error(actual, reference(expected).logits[0]) < 1e-4
