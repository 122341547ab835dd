"""What a reward function is given."""

from typing import Any

from pydantic import BaseModel


class RewardRecord(BaseModel):
    """One sample, as `reward_fn(record)` sees it."""

    prompt: str | list[dict[str, Any]]
    completion: str  # special tokens kept
    rendered_completion: str | None = None
    final_answer: str | None = None  # the completion without special tokens
    answer: Any = None
    messages: list[dict[str, Any]] = []
    tokens: list[int] = []
    logprobs: list[float] = []
    loss_mask: list[bool] = []
    source_record: dict[str, Any] = {}
    metadata: dict[str, Any] = {}

    @property
    def response_tokens(self) -> list[int]:
        return [token for token, own in zip(self.tokens, self.loss_mask, strict=True) if own]
