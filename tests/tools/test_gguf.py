"""A GGUF export is the same model to `transformers`' reader, to llama.cpp and to Ollama."""

import json
import os
import shutil
import socket
import subprocess
import time
from contextlib import contextmanager, suppress
from itertools import product
from pathlib import Path

import gguf
import httpx
import pytest
import torch
import transformers
from peft import PeftModel
from safetensors.torch import load_file, save_file
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers
from transformers.integrations.gguf.gguf_tokenizer_mapping import GGUF_PRE_TOKENIZER_SPLITS

from helpers import templates, tiny
from helpers.commands import areno, lines, succeeds
from helpers.servers import CITY

SIZES = {"vocab_size": 272, "hidden_size": 64, "intermediate_size": 96}
TOKENS = [[*range(20, 60)]]
EMBEDDINGS, HEAD = "model.embed_tokens.weight", "lm_head.weight"
# Each known pattern splits this text in its own way.
TEXT = "It's McDonald's HTTPServer, I'LL pay 1234567.\n/usr/bin  a\n\n नमस्ते สวัสดี ÉcoleÉté x!\n/"

NAMED = [("llama-bpe", True), ("dbrx", False), ("qwen2", False)]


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


def save_splitting(name, ignore_merges=False, normalizer=None, **changes):
    """Saves a model with the pattern that `transformers` knows by `name`. Each word of TEXT is one
    token, so any other way of splitting gives other tokens."""
    split = {"pattern": GGUF_PRE_TOKENIZER_SPLITS[name], "behavior": "isolated"}
    split |= changes.pop("split", {})
    core = Tokenizer(models.BPE(ignore_merges=ignore_merges))
    core.normalizer, core.decoder = normalizer, decoders.ByteLevel()
    core.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(split.pop("pattern")), **split),
            pre_tokenizers.ByteLevel(**{"add_prefix_space": False, "use_regex": False} | changes),
        ]
    )
    letters = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(special_tokens=["<|end|>"], initial_alphabet=letters)
    core.train_from_iterator([TEXT], trainer)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<|end|>")
    tiny.save(Path("model"), "llama", **SIZES | {"vocab_size": len(tokenizer)})
    tokenizer.save_pretrained("model")
    return tokenizer


@pytest.mark.parametrize(("name", "ignore_merges"), NAMED)
def test_a_pre_tokenizer_is_given_its_own_name(model, name, ignore_merges):
    save_splitting(name, ignore_merges, normalizers.NFC() if name == "qwen2" else None)
    succeeds("export model a.gguf --format gguf")
    assert gguf.GGUFReader("a.gguf").get_field("tokenizer.ggml.pre").contents() == name


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("tekken", {"ignore_merges": True}),
        ("gpt-4o", {}),
        ("qwen35", {}),
        ("qwen2", {"ignore_merges": True}),
        ("qwen2", {"normalizer": normalizers.Lowercase()}),
        ("qwen2", {"add_prefix_space": True}),
        ("qwen2", {"use_regex": True}),
        ("qwen2", {"split": {"behavior": "contiguous"}}),
        ("qwen2", {"split": {"pattern": r"\p{L}+|\p{N}|\s+"}}),
    ],
)
def test_a_tokenizer_that_the_programs_would_not_follow_is_refused(model, name, changes):
    save_splitting(name, **changes)
    result = areno("export model a.gguf --format gguf")
    assert result.exit_code == 1 and "not written for the tokenizer" in result.output
    assert [path.name for path in Path().iterdir()] == ["model"]


@contextmanager
def started(program, arguments, probe, **variables):
    """`{port}` stands for a free port on loopback."""
    if not shutil.which(program):
        pytest.skip(f"needs {program} on the PATH; conda-forge has it")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
    command = [program, *arguments.format(port=port).split()]
    environment = os.environ | {k: v.format(port=port) for k, v in variables.items()}
    client = httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=300, trust_env=False)
    with subprocess.Popen(command, env=environment) as process:
        try:
            while process.poll() is None:
                with suppress(httpx.HTTPError):
                    client.get(probe).raise_for_status()
                    break
                time.sleep(0.2)
            yield client, environment
        finally:
            process.terminate()


def llama_cpp(file):
    return started("llama-server", f"-m {file} -t 1 --host 127.0.0.1 --port {{port}}", "/health")


@contextmanager
def ollama(folder):
    """The export in `folder` is its model `mine`."""
    home = {"HOME": str(Path.cwd()), "OLLAMA_HOST": "127.0.0.1:{port}", "OLLAMA_NO_CLOUD": "1"}
    with started("ollama", "serve", "/", **home) as (client, environment):
        subprocess.run(["ollama", "create", "mine"], cwd=folder, env=environment, check=True)
        yield client


@pytest.mark.slow
@pytest.mark.parametrize(("name", "ignore_merges"), NAMED)
def test_llama_cpp_and_ollama_split_text_as_the_tokenizer_does(model, name, ignore_merges):
    expected = save_splitting(name, ignore_merges).encode(TEXT)
    succeeds("export model out --format gguf")
    with llama_cpp("out/model.gguf") as (client, _):
        assert client.post("/tokenize", json={"content": TEXT}).json()["tokens"] == expected
    with ollama("out") as client:
        body = {"model": "mine", "prompt": TEXT, "raw": True, "stream": False}
        answer = client.post("/api/generate", json=body | {"options": {"num_predict": 1}})
        assert answer.json()["prompt_eval_count"] == len(expected)


