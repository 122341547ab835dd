"""Adds tokens to a checkpoint's tokenizer, and rows for them to its embeddings."""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, cast

import torch
from tokenizers import AddedToken

from areno.base.errors import ArenoError
from areno.checkpoint.source import Source
from areno.checkpoint.stored import TensorSlice


def token_ids(source: Source, texts: Iterable[str]) -> list[int]:
    ids = []
    for text in texts:
        if len(pieces := source.tokenizer.encode(text, add_special_tokens=False)) != 1:
            raise ArenoError(
                f"{text!r} is {len(pieces)} tokens of {source.name}, not one. Give it to "
                "--add-tokens to make it one."
            )
        ids += pieces
    return ids


def add_tokens(source: Source, tokens: Sequence[AddedToken]) -> list[int]:
    """Gives each token an id and a row unless it has both, and returns the ids."""
    tokenizer = source.tokenizer
    known, ids = tokenizer.get_vocab(), []
    spellings = [tokenizer.encode(token.content, add_special_tokens=False) for token in tokens]
    size = vocab_size(source)
    for token, pieces in zip(tokens, spellings, strict=True):
        if len(pieces) == 1 and pieces[0] < size and tokenizer.decode(pieces) == token.content:
            ids += pieces  # the vocabulary may spell it in other characters, as it does a space
            continue
        if token.content not in known:
            tokenizer.add_tokens([token], special_tokens=token.special)
        ids.append(new := cast(int, tokenizer.convert_tokens_to_ids(token.content)))
        if token.content not in known or new >= size:
            source.new_rows[new] = [piece for piece in pieces if piece < size]
    if len(tokenizer) > len(known):
        _save_tokenizer(source)
    if max(ids, default=0) >= size:
        resize(source, max(ids) + 1)
    return ids


def _save_tokenizer(source: Source) -> None:
    """Keeps the config in a form that `transformers` 4 reads, as `save_pretrained` would not."""
    tokenizer, config = source.tokenizer, source.side_json("tokenizer_config.json")
    added = tokenizer.added_tokens_decoder.items()
    config["added_tokens_decoder"] = {i: token.__getstate__() for i, token in added}
    if isinstance(config.get("extra_special_tokens"), list):
        config["additional_special_tokens"] = config.pop("extra_special_tokens")
    if config.get("tokenizer_class") == "TokenizersBackend":
        config["tokenizer_class"] = "PreTrainedTokenizerFast"
    source.side_files[Path("tokenizer_config.json")] = json.dumps(config, indent=2).encode()
    source.side_files[Path("tokenizer.json")] = tokenizer.backend_tokenizer.to_str().encode()


def add_new_tokens(source: Source, texts: Iterable[str]) -> None:
    """Adds the tokens that the user has asked for, and marks them to be trained."""
    unique = [*dict.fromkeys(texts)]
    source.added_tokens = add_tokens(
        source, [AddedToken(text, normalized=False) for text in unique]
    )
    for text, token in zip(unique, source.added_tokens, strict=True):
        # A byte-level tokenizer takes an added token's letters from U+00A1 to U+0143 for bytes.
        if (decoded := str(source.tokenizer.decode([token]))).strip() != text.strip():
            raise ArenoError(
                f"The tokenizer of {source.name} would decode the token {text!r} as {decoded!r}. "
                "Spell it without accented letters."
            )


def _sized(source: Source) -> dict[str, Any]:
    text = source.config.get("text_config") or {}
    return text if "vocab_size" in text else source.config


def vocab_size(source: Source) -> int:
    if not isinstance(size := _sized(source).get("vocab_size"), int):
        raise ArenoError(f"The config.json of {source.name} has no vocab_size. Add it.")
    return size


def resize(source: Source, size: int) -> None:
    source.stored_vocab_size = source.stored_vocab_size or vocab_size(source)
    for part in (_sized(source), source.config):
        if "vocab_size" in part:
            part["vocab_size"] = size


def with_new_rows(source: Source, stored: Any) -> Any:
    """Returns the stored embeddings or head with a row for every token.

    A new token starts as the mean of the tokens that spelt it, and so means much the same. Any
    other new row is the mean of all.
    """
    is_unchanged = not (source.new_rows or source.stored_vocab_size)
    if is_unchanged or stored.get_shape()[0] != (source.stored_vocab_size or vocab_size(source)):
        return stored
    old, size = stored[...], vocab_size(source)
    mean = old.mean(0, keepdim=True)
    new = torch.cat([old[:size], mean.expand(max(0, size - len(old)), *old.shape[1:])])
    for token, pieces in source.new_rows.items():
        new[token] = old[pieces].mean(0) if pieces else mean[0]
    return TensorSlice(new)
