"""These helpers write and read the rows of a dataset."""

import csv
import io

from areno.data.locate import open_rows


def read(path, **options):
    return list(open_rows(str(path), **options))


def as_table(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows([list(rows[0]), *(row.values() for row in rows)])
    return text.getvalue()


def user(text):
    return {"role": "user", "content": text}


def reply(text):
    return {"role": "assistant", "content": text}


SHAREGPT = [
    {"from": "human", "value": "q"},
    {"from": "function_call", "value": '{"name": "f", "arguments": {"x": "01"}}'},
    {"from": "observation", "value": "r"},
    {"from": "gpt", "value": "a"},
]
