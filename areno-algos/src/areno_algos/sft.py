"""This module implements supervised fine-tuning. Rows are packed into forests, with no padding."""

from typing import TYPE_CHECKING, Any

from areno.plugin import (
    Algorithm,
    ArenoError,
    Chat,
    Row,
    RunConfig,
    TrainSequence,
    as_chat,
    check_text_or_chat,
    encode_response,
    encode_text,
    encode_turns,
    tools_of,
)

if TYPE_CHECKING:
    from areno.plugin import Step


def _response(row: Row) -> Any:
    """Returns the row's `response`, or else its `answer`. An integer is converted to text."""
    response = row.get("answer") if row.get("response") is None else row["response"]
    return str(response) if type(response) is int else response


def _chat(row: Row) -> tuple[Any, int]:
    """Returns the row's whole chat, or None, and the index of the first message to train on."""
    if (
        row.get("messages") is None
        and "prompt" in row
        and isinstance(reply := row.get("response"), list)
    ):
        prompt = as_chat(row["prompt"])
        return prompt + reply, len(prompt)
    return row.get("messages"), 0


class SFTConfig(RunConfig):
    response_key: str | None = None
    """The column with the response to imitate."""
    text_key: str | None = None
    """The column with plain text to imitate."""


class SFT(Algorithm[SFTConfig]):
    config_type = SFTConfig

    def check(self, row: Row) -> None:
        if row.get("messages") is not None:
            check_text_or_chat(row, "messages")
            if isinstance(row["messages"], str):
                raise ArenoError("'messages' must be a list. Put plain text under 'text'.")
            if not any(message["role"] == "assistant" for message in row["messages"][1:]):
                raise ArenoError("'messages' has no turn with the role 'assistant' to train on.")
            return
        if (response := _response(row)) is not None and "prompt" in row:
            check_text_or_chat(row, "prompt")
            check_text_or_chat({"response": response}, "response")
        elif not (isinstance(row.get("text"), str) and row["text"].strip()):
            raise ArenoError(
                "a row needs 'messages', or 'prompt' and 'response', or 'text'. It has "
                f"{', '.join(map(repr, row)) or 'no keys'}: name them with --prompt-key, "
                "--response-key and the like."
            )

    def encode(self, row: Row, chat: Chat) -> list[TrainSequence]:
        messages, first = _chat(row)
        if messages is not None:
            return encode_turns(chat, messages, tools_of(row), first)
        if (response := _response(row)) is not None and "prompt" in row:
            return [encode_response(chat, row["prompt"], response, tools_of(row))]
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
