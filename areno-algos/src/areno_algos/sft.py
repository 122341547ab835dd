"""Supervised fine-tuning (SFT). Rows are packed into forests, with no padding."""

import operator
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import Field

from areno.plugin import (
    CHOSEN,
    Algorithm,
    ArenoError,
    Chat,
    Columns,
    Defaults,
    ModelRole,
    Row,
    Rows,
    SkipRow,
    TrainSequence,
    as_chat,
    check_text_or_chat,
    tools_of,
)
from areno_algos import chunks
from areno_algos.encoding import encode_response, encode_turns
from areno_algos.offline import OfflineConfig
from areno_algos.options import LossConfig
from areno_algos.row_kinds import LABEL_KEYS, are_to_imitate
from areno_algos.token_rows import encode_token_row

if TYPE_CHECKING:
    from areno.plugin import RowContext, Step

_TRIED_ROWS = 200
# A chunk has many times the trained tokens of a reply, and a second pass over it overfits sooner.
_FOR_DOCUMENTS = Defaults(lr=1.5e-5, batch_size=2, one_pass_rows=32)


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


class SFTConfig(LossConfig, OfflineConfig):
    response_key: Columns = None
    """The column with the response. Several, separated by commas, become a JSON object."""
    text_key: str | None = None
    """The column with plain text to imitate."""
    chunk_tokens: Annotated[int | None, CHOSEN] = Field(None, ge=0)
    """Cut plain text into chunks of this many tokens; 0 cuts none. Default: the context's."""


class SFT(Algorithm[SFTConfig]):
    config_type = SFTConfig
    defaults = Defaults(lr=1.5e-5, batch_size=8, one_pass_rows=1500)
    metric_for_best = "loss"
    _has_seen_rows = False

    def __init__(self, config: SFTConfig) -> None:
        super().__init__(config)
        self._own_loss = config.load_loss("sft", config.loss_params) if config.loss else None

    @classmethod
    def suits(cls, rows: Sequence[Row]) -> str | None:
        return "a text to imitate" if are_to_imitate(rows) else None

    def adapt_rows(self, rows: Rows, context: "RowContext") -> Rows:
        is_main, self._has_seen_rows = not self._has_seen_rows, True
        if is_main:
            self._score_fields_by_default(rows, context)
        config, tried = self.config, chunks.texts_of(rows, context, 1 + len(rows) // _TRIED_ROWS)
        if config.chunk_tokens == 0 or not next(tried, None):
            return rows
        longest = min(filter(None, (context.model_context_len, config.max_context_len)))
        limit = config.chunk_tokens or config.max_context_len
        limit = min(limit, longest) if limit else chunks.default_tokens(rows, context, longest)
        chunked = chunks.ChunkedRows(rows, context, limit)
        self.config = config.with_defaults(chunk_tokens=limit)
        if is_main and len(chunked) >= 2 * len(rows):
            self.defaults = _FOR_DOCUMENTS
        return chunked if chunked.cut_rows else rows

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
        elif text := row.get("text"):
            goes_on, may_cut = bool(row.get(chunks.GOES_ON)), self.config.chunk_tokens != 0
            rows = chunks.encode_chunks(chat, text, goes_on, may_cut)
        else:
            rows = [encode_token_row(row)]
        return self.config.within_limits(rows)

    def roles(self) -> list[ModelRole]:
        needs_ref = self._own_loss and self._own_loss.needs_ref
        return [ModelRole("ref", self.config.ckpt)] if needs_ref else []

    def step(self, step: "Step") -> None:
        from areno_algos.losses import sft, weighted_sft

        rows = _rows(step, is_weighted=bool(self._own_loss))
        if self.roles():
            for row, logprobs in zip(rows, step.score("ref", rows), strict=True):
                row.ref_logprobs = logprobs
        step.train(rows, self._own_loss or (weighted_sft if rows[0].advantages else sft))

    def evaluate(self, step: "Step") -> dict[str, float]:
        rows = _rows(step)
        tokens = sum(len(row.trained_indices()) for row in rows)
        total = sum(
            sum(map(operator.mul, scores, row.advantages)) if row.advantages else sum(scores)
            for row, scores in zip(rows, step.score("actor", rows), strict=True)
        )
        return {"loss": -total / tokens}

    def _score_fields_by_default(self, rows: Rows, context: "RowContext") -> None:
        """Where several columns are the response, evaluations give each one's accuracy."""
        with suppress(ArenoError):
            is_extraction = {"response", "answer"} & {*context.columns.several_in(rows[0])}
            if is_extraction and "eval_reward" not in self.config.model_fields_set:
                self.config = self.config.with_chosen(eval_reward=("fields",))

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


def _rows(step: "Step", is_weighted: bool = False) -> list[TrainSequence]:
    """Returns the step's rows. If any has weights in its `advantages`, all do."""
    rows = [row for example in step.examples for row in example.sequences]
    if not (is_weighted or any(row.advantages for row in rows)):
        return rows
    return [
        row.model_copy(update={"advantages": row.advantages or [1.0] * len(row.tokens)})
        for row in rows
    ]
