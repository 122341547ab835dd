"""The reader of JSON Lines and JSON arrays. Each row is parsed alone, and keeps its own types."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from areno.base.errors import ArenoError
from areno.base.text import read_text
from areno.chat.nesting import too_deep
from areno.data.rows import MAX_ROW_CHARACTERS, Row, Rows

_SURROGATE_ESCAPE = re.compile(r"\\u[dD][89a-fA-F]")
_SPACE = re.compile(r"\s*")
_decode = json.JSONDecoder().raw_decode


class JsonRows(Rows):
    def __init__(self, path: Path) -> None:
        self._path = path
        text = read_text(path, "dataset")
        first, _, rest = text.strip().partition("\n")
        ends = first[:1] + first.rstrip()[-1:]
        if (ends == "{}" and not first.startswith("{'")) or (ends == "[]" and rest):
            # Files that were joined have a byte-order mark at each seam.
            lines = [line.strip(" \t\ufeff") for line in text.split("\n")]
            self._lines = [number for number, line in enumerate(lines, 1) if line]
            self._texts = list(filter(None, lines))
        else:
            values = list(self._cut(text))
            self._lines, self._texts = [line for line, _ in values], [text for _, text in values]

    def __len__(self) -> int:
        return len(self._texts)

    def place(self, index: int) -> str:
        return f"{self._path}, line {self._lines[index]}"

    def row(self, index: int) -> Row:
        text, line = self._texts[index], self._lines[index]
        if len(text) > MAX_ROW_CHARACTERS and len(self) > 1:  # a lone object may wrap the rows
            raise self._fault(
                line, f"the row has over {MAX_ROW_CHARACTERS:,} characters. Split it."
            )
        row, end = self._parse(text, 0, line)
        if end < len(text):
            raise self._invalid(json.JSONDecodeError("Extra data", text, end), line)
        if isinstance(row, list) and row and all(isinstance(each, dict) for each in row):
            row = {"messages": row}
        if not isinstance(row, dict):
            raise self._fault(line, 'a row must be an object, like {"prompt": "..."}.')
        if _SURROGATE_ESCAPE.search(text):
            try:
                json.dumps(row, ensure_ascii=False).encode()
            except UnicodeEncodeError as error:
                half = ascii(error.object[error.start])
                raise self._fault(line, f"{half} is half a character. Remove it.") from error
        return row

    def _cut(self, text: str) -> Iterator[tuple[int, str]]:
        """Yields the line and text of each value in an array, or in a series of JSON values."""

        def skip(position: int) -> int:
            return _SPACE.match(text, position).end()  # type: ignore[union-attr]

        start = skip(0)
        in_array = text.startswith("[", start)
        start, line, counted = skip(start + in_array), 1, 0
        while not (text.startswith("]", start) if in_array else start == len(text)):
            line, counted = line + text.count("\n", counted, start), start
            _, end = self._parse(text, start, 1, line)
            yield line, text[start:end]
            start = skip(end)
            if in_array and not text.startswith("]", start):
                if not text.startswith(",", start):
                    raise self._invalid(
                        json.JSONDecodeError("Expecting ',' or ']'", text, start), 1
                    )
                start = skip(start + 1)
        if in_array and (rest := skip(start + 1)) < len(text):
            raise self._invalid(json.JSONDecodeError("Extra data", text, rest), 1)

    def _parse(self, text: str, start: int, first_line: int, line: int = 0) -> tuple[Any, int]:
        try:
            return _decode(text, start)
        except json.JSONDecodeError as error:
            raise self._invalid(error, first_line) from error
        except RecursionError as error:
            raise self._fault(line or first_line, str(too_deep("the row"))) from error
        except ValueError as error:  # a number of thousands of digits
            raise self._fault(line or first_line, f"cannot be read: {error}") from error

    def _invalid(self, error: json.JSONDecodeError, first_line: int) -> ArenoError:
        return self._fault(
            first_line + error.lineno - 1,
            f"not valid JSON ({error.msg}, column {error.colno}). Give one object on each line, "
            "or one array of objects.",
        )

    def _fault(self, line: int, cause: str) -> ArenoError:
        return ArenoError(f"{self._path}, line {line}: {cause}")
