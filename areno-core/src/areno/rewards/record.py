"""The record that a reward function receives for each sample."""

from typing import Any, Literal, Self

from pydantic import BaseModel, Field

from areno.chat.replies import reply_in

ANSWER_KEYS = ("solutions", "answer")


class RewardEvent(BaseModel):
    """One thing that happened in an agent's episode."""

    type: Literal[
        "request", "assistant_text", "assistant_tool_call", "tool_result", "finish", "error"
    ]
    text: str | None = None
    name: str | None = None
    arguments: Any = None
    content: Any = None
    messages: list[dict[str, Any]] | None = None
    metadata: dict[str, Any] = {}


def _reply(fields: dict[str, Any]) -> str:
    """Derives the default `reply`, for a record that a program builds itself."""
    text = fields.get("final_answer")
    return reply_in(fields.get("completion", "") if text is None else text)


class RewardRecord(BaseModel):
    """One sample, as `reward_fn(record)` sees it."""

    prompt: str | list[dict[str, Any]]
    completion: str  # with its end token
    rendered_completion: str | None = None
    final_answer: str | None = None  # the completion without end and padding tokens
    reply: str = Field(default_factory=_reply)  # also without reasoning; "" if that never ends
    answer: Any = None
    messages: list[dict[str, Any]] = []
    tools: list[dict[str, Any]] = []
    trace: list[RewardEvent] = []
    tool_calls: list[dict[str, Any]] = []
    tool_results: list[dict[str, Any]] = []
    tokens: list[int] = []
    logprobs: list[float] = []
    loss_mask: list[bool] = []
    source_record: dict[str, Any] = {}
    metadata: dict[str, Any] = {}
    _prompt_text: str = ""  # as the model saw it

    @classmethod
    def of_row(cls, row: dict[str, Any], prompt_text: str, completion: str, **fields: Any) -> Self:
        """Returns the record of a sample of `row`. `prompt_text` is the rendered prompt."""
        of_row = {"prompt": row.get("prompt") or "", "answer": answer_of(row), "source_record": row}
        record = cls(completion=completion, rendered_completion=completion, **of_row | fields)
        record._prompt_text = prompt_text
        return record

    @property
    def response_tokens(self) -> list[int]:
        return [token for token, own in zip(self.tokens, self.loss_mask, strict=True) if own]


def answer_of(row: dict[str, Any]) -> Any:
    return row.get("answer") if row.get("solutions") is None else row["solutions"]


def prompt_text_of(record: RewardRecord) -> str:
    return record._prompt_text
