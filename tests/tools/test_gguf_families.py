"""Each family's GGUF gives our log-probs in llama.cpp and Ollama, or is refused by name."""

import json
import string
from pathlib import Path

import gguf
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from areno_tools.export.gguf.families import FAMILIES
from helpers import families, tiny
from helpers.commands import areno, succeeds
from helpers.gguf_models import MODELS, YARN, save
from helpers.gguf_programs import ask_ollama, llama_cpp, ollama, require, tokens_in_llama_cpp
from helpers.gguf_tokenizers import PLAIN

PROMPT = PLAIN * 2  # longer than the sliding windows, and than YaRN's original context


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def our_logprobs(tokens):
    with torch.no_grad():
        return tiny.our_logits(tiny.ours("model"), tokens)[-1].log_softmax(-1)


def error_in_llama_cpp(client, tokenizer):
    """Returns the error in all the log-probs after PROMPT, relative to their spread."""
    expected = our_logprobs(tokens := tokenizer.encode(PROMPT))
    body = {"prompt": tokens, "n_predict": 1, "n_probs": len(expected), "temperature": 0}
    # The server gives no log-probs with half a character, and gives them before any bias.
    body["cache_prompt"] = False
    body["logit_bias"] = [[tokenizer.convert_tokens_to_ids("a"), 99]]
    (found,) = client.post("/completion", json=body).json()["completion_probabilities"]
    by_id = {each["id"]: each["logprob"] for each in found["top_logprobs"]}
    actual = torch.tensor([by_id[token] for token in range(len(expected))])
    return tiny.relative_error(actual - actual.mean(), expected - expected.mean())


def test_every_family_has_a_tiny_model_here():
    tested = {architecture for architecture, _, _ in MODELS.values()}
    assert [each for each in FAMILIES if not tested & {*each.architectures}] == []


@pytest.mark.parametrize("name", MODELS)
def test_every_weight_of_the_text_model_is_written(name):
    save(name)
    said = succeeds("export model a.gguf")
    assert ("text model alone" in said) == ("vision_config" in MODELS[name][1])
    stored = load_file("model/model.safetensors")
    towers = "visual", "vision", "projector"
    size = sum(t.numel() for key, t in stored.items() if not any(each in key for each in towers))
    tensors = gguf.GGUFReader("a.gguf").tensors
    assert sum(each.n_elements for each in tensors if each.name != "rope_freqs.weight") == size


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_llama_cpp_gives_our_tokens_and_logprobs(name):
    tokenizer = save(name)
    succeeds("export model a.gguf")
    with llama_cpp("a.gguf") as client:
        tokens = tokens_in_llama_cpp(client, PROMPT)
        assert tokens == tokenizer.encode(PROMPT, add_special_tokens=False)
        assert error_in_llama_cpp(client, tokenizer) < 0.01


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_ollama_gives_our_best_logprobs(name):
    tokenizer = save(name)
    succeeds("export model out --format gguf")
    if name.startswith(("gemma3", "gemma4")):  # Ollama's own engine has windows one token longer
        config = Path("model/config.json")
        config.write_text(config.read_text().replace('"sliding_window": 9', '"sliding_window": 10'))
    start = PROMPT.replace(" " * 4, " " * 2)  # Ollama's BPE may join a longer run out of order
    # Ollama gives no log-probs with half a character, so the prompt is one that a word follows.
    for prompt in (start + ending for ending in string.ascii_letters + string.punctuation):
        best = our_logprobs(tokens := tokenizer.encode(prompt)).topk(20)
        if tokenizer.decode(best.indices[0]).strip().isalnum():
            break
    with ollama("out") as client:
        body = {"prompt": prompt, "raw": True, "logprobs": True, "top_logprobs": 20}
        answer = ask_ollama(client, "/api/generate", {"num_predict": 1}, **body)
    assert answer["prompt_eval_count"] == len(tokens)
    found = [each["logprob"] for each in answer["logprobs"][0]["top_logprobs"]]
    assert found == pytest.approx(best.values.tolist(), abs=0.02)


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_every_family_runs_in_8_and_4_bits(name):
    require("llama-quantize")
    tokenizer = save(name)
    for outtype, error in {"q8_0": 0.1, "q4_k_m": 0.5}.items():  # another model's is about 1.4
        succeeds(f"export model {outtype}.gguf --outtype {outtype}")
        with llama_cpp(f"{outtype}.gguf") as client:
            assert error_in_llama_cpp(client, tokenizer) < error


