"""Supervised fine-tuning. Rows are packed into forests, with no padding."""

import json
from typing import TYPE_CHECKING, Any

from areno.plugin import (
    Algorithm,
    ArenoError,
    Chat,
    Row,
    RunConfig,
    TrainSequence,
    check_text_or_chat,
    encode_response,
    encode_text,
    encode_turns,
)

if TYPE_CHECKING:
    from areno.plugin import Step


def tools_of(row: Row) -> list[Any] | None:
    """Datasets often hold the tools' schemas as JSON text."""
    tools = row.get("tools") or None
    try:
        return json.loads(tools) if isinstance(tools, str) else tools
    except ValueError as error:
        raise ArenoError(f"'tools' is not valid JSON: {error}") from error


class SFT(Algorithm[RunConfig]):
    config_type = RunConfig

    def check(self, row: Row) -> None:
        if row.get("messages") is not None:
            check_text_or_chat(row, "messages")
            if isinstance(row["messages"], str):
                raise ArenoError("'messages' must be a list. Put plain text under 'text'.")
            if not any(message["role"] == "assistant" for message in row["messages"][1:]):
                raise ArenoError("'messages' has no turn with the role 'assistant' to train on.")
            return
        key = "response" if row.get("response") is not None else "text"
        if not (isinstance(row.get(key), str) and row[key].strip()):
            raise ArenoError(
                "a row needs 'messages', or 'prompt' and the text 'response', or 'text'. "
                f"It has {', '.join(map(repr, row)) or 'no keys'}."
            )
        if key == "response":
            check_text_or_chat(row, "prompt")

    def encode(self, row: Row, chat: Chat) -> list[TrainSequence]:
        if row.get("messages") is not None:
            return encode_turns(chat, row["messages"], tools_of(row))
        if row.get("response") is not None:
            return [encode_response(chat, row["prompt"], row["response"])]
        return [encode_text(chat, row["text"])]

    def step(self, step: "Step") -> None:
        from areno_algos.losses import sft

        step.train(_rows(step), sft)

    def evaluate(self, step: "Step") -> dict[str, float]:
        rows = _rows(step)
        tokens = sum(len(row.trained_indices()) for row in rows)
        return {"loss": -sum(map(sum, step.score("actor", rows))) / tokens}


def _rows(step: "Step") -> list[TrainSequence]:
    return [row for example in step.examples for row in example.sequences]
