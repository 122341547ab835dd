"""JSON files and tables read the same however they were saved."""

import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from areno.api import ArenoError
from helpers.commands import areno, write_rows
from helpers.rows import as_table, read


@given(
    prompts=st.lists(st.text().filter(str.strip), min_size=1, max_size=4),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"]),
    newline=st.sampled_from(["\n", "\r\n", "\r", "\n \n"]),
    array=st.booleans(),
    indent=st.sampled_from([None, 2]),
)
def test_json_reads_the_same_however_saved(tmp_path, prompts, encoding, newline, array, indent):
    rows = [{"prompt": prompt, "answer": "007"} for prompt in prompts]
    pieces = [json.dumps(row, ensure_ascii=False, indent=indent) for row in rows]
    text = f"[{f',{newline}'.join(pieces)}]" if array else newline.join(pieces)
    (tmp_path / "rows").write_bytes(text.encode(encoding))
    assert read(tmp_path / "rows") == rows


@given(
    cells=st.lists(st.text('ab7 ,;\t"\né').filter(str.strip), min_size=1, max_size=4),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    delimiter=st.sampled_from(",;\t|"),
    above=st.sampled_from(["", "\n", "My questions, spring; v2\n\n", "Text\n", "sep={}\n"]),
    below=st.sampled_from(["", "\n\n", "{}\n"]),
)
def test_tables_read_the_same_however_saved(tmp_path, cells, encoding, delimiter, above, below):
    rows = [{"prompt": cell, "answer": "007"} for cell in cells]
    text = above.format(delimiter) + as_table(rows, delimiter=delimiter) + below.format(delimiter)
    (tmp_path / "rows.csv").write_bytes(text.encode(encoding))
    assert read(tmp_path / "rows.csv") == rows


@given(
    st.binary() | st.text('{}[]",:;prompt1 \n').map(str.encode) | st.just(b"[" * 100_000),
    st.sampled_from(["rows.json", "rows.csv", "rows.tsv", "rows.parquet", "rows.arrow"])
    | st.sampled_from(["rows.xlsx", "rows.txt", "rows.zip", "rows.json.gz", "rows.tar", "rows"]),
)
def test_any_bytes_give_rows_or_a_message_that_names_the_file(tmp_path, content, name):
    (tmp_path / name).write_bytes(content)
    try:
        assert all(isinstance(row, dict) for row in read(tmp_path / name))
    except ArenoError as error:
        assert str(tmp_path / name) in str(error)


def test_no_row_changes_anothers_types(tmp_path):
    rows = [{"a": 1, "b": {"x": 1}}, {"a": 2.5, "b": {"y": "2024-01-02"}}, {"a": "007"}]
    write_rows(tmp_path / "rows.jsonl", rows)
    assert repr(read(tmp_path)) == repr(rows)


def test_tabs_with_no_quoting_keep_their_quotes(tmp_path):
    (tmp_path / "rows.tsv").write_text('prompt\tanswer\n"Go", she said\t1\n')
    assert read(tmp_path / "rows.tsv") == [{"prompt": '"Go", she said', "answer": "1"}]


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("a.csv", "prompt,answer\nq,1\nq, more,1\n", "a.csv, line 3: 3 cells"),
        ("a.csv", 'prompt,answer\n"q\nq",1\n\nTotal\n', "a.csv, line 5: 1 cells"),
        ("a.csv", 'prompt,answer\n"q,1\nq,2\n', "a.csv, line 2: unexpected end"),
        ("a.csv", "prompt,prompt\nq,1\n", "two columns are named 'prompt'"),
        ("a.csv", "prompt,answer\nq,1\n,2\n,3\n", "line 3: 'prompt' is empty"),
        ("a.csv", "task,gold\nq,1\n", "('task', 'gold') with --prompt-key"),
        ("a.json", '[\n\n{"prompt": 3}\n]', "a.json, line 3: 'prompt' must"),
        ("a.json", '[\n{"prompt": "q"}\n{"prompt": "q"}\n]', "a.json, line 3: not valid JSON"),
        ("a.jsonl", '{"prompt": "q", "x": ' + "[" * 70 + "]" * 70 + "}", "more than 64 deep"),
        ("a.jsonl", '{"prompt": "q", "x": ' + "[" * 10**6 + "}", "more than 64 deep"),
        ("a.jsonl", json.dumps({"prompt": "q" * 16_000_001}), "over 16,000,000 characters"),
        ("a.xlsx", "", "Cannot read the dataset a.xlsx"),
    ],
    ids=lambda value: value[:30],
)
def test_a_bad_file_names_its_line_and_cause(project, no_weights, name, text, words):
    Path(name).write_text(text)
    assert words in areno(f"run recipe.toml --dataset-path {name}").output


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("a.csv", "Problem,Set 3\nquestion,answer\nq,1\n", [["q", "1"]]),
        ("a.csv", "a,b\n1,x\n2,y\n3,question\n", [["1", "x"], ["2", "y"], ["3", "question"]]),
        ("a.csv", 'prompt,"answer, final"\nq,  1\n', [["q", "  1"]]),
        ("a.tsv", 'prompt\tanswer\n"a\t1\nb\t2\n5"\t3\n', [['"a', "1"], ["b", "2"], ['5"', "3"]]),
    ],
)
def test_ambiguous_tables_are_read_as_written(tmp_path, name, text, expected):
    (tmp_path / name).write_text(text)
    assert [list(row.values()) for row in read(tmp_path / name)] == expected
