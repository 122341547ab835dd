"""A byte-level BPE tokenizer as GGUF metadata."""

import json
from typing import Any

import gguf

from areno.internal import Source

_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+"
_SIGNS_AND_SPACES = r" ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_LLAMA3 = "|".join([_WORDS, r"\p{N}{1,3}", _SIGNS_AND_SPACES])
_QWEN2 = "|".join([_WORDS, r"\p{N}", _SIGNS_AND_SPACES])
# A GGUF file holds only a name for its pre-tokenizer. In llama.cpp, the name stands for a pattern,
# and for `ignore_merges`: whether a word that is in the vocabulary is taken whole.
# Three names are left out, since they would give a model other tokens than it was trained on:
# llama.cpp's "tekken" and "gpt-4o" cut words at combining marks, and Ollama 0.24 lacks "qwen35".
_NAMES = {(_LLAMA3, True): "llama-bpe", (_LLAMA3, False): "dbrx", (_QWEN2, False): "qwen2"}


def _description(source: Source) -> dict[str, Any]:
    return json.loads(source.tokenizer.backend_tokenizer.to_str())


def _steps(part: dict[str, Any] | None, key: str) -> list[dict[str, Any]]:
    return part.get(key, [part]) if part else []


def pre_tokenizer_of(source: Source) -> str | None:
    """Returns the name under which llama.cpp splits text as the tokenizer does, if there is one."""
    described = _description(source)
    model, normalizers = described["model"], _steps(described["normalizer"], "normalizers")
    # llama.cpp normalizes nothing. NFC, which Qwen has, changes only text with decomposed accents.
    if model["type"] != "BPE" or any(step["type"] != "NFC" for step in normalizers):
        return None
    *steps, last = _steps(described["pre_tokenizer"], "pretokenizers") or [{"type": None}]
    if last["type"] != "ByteLevel" or last["add_prefix_space"]:
        return None
    match steps, last["use_regex"], model["ignore_merges"]:
        case [], True, False:
            return "gpt-2"
        case [{"type": "Digits", "individual_digits": True}], True, False:
            return "smollm"
        case [{"type": "Split", "pattern": {"Regex": pattern}} as split], False, ignores_merges:
            keeps_matches = (split["behavior"], split["invert"]) in (
                ("Isolated", False),
                ("Removed", True),
            )
            return _NAMES.get((pattern, ignores_merges)) if keeps_matches else None
    return None


def adds_bos(source: Source) -> bool:
    return source.tokenizer.encode("a")[0] == source.tokenizer.bos_token_id


def add_vocabulary(writer: gguf.GGUFWriter, source: Source, size: int) -> None:
    tokenizer, kinds = source.tokenizer, gguf.TokenType
    texts, added = (
        {i: text for text, i in tokenizer.get_vocab().items()},
        tokenizer.added_tokens_decoder,
    )

    def kind(token: int) -> gguf.TokenType:
        if token in added:
            return kinds.CONTROL if added[token].special else kinds.USER_DEFINED
        return kinds.NORMAL if token in texts else kinds.UNUSED

    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(pre_tokenizer_of(source))
    writer.add_token_list([texts.get(token, f"[PAD{token}]") for token in range(size)])
    writer.add_token_types([*map(kind, range(size))])
    merges = _description(source)["model"]["merges"]
    writer.add_token_merges([each if isinstance(each, str) else " ".join(each) for each in merges])
    writer.add_add_bos_token(adds_bos(source))
    if tokenizer.bos_token_id is not None:
        writer.add_bos_token_id(tokenizer.bos_token_id)
    ends = sorted(source.eos_ids, key=lambda token: (token != tokenizer.eos_token_id, token))
    adders = writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id
    for add, token in zip(adders, ends, strict=False):
        add(token)
    if tokenizer.chat_template:
        writer.add_chat_template(tokenizer.get_chat_template())
