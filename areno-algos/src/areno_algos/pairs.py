"""Preference data: rows with a chosen reply and a rejected one."""

import math
import re
from collections.abc import Sequence
from itertools import accumulate
from statistics import fmean
from typing import Any

from areno.plugin import (
    ArenoError,
    Chat,
    Row,
    SkipRow,
    TrainSequence,
    as_chat,
    check_text_or_chat,
    tools_of,
)
from areno_algos.encoding import encode_response, encode_text, encode_turns

SIDES = ("chosen", "rejected")
_SPEAKER = re.compile(r"(?:^\s*|\n\n)(Human|Assistant): ?")  # as in Anthropic's HH-RLHF


def chats_of(row: Row) -> tuple[list[Any], int]:
    """Returns the chosen and rejected chats, and the index of the first message that differs."""
    chats = []
    for side in map(row.__getitem__, SIDES):
        side = [{"role": "assistant", "content": side}] if isinstance(side, str) else side
        is_reply = "prompt" in row and side[0]["role"] == "assistant"
        chats.append(as_chat(row["prompt"]) + side if is_reply else side)
    differ = (i for i, (a, b) in enumerate(zip(*chats, strict=False)) if a != b)
    return chats, next(differ, min(map(len, chats)) - 1)


def has_texts(row: Row) -> bool:
    return all(isinstance(row[side], str) for side in SIDES)


def transcript_of(text: str) -> list[Row] | None:
    before, *rest = _SPEAKER.split(text)
    turns = zip(rest[::2], rest[1::2], strict=True)
    chat = [{"role": "user" if by == "Human" else "assistant", "content": t} for by, t in turns]
    return chat if not before and len(chat) > 1 else None


def check_pair(row: Row) -> None:
    for side in SIDES:
        check_text_or_chat(row, side)
    if row["chosen"] == row["rejected"]:
        raise SkipRow("'chosen' and 'rejected' are the same.")
    if has_texts(row) and "prompt" not in row:
        if row["chosen"].split()[0] != row["rejected"].split()[0]:
            check_text_or_chat(row, "prompt")  # they do not hold it themselves
    elif "prompt" in row:
        check_text_or_chat(row, "prompt")
    if not has_texts(row):
        chats, first = chats_of(row)
        if not first or any(chat[first]["role"] != "assistant" for chat in chats):
            raise ArenoError("the chats must start alike, and part at an assistant turn.")


def encode_pair(row: Row, chat: Chat) -> list[TrainSequence]:
    """Returns the chosen side and then the rejected one."""
    tools = tools_of(row)
    if has_texts(row):
        texts = [row[side] for side in SIDES]
        if "prompt" in row:
            return [encode_response(chat, row["prompt"], text, tools) for text in texts]
        row = dict(zip(SIDES, map(transcript_of, texts), strict=True))
        if not (all(row.values()) and chat.tokenizer.chat_template):
            return _after_shared_start(chat, texts)
    chats, first = chats_of(row)
    return [_as_one_row(encode_turns(chat, each, tools, first)) for each in chats]


def _after_shared_start(chat: Chat, texts: list[str]) -> list[TrainSequence]:
    """Encodes two texts that hold their own prompt, and trains each from where they part."""
    pair = [encode_text(chat, text).tokens for text in texts]
    differ = (i for i, (a, b) in enumerate(zip(*pair, strict=False)) if a != b)
    shared = next(differ, min(map(len, pair)) - 1)
    return [TrainSequence(tokens=tokens, prompt_len=shared) for tokens in pair]


def _as_one_row(rows: list[TrainSequence]) -> TrainSequence:
    """Joins the contexts of a chat whose template rewrites history, so that they count as one."""
    if any(row.advantages for row in rows):
        raise ArenoError("in a pair a reply's weight can only be 0 or 1.")
    return TrainSequence(
        tokens=[token for row in rows for token in row.tokens],
        prompt_mask=[in_prompt for row in rows for in_prompt in row.prompt_mask],
        restarts=[*accumulate(len(row.tokens) for row in rows[:-1])],
    )


def pair_metrics(scores: Sequence[float], label_smoothing: float = 0.0) -> dict[str, float]:
    """Returns the loss and the accuracy of `scores`, which alternate between the two sides."""
    margins = [a - b for a, b in zip(scores[::2], scores[1::2], strict=True)]
    softplus = (max(-m, 0) + math.log1p(math.exp(-abs(m))) + label_smoothing * m for m in margins)
    # A tie, as before training, counts as half.
    return {
        "loss": fmean(softplus),
        "pair_accuracy": fmean((m > 0) + (m == 0) / 2 for m in margins),
    }
