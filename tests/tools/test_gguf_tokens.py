"""llama.cpp and Ollama split text as an export's tokenizer does, or the export says where not."""

from pathlib import Path

import gguf
import pytest
import transformers
from tokenizers import normalizers

from helpers.commands import areno, succeeds
from helpers.gguf_models import save
from helpers.gguf_programs import llama_cpp, ollama, token_count_in_ollama, tokens_in_llama_cpp
from helpers.gguf_tokenizers import CASED, MARKED, PLAIN, TEXT, byte_level, sentencepiece

# Each name's `ignore_merges`, and a family that it runs with.
NAMED = {
    "llama-bpe": (True, "llama"),
    "dbrx": (False, "granite4"),
    "qwen2": (False, "qwen3"),
    "qwen35": (False, "qwen3.5"),
    "tekken": (True, "mistral"),
    "gpt-4o": (False, "llama"),
}
INSTRUCT = "{{ bos_token }}{% for m in messages %} {{ m.role }}: {{ m.content }}</s>{% endfor %}"


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def export(family, tokenizer):
    """Returns the tokenizer as AReno loads it, and what the export says."""
    return save(family, tokenizer=tokenizer), succeeds("export model out --format gguf")


def field(name):
    return gguf.GGUFReader("out/model.gguf").get_field(f"tokenizer.ggml.{name}").contents()


@pytest.mark.parametrize("name", NAMED)
def test_a_pre_tokenizer_is_given_its_own_name(name):
    ignore_merges, family = NAMED[name]
    _, said = export(family, byte_level(name, ignore_merges, normalizers.NFC()))
    assert field("pre") == name
    assert ("combining marks" in said) == (name in ("qwen35", "tekken", "gpt-4o"))


@pytest.mark.parametrize(
    ("tokenizer", "changes"),
    [
        (byte_level, {"name": "tekken"}),
        (byte_level, {"name": "qwen2", "ignore_merges": True}),
        (byte_level, {"name": "qwen2", "normalizer": normalizers.Lowercase()}),
        (byte_level, {"name": "qwen2", "add_prefix_space": True}),
        (byte_level, {"name": "qwen2", "use_regex": True}),
        (byte_level, {"name": "qwen2", "split": {"behavior": "contiguous"}}),
        (byte_level, {"name": "qwen2", "split": {"pattern": r"\p{L}+|\p{N}|\s+"}}),
        (sentencepiece, {"kind": "Llama", "dropped_merges": 1}),
    ],
)
def test_a_tokenizer_that_the_programs_would_not_follow_is_refused(tokenizer, changes):
    save("llama", tokenizer=tokenizer(**changes))
    result = areno("export model a.gguf")
    assert result.exit_code == 1 and "not written for the tokenizer" in result.output
    assert [path.name for path in Path().iterdir()] == ["model"]


def test_a_qwen_model_with_another_familys_tokenizer_is_named():
    assert "as Qwen2 does" in export("qwen3", byte_level("dbrx"))[1]


def test_a_token_that_swallows_spaces_is_named():
    tokenizer = byte_level("qwen2")
    tokenizer.add_tokens([transformers.AddedToken("<hungry>", rstrip=True)])
    assert "<hungry>" in export("qwen3", tokenizer)[1]


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMED)
def test_the_programs_split_text_as_the_tokenizer_does_except_where_the_export_says(name):
    ignore_merges, family = NAMED[name]
    tokenizer, said = export(family, byte_level(name, ignore_merges))
    in_llama_cpp = [MARKED] if "llama.cpp cuts" in said else []
    in_ollama = [MARKED] if "Ollama cuts" in said else in_llama_cpp
    texts = {text: tokenizer.encode(text) for text in (PLAIN, MARKED, CASED)}
    with llama_cpp("out/model.gguf") as client:
        assert [t for t in texts if tokens_in_llama_cpp(client, t) != texts[t]] == in_llama_cpp
    with ollama("out") as client:
        assert [t for t in texts if token_count_in_ollama(client, t) != len(texts[t])] == in_ollama


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gemma2", "gemma3", "gemma4-e2b", "mistral"])
def test_the_programs_follow_sentencepiece_across_special_tokens_and_white_space(family):
    is_mistral = family == "mistral"
    made = sentencepiece("Llama", chat_template=INSTRUCT) if is_mistral else None
    tokenizer, said = export(family, made)
    assert ("start a raw prompt with a space" in said) == is_mistral
    text = f"</s>{TEXT}</s> pay</s>pay"
    expected = tokenizer.encode(text, add_special_tokens=False)
    with llama_cpp("out/model.gguf") as client:
        assert tokens_in_llama_cpp(client, text) == expected
        assert client.post("/detokenize", json={"tokens": expected}).json()["content"] == text
    if family == "gemma4-e2b":  # Ollama's BPE may join a run of one character out of order
        text = text.replace(" " * 4, " " * 2)
    with ollama("out") as client:
        assert token_count_in_ollama(client, text) == len(tokenizer.encode(text))
