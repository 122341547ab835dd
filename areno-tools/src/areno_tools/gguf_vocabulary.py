"""This module describes a byte-level BPE tokenizer in GGUF's terms."""

import json
from typing import Any

import gguf

from areno.internal import Source

# llama.cpp knows each way of splitting text by a name. These tell its patterns apart.
_BY_DIGITS = {r"|\p{N}{1,3}|": "llama-bpe", r"|\p{N}|": "qwen2"}


def _description(source: Source) -> dict[str, Any]:
    return json.loads(source.tokenizer.backend_tokenizer.to_str())


def pre_tokenizer_of(source: Source) -> str | None:
    described = _description(source)
    outer = described["pre_tokenizer"] or {"type": None}
    steps = outer.get("pretokenizers", [outer])
    if described["model"]["type"] != "BPE" or steps[-1]["type"] != "ByteLevel":
        return None
    match [step["type"] for step in steps[:-1]]:
        case [] if steps[0]["use_regex"]:
            return "gpt-2"
        case ["Digits"] if steps[0]["individual_digits"]:
            return "smollm"
        case ["Split"]:
            pattern = steps[0]["pattern"].get("Regex", "")
            return next((name for part, name in _BY_DIGITS.items() if part in pattern), None)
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
