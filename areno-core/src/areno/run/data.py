"""Dataset files, and the batches of prompts that a run takes from them."""

import json
import random
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from areno.chat import Chat
from areno.errors import ArenoError
from areno.run.text import read_text

Row = dict[str, Any]

_SURROGATE_ESCAPE = re.compile(r"\\ud[89a-f]", re.IGNORECASE)


@dataclass(frozen=True)
class Example:
    row: Row
    place: str  # its file and line, for messages
    prompt_tokens: list[int]


def read_rows(path: Path) -> list[tuple[str, Row]]:
    """Each row of a JSON Lines file or a JSON array, after its place in the file."""
    if path.suffix.lower() in (".csv", ".tsv", ".parquet", ".arrow", ".xlsx") and path.exists():
        raise ArenoError(f"{path}: datasets are read from JSONL or JSON. Convert it to JSONL.")
    text = read_text(path, "dataset")
    if text.lstrip().startswith("["):
        rows = [(f"{path}, row {n}", row) for n, row in enumerate(_parse(text, path, 1), 1)]
    else:
        lines = enumerate(text.split("\n"), 1)
        rows = [(f"{path}, line {n}", _parse(line, path, n)) for n, line in lines if line.strip()]
    if not rows:
        raise ArenoError(f"The dataset {path} has no rows.")
    for place, row in rows:
        _check_row(place, row)
    return rows


def _parse(text: str, path: Path, first_line: int) -> Any:
    try:
        content = json.loads(text)
        if _SURROGATE_ESCAPE.search(text):
            json.dumps(content, ensure_ascii=False).encode()
        return content
    except UnicodeEncodeError as error:
        half = ascii(error.object[error.start])
        line = first_line + text.count("\n", 0, max(0, text.lower().find(half.strip("'"))))
        raise ArenoError(f"{path}, line {line}: {half} is half a character. Remove it.") from error
    except json.JSONDecodeError as error:
        raise ArenoError(
            f"{path}, line {first_line + error.lineno - 1}: not valid JSON ({error.msg}, column "
            f"{error.colno}). Give one object on each line, or one array of objects."
        ) from error
    except (RecursionError, ValueError) as error:
        raise ArenoError(f"{path}, line {first_line}: cannot be read: {error}") from error


def _is_message(message: Any) -> bool:
    if not (isinstance(message, dict) and isinstance(message.get("role"), str)):
        return False
    return isinstance(message.get("content"), str | list) or bool(message.get("tool_calls"))


def _check_row(place: str, row: Any) -> None:
    if not isinstance(row, dict):
        raise ArenoError(f'{place}: a row must be an object, like {{"prompt": "..."}}.')
    if "prompt" not in row:
        found = ", ".join(map(repr, row)) or "none"
        raise ArenoError(f"{place}: no 'prompt' key. Rename one of its keys ({found}).")
    prompt = row["prompt"]
    if isinstance(prompt, list):
        valid = all(map(_is_message, prompt))
    else:
        valid = isinstance(prompt, str) and not prompt.isspace()
    if not (prompt and valid):
        raise ArenoError(
            f"{place}: 'prompt' must be non-empty text, or messages with 'role' and 'content'."
        )


class Dataset:
    """Rows are tokenised as they are reached, so a large file starts at once."""

    def __init__(self, path: Path, rows: list[tuple[str, Row]], chat: Chat, limit: int) -> None:
        self.path = path
        self.limit = limit
        self.too_long: set[int] = set()
        self._rows = rows
        self._chat = chat

    def __len__(self) -> int:
        """The rows not yet known to be too long."""
        return len(self._rows) - len(self.too_long)

    def __iter__(self) -> Iterator[Example]:
        return self._examples(range(len(self._rows)))

    def batches(self, size: int, shuffle: random.Random | None) -> Iterator[list[Example]]:
        """One epoch. Its last batch may be short."""
        order = list(range(len(self._rows)))
        if shuffle:
            shuffle.shuffle(order)
        examples = self._examples(order)
        while batch := list(islice(examples, size)):
            yield batch

    def _examples(self, order: Iterable[int]) -> Iterator[Example]:
        for index in order:
            place, row = self._rows[index]
            try:
                tokens = self._chat.encode_prompt(row["prompt"])
            except (ValueError, TypeError) as error:
                raise ArenoError(f"{place}: {error}") from error
            if len(tokens) <= self.limit:
                yield Example(row, place, tokens)
            else:
                self.too_long.add(index)
        if not len(self):
            raise ArenoError(
                f"Every prompt in {self.path} is longer than {self.limit} tokens. Raise "
                "--max-prompt-tokens (and --max-context-len, if set), or shorten them."
            )
