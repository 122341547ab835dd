"""A BPE tokenizer as GGUF metadata."""

import json
import re
from dataclasses import replace
from typing import Any

import gguf

from areno.internal import Source
from areno.plugin import Chat
from areno_tools.export.gguf.family import Family
from areno_tools.export.gguf.tokenizer_kinds import SPACE, TokenizerKind, byte_level, sentencepiece

_BYTE = re.compile("<0x[0-9A-F]{2}>")


def _description(source: Source) -> dict[str, Any]:
    return json.loads(source.tokenizer.backend_tokenizer.to_str())


def tokenizer_kind(source: Source, family: Family) -> TokenizerKind:
    """Raises `LookupError`, with the reason, if llama.cpp cannot follow the tokenizer."""
    if not hasattr(source.tokenizer, "backend_tokenizer"):
        raise LookupError(f"it loads as {type(source.tokenizer).__name__}, not from tokenizer.json")
    described = _description(source)
    if described["model"]["type"] != "BPE":
        raise LookupError(f"it is a {described['model']['type']} and not a BPE")
    if described["model"]["byte_fallback"]:
        kind = sentencepiece(described, _chats_start_with_token(source))
    else:
        kind = byte_level(described)
    kind = family.own_tokenizer(kind)
    for token in described["added_tokens"]:
        if token["lstrip"] or token["rstrip"] or token["single_word"]:
            difference = f"llama.cpp ignores the rules for the text around {token['content']}."
            return replace(kind, differences=(*kind.differences, difference))
    return kind


def _chats_start_with_token(source: Source) -> bool:
    if not (tokenizer := source.tokenizer).chat_template:
        return False
    first, *_ = Chat(tokenizer).encode_prompt([{"role": "user", "content": "a"}])
    return first in tokenizer.added_tokens_decoder


def adds_bos(source: Source) -> bool:
    return source.tokenizer.encode("a")[0] == source.tokenizer.bos_token_id


def add_vocabulary(writer: gguf.GGUFWriter, source: Source, family: Family) -> None:
    kind, model = tokenizer_kind(source, family), _description(source)["model"]
    known = {i: text for text, i in source.tokenizer.get_vocab().items()}
    texts = [known.get(token, f"[PAD{token}]") for token in range(family.hf.vocab_size)]
    added, types = source.tokenizer.added_tokens_decoder, gguf.TokenType
    merged = {left + right: rank for rank, (left, right) in [*enumerate(model["merges"])][::-1]}

    def type_of(token: int, text: str) -> gguf.TokenType:
        if token not in known:
            return types.UNUSED
        if model["byte_fallback"] and _BYTE.fullmatch(text):
            return types.BYTE
        # Gemma lists its runs of white space as added tokens too. As such, llama.cpp would not
        # print them as spaces, and Ollama would find the short ones within the long ones.
        is_white_space = model["byte_fallback"] and not text.strip(SPACE + "\n\t")
        if token not in added or (is_white_space and text in model["vocab"]):
            return types.NORMAL
        return types.CONTROL if added[token].special else types.USER_DEFINED

    writer.add_tokenizer_model(kind.model)
    writer.add_tokenizer_pre(kind.pre_tokenizer)
    writer.add_token_list(texts)
    writer.add_token_types([type_of(token, text) for token, text in enumerate(texts)])
    if kind.model != "llama":
        writer.add_token_merges([" ".join(pair) for pair in model["merges"]])
    if model["byte_fallback"]:  # the pair that spells the token with the best score is joined first
        writer.add_token_scores([-float(merged.get(text, len(model["merges"]))) for text in texts])
        writer.add_add_space_prefix(kind.adds_space)
    _add_special_tokens(writer, source, family)


def _add_special_tokens(writer: gguf.GGUFWriter, source: Source, family: Family) -> None:
    tokenizer = source.tokenizer
    is_rendered = family.is_always_rendered and tokenizer.chat_template  # Ollama would add a second
    writer.add_add_bos_token(adds_bos(source) and not is_rendered)
    if tokenizer.bos_token_id is not None:
        writer.add_bos_token_id(tokenizer.bos_token_id)
    ends = sorted(source.eos_ids, key=lambda token: (token != tokenizer.eos_token_id, token))
    adders = writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id
    for add, token in zip(adders, ends, strict=False):
        add(token)
    writer.add_array("tokenizer.ggml.eos_token_ids", ends)  # Ollama's own engine reads these
    if tokenizer.chat_template:
        writer.add_chat_template(tokenizer.get_chat_template())
