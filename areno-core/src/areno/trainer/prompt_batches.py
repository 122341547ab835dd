"""Batches of a dataset's prompts, for a program that has a training loop of its own."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from areno.base.errors import ArenoError
from areno.chat.chat import Chat
from areno.data.rows import Row, check_text_or_chat, errors_at


@dataclass(frozen=True)
class PromptItem:
    prompt: Any
    solutions: Any
    input_tokens: list[int]
    record: Row


@dataclass(frozen=True)
class PromptBatch:
    items: list[PromptItem]
    scanned: int
    skipped_long: int
    total_skipped_long: int

    @property
    def prompts(self) -> list[Any]:
        return [item.prompt for item in self.items]


def prompt_batches(
    dataset: Sequence[Row],
    chat: Chat,
    batch_size: int,
    max_prompt_tokens: int,
    prompt_key: str,
    solutions_key: str,
) -> Iterator[PromptBatch]:
    items: list[PromptItem] = []
    skipped = total_skipped = 0
    for index in range(len(dataset)):
        row = dataset[index]
        with errors_at(f"Row {index}"):
            check_text_or_chat(row, prompt_key)
            tokens = chat.encode_prompt(row[prompt_key])
        if len(tokens) > max_prompt_tokens:
            skipped, total_skipped = skipped + 1, total_skipped + 1
        else:
            items.append(PromptItem(row[prompt_key], row.get(solutions_key), tokens, row))
        if len(items) == batch_size or (items and index == len(dataset) - 1):
            yield PromptBatch(items, len(items) + skipped, skipped, total_skipped)
            items, skipped = [], 0
    if total_skipped == len(dataset) > 0:
        raise ArenoError(f"Every prompt is longer than max_prompt_tokens={max_prompt_tokens}.")
