"""Preference data: rows with a chosen reply and a rejected one."""

import math
import re
from collections.abc import Sequence
from statistics import fmean
from typing import Any

from areno.plugin import ArenoError, Row, SkipRow, as_chat, check_text_or_chat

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


def pair_metrics(scores: Sequence[float], label_smoothing: float = 0.0) -> dict[str, float]:
    """Returns the loss and the accuracy of `scores`, which alternate between the two sides."""
    margins = [a - b for a, b in zip(scores[::2], scores[1::2], strict=True)]
    softplus = (max(-m, 0) + math.log1p(math.exp(-abs(m))) + label_smoothing * m for m in margins)
    # A tie, as before training, counts as half.
    return {
        "loss": fmean(softplus),
        "pair_accuracy": fmean((m > 0) + (m == 0) / 2 for m in margins),
    }
