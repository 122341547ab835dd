"""JSON files that are one object, with the rows somewhere inside it."""

from collections.abc import Iterable, Iterator
from typing import Any

from areno.internal import first_split, split_of
from areno.plugin import ArenoError, DataFile, Layout, Row, Rows

_USUAL_KEYS = {
    *("data", "dataset", "rows", "records", "items", "examples", "instances", "samples"),
    *("results", "entries", "conversations", "chats", "dialogues", "questions"),
}
_SHARED_KEYS = ("system", "system_prompt", "system_message", "tools")  # they hold for each row
_NO_ANSWER = "The text does not say."
_DEEPEST = 3


class Wrapper(Layout):
    """Rows under a key, under a split's name or under their ids, or a table by columns."""

    def matches(self, first: Row, rows: Rows, file: DataFile) -> bool:
        return len(rows) == 1 and bool(_by_columns(first, file) or _lists_in(first, file))

    def read(self, rows: Rows, file: DataFile) -> Iterable[Row]:
        if table := _by_columns(wrapper := rows[0], file):
            return table
        lists = _lists_in(wrapper, file)
        key = _chosen(lists, file)
        shared = {name: wrapper[name] for name in _SHARED_KEYS if name in wrapper}
        rest = dict.fromkeys((*lists, *wrapper))
        others = ", ".join(
            [repr(n) for n in rest if n not in (key, key.split(".")[0], *shared)][:8]
        )
        file.say(
            f"Reading the rows under {key!r} of {file.path}"
            + (f", and not {others}." if others else ".")
            + (" To choose, add ::KEY to the path." if len(lists) > 1 else "")
        )
        return (shared | row if isinstance(row, dict) else row for row in map(_as_row, lists[key]))


class Squad(Layout):
    """SQuAD's articles, whose paragraphs have questions. A prompt starts with its paragraph."""

    def matches(self, first: Row, rows: Rows, file: DataFile) -> bool:
        match first:
            case {"paragraphs": [{"context": str(), "qas": list()}, *_]}:
                return True
        return False

    def read(self, rows: Rows, file: DataFile) -> Iterator[Row]:
        for paragraph in (each for article in rows for each in article["paragraphs"]):
            for asked in paragraph["qas"]:
                given = asked.get("answers") or [_NO_ANSWER] * bool(asked.get("is_impossible"))
                answers = [*dict.fromkeys(a["text"] if isinstance(a, dict) else a for a in given)]
                row = {"prompt": f"{paragraph['context']}\n\n{asked['question']}"}
                yield row | ({"response": answers[0], "answer": answers} if answers else {})


def _by_columns(wrapper: Row, file: DataFile) -> list[Row] | None:
    """Reads a dict of columns, the forms of pandas's `to_json`, and rows under their ids."""
    values = [*wrapper.values()]
    match wrapper:
        case {"columns": [str(), *_] as names, "data": [list(), *_] as table}:
            return [dict(zip(names, cells, strict=True)) for cells in table]
    if all(isinstance(value, dict) for value in values):
        if _has_columns(wrapper, file) and all(map(str.isdigit, index := values[0])):
            return [{name: column.get(key) for name, column in wrapper.items()} for key in index]
        is_by_id = len(values) > 1 and not any(map(_is_split, wrapper))
        if is_by_id and all(_has_columns(value, file) for value in values):
            return [{"id": key} | row for key, row in wrapper.items()]
    is_table = all(isinstance(value, list) and len(value) == len(values[0]) for value in values)
    columns = [value for name, value in wrapper.items() if name.lower() in file.columns]
    if is_table and any(column and isinstance(column[0], str | list) for column in columns):
        return [dict(zip(wrapper, cells, strict=True)) for cells in zip(*values, strict=True)]
    return None


def _lists_in(wrapper: Row, file: DataFile, depth: int = 1) -> dict[str, list[Any]]:
    """Returns the lists of rows in `wrapper`, by their dotted keys. An example has none."""
    found = {}
    for key, value in wrapper.items():
        if isinstance(value, list) and value and _holds_rows(key, value, file):
            found[key] = value
        elif key.lower() in file.columns and value and not _describes_rows(key, wrapper):
            return {}
        elif _is_split(key) and isinstance(value, dict) and (table := _by_columns(value, file)):
            found[key] = table
        elif isinstance(value, dict) and depth < _DEEPEST:
            inner = _lists_in(value, file, depth + 1)
            found |= {f"{key}.{name}": rows for name, rows in inner.items()}
    return found


def _describes_rows(key: str, wrapper: Row) -> bool:
    return key == "text" and any(isinstance(wrapper.get(name), list) for name in ("data", "rows"))


def _holds_rows(key: str, values: list[Any], file: DataFile) -> bool:
    if not isinstance(row := _as_row(values[0]), dict):
        return False
    if key.lower() in file.columns and {"role", "from"} & row.keys():
        return False  # these are the messages of one chat
    is_nested_chat = isinstance(values[0], list)
    return is_nested_chat or key.lower() in _USUAL_KEYS or _has_columns(row, file) or _is_split(key)


def _chosen(lists: dict[str, list[Any]], file: DataFile) -> str:
    if named := file.part.take(lists):
        return named
    if file.part.name and len(lists) > 1:
        present = ", ".join(map(repr, [*lists][:8]))
        raise ArenoError(f"{file.path} has no rows under {file.part.name!r}, only {present}.")
    if wanted := first_split(file.part.splits, lists, file.path):
        return wanted
    ranks = {"train": 2, None: 1}
    return max(lists, key=lambda key: (ranks.get(split_of(key), 0), len(lists[key])))


def _as_row(value: Any) -> Any:
    match value:
        case {"row_idx": int(), "row": dict(row)}:  # as the hub's viewer gives them
            return row
        case [{"role": _} | {"from": _}, *_]:
            return {"messages": value}
    return value


def _has_columns(row: Row, file: DataFile) -> bool:
    return any(key.lower() in file.columns for key in row)


def _is_split(key: str) -> bool:
    return key.isalpha() and bool(split_of(key))