def export_with(template):
    """Exports a model with a published chat template to `out`, and returns its tokenizer."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(templates.save(Path("model"), template))
    tokenizer.backend_tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.save_pretrained("model")
    succeeds("export model out --format gguf")
    return tokenizer


def chat_of(roles):
    return [{"role": role, "content": f"Text {i}."} for i, role in enumerate(roles.split())]


def shown_by_ollama(client, messages, tools=None):
    body = {"model": "mine", "messages": messages, "tools": tools, "_debug_render_only": True}
    return client.post("/api/chat", json=body).json()["_debug_info"]["rendered_template"]


def test_the_modelfile_has_a_header_for_each_role_that_may_come_first(model):
    export_with("qwen2_5")
    written = Path("out/Modelfile").read_text()
    assert '<|im_start|>{{ if eq $first "user" }}user\n{{ end }}' in written
    assert '{{ if eq $first "assistant" }}assistant\n{{ end }}' in written
    assert '{{ if eq $first "tool" }}user\n<tool_response>\n{{ end }}' in written


@pytest.mark.slow
@pytest.mark.parametrize("template", ["qwen2_5", "qwen3", "llama3_1", "smollm2"])
def test_ollama_shows_each_message_in_its_own_role_whichever_comes_first(model, template):
    tokenizer = export_with(template)
    starts = "user assistant", "assistant", "tool assistant", "tool tool assistant", "tool"
    with ollama("out") as client:
        for system, start in product(("", "system"), starts):
            chat = chat_of(f"{system} {start} user")
            own = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
            assert shown_by_ollama(client, chat) == own


@pytest.mark.slow
@pytest.mark.parametrize(
    ("template", "tools"),
    [("mistral", None), ("llama3_1", [{"type": "function", "function": {"name": "f"}}])],
    ids=["it refuses any other start", "it takes any first message for the user's"],
)
def test_ollama_starts_with_an_empty_user_turn_where_the_template_needs_one(model, template, tools):
    tokenizer = export_with(template)
    chat = chat_of("assistant user")
    whole = [{"role": "user", "content": ""}, *chat]
    own = tokenizer.apply_chat_template(whole, tools, tokenize=False, add_generation_prompt=True)
    after_tools = own.rpartition("}")[2]  # Ollama spaces a tool's JSON in its own way
    with ollama("out") as client:
        assert shown_by_ollama(client, chat, tools).endswith(after_tools)


@pytest.mark.slow
def test_llama_cpp_scales_rope_as_llama_3_does(model):
    expected = model("llama3", attention_bias=False, mlp_bias=False)
    succeeds("export model a.gguf --format gguf")
    with llama_cpp("a.gguf") as (client, _):
        body = {"prompt": TOKENS[0], "n_predict": 1, "n_probs": 5, "temperature": 0}
        # The server gives no log-probs with half a character, and gives them before any bias.
        body["logit_bias"] = [[tiny.byte_tokenizer().encode("a")[0], 99]]
        found = client.post("/completion", json=body).json()
    logprobs = expected(torch.tensor(TOKENS)).logits[0, -1].log_softmax(-1)
    for each in found["completion_probabilities"][0]["top_logprobs"]:
        assert each["logprob"] == pytest.approx(logprobs[each["id"]].item(), abs=0.02)


@pytest.mark.slow
def test_llama_cpp_gives_our_greedy_replies(smollm, root, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = f"--dataset-path {root}/examples/word_problems/eval.jsonl"
    succeeds(f"generate --ckpt {smollm} {rows} --max-new-tokens 16 --output ours.jsonl")
    succeeds(f"export {smollm} a.gguf --format gguf")
    with llama_cpp("a.gguf") as (client, _):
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


@pytest.mark.slow
def test_ollama_answers_a_chat_and_calls_a_tool(smollm, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tools = [
        {
            "type": "function",
            "function": {"name": "book", "description": "Book a trip.", "parameters": CITY},
        }
    ]
    call = {"name": "book", "arguments": {"city": "Oslo", "days": 2}}
    ask, hello = ([{"role": "user", "content": text}] for text in ("Two days in Oslo.", "Hello!"))
    called = {"role": "assistant", "content": "", "tool_calls": [{"function": call}]}
    answered = [*ask, called, {"role": "tool", "content": "Done."}]
    rows = [
        {
            "messages": [*answered, {"role": "assistant", "content": "It is booked."}],
            "tools": tools,
        },
        {"messages": [*hello, {"role": "assistant", "content": "Ahoy."}]},
    ]
    Path("rows.json").write_text(json.dumps(rows))
    flags = "--lr 2e-4 --max-steps 12 --save-path run"
    succeeds(f"train --algo sft --ckpt {smollm} --dataset-path rows.json {flags}")
    succeeds("export run out --format gguf")
    with ollama("out") as client:

        def reply(messages, **more):
            body = {"model": "mine", "messages": messages, "stream": False} | more
            options = {"temperature": 0, "num_thread": 1, "num_predict": 64}
            answer = client.post("/api/chat", json=body | {"options": options})
            assert answer.is_success, answer.text
            return answer.json()["message"]

        assert reply(hello)["content"] == "Ahoy."
        assert call.items() <= reply(ask, tools=tools)["tool_calls"][0]["function"].items()
        assert reply(answered, tools=tools)["content"] == "It is booked."
