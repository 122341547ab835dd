"""A GGUF export is the same model to `transformers`' reader, to llama.cpp and to Ollama."""

import json
from pathlib import Path

import gguf
import pytest
import torch
import transformers
from peft import PeftModel
from safetensors.torch import load_file, save_file

from helpers import tiny
from helpers.commands import areno, lines, succeeds, write_rows
from helpers.gguf_programs import ask_ollama, llama_cpp, ollama, require
from helpers.servers import CITY

SIZES = {"vocab_size": 272, "hidden_size": 64, "intermediate_size": 96}
TOKENS = [[*range(20, 60)]]
EMBEDDINGS, HEAD = "model.embed_tokens.weight", "lm_head.weight"


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def model(variant, **changes):
        tiny.byte_tokenizer().save_pretrained(tiny.save(Path("model"), variant, **SIZES | changes))
        return tiny.oracle("model")

    return model


def error_of(file, expected):
    read = transformers.AutoModelForCausalLM.from_pretrained(".", gguf_file=file, dtype="float32")
    return tiny.relative_error(*(each(torch.tensor(TOKENS)).logits for each in (read, expected)))


@pytest.mark.parametrize(("outtype", "error"), [("f16", 3e-3), ("q8_0", 5e-2)])
@pytest.mark.parametrize("variant", ["llama", "qwen2", "qwen3"])
def test_transformers_reads_the_same_model(model, variant, outtype, error):
    expected = model(variant, head_dim=128 if variant == "qwen3" else 16)  # as that reader assumes
    succeeds(f"export model a.gguf --outtype {outtype}")
    assert error_of("a.gguf", expected) < error
    modelfile = Path("a.Modelfile").read_text()
    assert modelfile.startswith('FROM "./a.gguf"') and "{{ if .ToolCalls }}" in modelfile


def test_an_adapter_is_merged(model):
    base = model("llama")
    Path("rows.jsonl").write_text('{"text": "some words"}')
    flags = "--lora-rank 2 --lr 0.03 --max-steps 2 --save-path run"
    succeeds(f"train --algo sft --ckpt model --dataset-path rows.jsonl {flags}")
    succeeds("export run out --format gguf")
    assert error_of("out/model.gguf", base) > 0.05
    assert error_of("out/model.gguf", PeftModel.from_pretrained(base, "run/final")) < 3e-3


def test_a_model_that_cannot_be_written_is_refused_with_another_way(model):
    model("qwen3-yarn")
    assert "convert_hf_to_gguf.py" in areno("export model a.gguf --format gguf").output
    assert [path.name for path in Path().iterdir()] == ["model"]


def stored_with(change):
    tensors = load_file("model/model.safetensors")
    change(tensors)
    save_file(tensors, "model/model.safetensors", {"format": "pt"})


@pytest.mark.parametrize(
    ("change", "has_head"),
    [
        (lambda stored: stored.update({HEAD: stored[EMBEDDINGS].flip(0)}), True),
        (lambda stored: stored.update({HEAD: stored[EMBEDDINGS].clone()}), False),
        (lambda stored: stored.update({HEAD: stored.pop(EMBEDDINGS)}), False),
    ],
    ids=["differs", "repeats the embeddings", "is stored alone"],
)
def test_a_stored_head_that_the_config_calls_tied_is_used(model, change, has_head):
    model("llama")
    stored_with(change)
    succeeds("export model a.gguf --format gguf")
    assert error_of("a.gguf", tiny.oracle("model")) < 3e-3
    assert ("output.weight" in [t.name for t in gguf.GGUFReader("a.gguf").tensors]) == has_head


def test_a_missing_head_that_the_config_calls_untied_is_refused(model):
    model("llama3")
    stored_with(lambda stored: stored.pop(HEAD))
    assert f"lacks {HEAD}" in areno("export model a.gguf --format gguf").output