@pytest.mark.parametrize("name", ["qwen3-moe", "qwen3.5-moe", "gemma3-vision"])
def test_both_layouts_that_transformers_saves_give_the_same_file(name):
    for published in (True, False):
        save(name, published)
        succeeds(f"export model {published}.gguf")
    assert Path("True.gguf").read_bytes() == Path("False.gguf").read_bytes()


@pytest.mark.parametrize(
    ("name", "changes", "named"),
    [
        ("llama", {"hidden_act": "relu"}, "the activation 'relu'"),
        ("qwen3", {"attention_bias": True}, "attention_bias"),
        ("qwen3-moe", {"mlp_only_layers": [1]}, "layers without experts"),
        ("qwen3-moe", {"norm_topk_prob": False}, "norm_topk_prob"),
        ("qwen3.5", {"linear_value_head_dim": 8}, "linear_value_head_dim"),
        ("qwen3.5", {"layer_types": ["full_attention", "linear_attention"] * 2}, "layer_types"),
        ("gemma2", {"attn_logit_softcapping": None}, "soft caps"),
        ("gemma3", {"layer_types": ["full_attention"] * 7}, "layer_types"),
        ("gemma3", {"use_bidirectional_attention": True}, "bidirectional"),
        ("gemma4-e2b", {"num_kv_shared_layers": 1}, "shared keys"),
        ("ministral3", {"rope_parameters": YARN | {"mscale": 0.7}}, "YaRN's mscale"),
        ("granite4", {"num_local_experts": 4, "num_experts_per_tok": 2}, "experts"),
        ("granite4", {"layer_types": ["mamba", "attention"]}, "Mamba layers"),
        ("smollm3", {"no_rope_layer_interval": 2}, "no_rope_layers"),
    ],
)
def test_a_feature_that_llama_cpp_lacks_is_refused_by_name(name, changes, named):
    save(name, **changes)
    result = areno("export model a.gguf")
    assert result.exit_code == 1 and named in result.output and MODELS[name][0] in result.output
    assert [path.name for path in Path().iterdir()] == ["model"]


def test_another_architecture_is_refused_by_name():
    families.save(Path("model"), "deepseek")
    assert "not written for DeepseekV3ForCausalLM" in areno("export model a.gguf").output


def test_a_missing_expert_is_refused():
    save("qwen3-moe")
    stored = load_file("model/model.safetensors")
    del stored["model.layers.1.mlp.experts.10.up_proj.weight"]
    save_file(stored, "model/model.safetensors", {"format": "pt"})
    assert "lacks some experts of model.layers.1" in areno("export model a.gguf").output


def test_the_context_ends_at_a_window_that_llama_cpp_would_ignore():
    save("mistral", sliding_window=512)
    assert "the window's 512 tokens" in succeeds("export model a.gguf")
    assert gguf.GGUFReader("a.gguf").get_field("llama.context_length").contents() == 512


@pytest.mark.parametrize(
    "name", ["Qwen3-30B-A3B", "Qwen3.5-27B", "Qwen3.5-35B-A3B", "gemma-4-26B-A4B", "gemma-4-E2B-it"]
)
def test_published_configs_are_accepted(name, shared):
    config = json.loads((shared / f"configs/{name}.json").read_text())
    (family,) = (each for each in FAMILIES if config["architectures"][0] in each.architectures)
    hf = transformers.AutoConfig.for_model(**config).get_text_config()
    assert hf.model_type in family.model_types and not [*family(hf).unsupported()]
