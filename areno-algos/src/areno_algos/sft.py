"""Supervised fine-tuning (SFT). Rows are packed into forests, with no padding."""

import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from areno.plugin import (
    Algorithm,
    ArenoError,
    Chat,
    Defaults,
    Row,
    SkipRow,
    TrainSequence,
    as_chat,
    check_text_or_chat,
    tools_of,
)
from areno_algos.encoding import encode_response, encode_text, encode_turns
from areno_algos.offline import OfflineConfig
from areno_algos.row_kinds import LABEL_KEYS, are_to_imitate
from areno_algos.token_rows import encode_token_row

if TYPE_CHECKING:
    from areno.plugin import Step


def _response(row: Row) -> Any:
    """Returns the row's `response`, or else its `answer`. An integer is converted to text."""
    response = row.get("answer") if row.get("response") is None else row["response"]
    return str(response) if type(response) is int else response


def _chat(row: Row) -> tuple[Any, int]:
    """Returns the row's whole chat, or None, and the index of the first message to train on."""
    if (messages := row.get("messages")) is None:
        if "prompt" in row and isinstance(reply := row.get("response"), list):
            prompt = as_chat(row["prompt"])
            return prompt + reply, len(prompt)
    elif messages[-1]["role"] != "assistant" and row.get("response"):
        check_text_or_chat({"response": (reply := _response(row))}, "response")
        turns = reply if isinstance(reply, list) else [{"role": "assistant", "content": reply}]
        return messages + turns, 0
    return messages, 0


def _check_replies(messages: list[Row]) -> None:
    if not (replies := [message for message in messages if message["role"] == "assistant"]):
        raise ArenoError("'messages' has no turn with the role 'assistant' to train on.")
    if not (replies := [reply for reply in replies if reply.get("weight", 1)]):
        raise SkipRow("every reply has a weight of 0.")
    fields = "content", "reasoning_content", "tool_calls"
    if not any(str(reply.get(field, "")).strip() for reply in replies for field in fields):
        raise ArenoError("the reply is empty.")


class SFTConfig(OfflineConfig):
    response_key: str | None = None
    """The column with the response to imitate."""
    text_key: str | None = None
    """The column with plain text to imitate."""


class SFT(Algorithm[SFTConfig]):
    config_type = SFTConfig
    defaults = Defaults(lr=1.5e-5, batch_size=8, one_pass_rows=1500)
    metric_for_best = "loss"

    @classmethod
    def suits(cls, rows: Sequence[Row]) -> str | None:
        return "a text to imitate" if are_to_imitate(rows) else None

    def check(self, row: Row) -> None:
        self._skip_if_labelled_false(row)
        if row.get("messages") is not None:
            check_text_or_chat(row, "messages")
            if isinstance(row["messages"], str):
                raise ArenoError("'messages' must be a list. Put plain text under 'text'.")
        elif (response := _response(row)) is not None and "prompt" in row:
            check_text_or_chat(row, "prompt")
            check_text_or_chat({"response": response}, "response")
        elif not (isinstance(row.get("text"), str) and row["text"].strip()):
            if row.get("input_ids") is None:
                raise ArenoError(_lacking(row))
            encode_token_row(row)
        messages, first = _chat(row)
        if messages is not None:
            _check_replies(messages[max(first, 1) :])

    def encode(self, row: Row, chat: Chat) -> list[TrainSequence]:
        self._skip_if_labelled_false(row)
        messages, first = _chat(row)
        if messages is not None:
            rows = encode_turns(chat, messages, tools_of(row), first)
        elif "prompt" in row and (response := _response(row)) is not None:
            rows = [encode_response(chat, row["prompt"], response, tools_of(row))]
        else:
            rows = [encode_text(chat, text) if (text := row.get("text")) else encode_token_row(row)]
        return self.config.within_limits(rows)

    def step(self, step: "Step") -> None:
        from areno_algos.losses import sft, weighted_sft

        rows = _rows(step)
        step.train(rows, weighted_sft if rows[0].advantages else sft)

    def evaluate(self, step: "Step") -> dict[str, float]:
        rows = _rows(step)
        tokens = sum(len(row.trained_indices()) for row in rows)
        total = sum(
            sum(map(operator.mul, scores, row.advantages)) if row.advantages else sum(scores)
            for row, scores in zip(rows, step.score("actor", rows), strict=True)
        )
        return {"loss": -total / tokens}

    def _skip_if_labelled_false(self, row: Row) -> None:
        """Skips what unpaired preference data, as for KTO, gives as an example of a bad reply."""
        named = (self.config.response_key or self.config.answer_key or "").lower()
        for key, value in row.items():
            is_flag = key in {*LABEL_KEYS} - {named} and str(value).lower() in ("true", "false")
            # Only a flag counts as read. Beside the response "No", it is the answer and no verdict.
            if is_flag and str(row[key]).lower() == "false" and not _says_no(row):
                raise SkipRow(f"its '{key}' is false. To train on it, rename that column.")


def _says_no(row: Row) -> bool:
    replies = dict.get(row, "response"), dict.get(row, "answer")  # without counting them as read
    return any(str(reply).strip(" .\n").lower() in ("no", "false") for reply in replies)


def _lacking(row: Row) -> str:
    for keys in (("prompt", "response"), ("messages",), ("text",)):
        if row.keys() >= {*keys}:
            return f"'{keys[-1]}' is empty."
    return (
        "a row needs 'messages', or 'prompt' and 'response', or 'text', or 'input_ids'. It has "
        f"{', '.join(map(repr, row))[:1000] or 'no keys'}: name them with --prompt-key, "
        "--response-key and the like."
    )


def _rows(step: "Step") -> list[TrainSequence]:
    """Returns the step's rows. If any has weights in its `advantages`, all do."""
    rows = [row for example in step.examples for row in example.sequences]
    if not any(row.advantages for row in rows):
        return rows
    return [
        row.model_copy(update={"advantages": row.advantages or [1.0] * len(row.tokens)})
        for row in rows
    ]