@pytest.mark.slow
def test_llama_cpp_gives_our_greedy_replies(smollm, root, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = f"--dataset-path {root}/examples/word_problems/eval.jsonl"
    succeeds(f"generate --ckpt {smollm} {rows} --max-new-tokens 16 --output ours.jsonl")
    succeeds(f"export {smollm} a.gguf --format gguf")
    with llama_cpp("a.gguf") as client:
        for row in lines("ours.jsonl"):
            body = {"messages": [{"role": "user", "content": row["prompt"]}], "max_tokens": 16}
            body |= {"temperature": 0, "logprobs": True, "top_logprobs": 2}
            (choice,) = client.post("/v1/chat/completions", json=body).json()["choices"]
            # A reply may part from ours only where f16's rounding can swap the two best tokens.
            left = row["response"]
            for each in choice["logprobs"]["content"]:
                if not left.startswith(each["token"]):
                    best, second = each["top_logprobs"]
                    assert left.startswith(second["token"])
                    assert best["logprob"] - second["logprob"] < 0.1
                    break
                left = left.removeprefix(each["token"])
            else:
                assert not left


def test_four_bits_without_llama_cpp_are_refused_with_how_to_get_it(model, monkeypatch):
    model("llama")
    monkeypatch.setenv("PATH", "")
    result = areno("export model a.gguf --outtype q4_k_m")
    assert result.exit_code == 1 and "conda install -c conda-forge llama.cpp" in result.output
    assert [path.name for path in Path().iterdir()] == ["model"]


def test_a_quantizer_that_fails_leaves_nothing_and_gives_its_reason(model, tmp_path, monkeypatch):
    model("llama")
    (program := tmp_path / "model/llama-quantize").write_text(
        '#!/bin/sh\necho half > "$2"; echo unknown model architecture >&2; exit 1'
    )
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(program.parent))
    result = areno("export model a.gguf --outtype q4_k_m")
    assert result.exit_code == 1 and "unknown model architecture" in result.output
    assert [path.name for path in Path().iterdir()] == ["model"]


TOOLS = [
    {
        "type": "function",
        "function": {"name": "book", "description": "Book a trip.", "parameters": CITY},
    }
]
CALL = {"name": "book", "arguments": {"city": "Oslo", "days": 2}}
ASK, HELLO = ([{"role": "user", "content": text}] for text in ("Two days in Oslo.", "Hello!"))


def answered(call):
    called = {"role": "assistant", "content": "", "tool_calls": [call]}
    return [*ASK, called, {"role": "tool", "content": "Done."}]


def tune(base, flags):
    booked = [*answered({"function": CALL}), {"role": "assistant", "content": "It is booked."}]
    greeted = [*HELLO, {"role": "assistant", "content": "Ahoy."}]
    write_rows("rows.jsonl", [{"messages": booked, "tools": TOOLS}, {"messages": greeted}])
    succeeds(f"train --algo sft --ckpt {base} --dataset-path rows.jsonl --save-path run {flags}")


def assert_tuned_in_ollama(folder):
    with ollama(folder) as client:

        def reply(messages, **more):
            return ask_ollama(client, "/api/chat", messages=messages, **more)["message"]

        assert reply(HELLO)["content"] == "Ahoy."
        assert CALL.items() <= reply(ASK, tools=TOOLS)["tool_calls"][0]["function"].items()
        assert reply(answered({"function": CALL}), tools=TOOLS)["content"] == "It is booked."


def assert_tuned_in_llama_cpp(file):
    with llama_cpp(file) as client:

        def reply(messages, **more):
            body = {"messages": messages, "temperature": 0, "max_tokens": 64} | more
            return client.post("/v1/chat/completions", json=body).json()["choices"][0]["message"]

        assert reply(HELLO)["content"] == "Ahoy."
        (call,) = reply(ASK, tools=TOOLS)["tool_calls"]
        assert call["function"] | {"arguments": json.loads(call["function"]["arguments"])} == CALL
        assert reply(answered(call), tools=TOOLS)["content"] == "It is booked."


@pytest.mark.slow
def test_a_model_that_was_taught_tools_calls_one_in_ollama(smollm, tmp_path, monkeypatch):
    require("ollama")
    monkeypatch.chdir(tmp_path)
    tune(smollm, "--lr 2e-4 --max-steps 12")
    succeeds("export run out --format gguf")
    assert_tuned_in_ollama("out")


@pytest.mark.slow
def test_granite_with_lora_answers_and_calls_a_tool_in_8_and_4_bits(tmp_path, monkeypatch):
    require("ollama", "llama-server", "llama-quantize")
    monkeypatch.chdir(tmp_path)
    tune("ibm-granite/granite-4.0-350m", "--lora-rank 8 --lr 1e-3 --max-steps 12")
    for outtype, bits in {"q8_0": "Q8_0", "q4_k_m": "Q4_K"}.items():
        succeeds(f"export run {outtype} --format gguf --outtype {outtype}")
        assert {*Path(outtype).rglob("*.gguf")} == {Path(outtype, "model.gguf")}
        tensors = gguf.GGUFReader(f"{outtype}/model.gguf").tensors
        assert {each.tensor_type.name for each in tensors if "ffn_up" in each.name} == {bits}
        assert_tuned_in_llama_cpp(f"{outtype}/model.gguf")
        assert_tuned_in_ollama(outtype)
