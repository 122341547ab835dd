"""Datasets as people have them."""

import csv
import io
import json
import re
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import create_autospec

import datasets
import huggingface_hub
import pyarrow.feather
import pyarrow.parquet
import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st

import tiny
from areno.api import ArenoError
from areno.chat.chat import Chat
from areno.data.layouts import ColumnMapper
from areno.data.locate import as_rows, open_rows
from areno.run import data
from commands import areno, lines, succeeds, write_rows

ROWS = [{"question": f"question {n}, please", "answer": f"00{n}"} for n in range(6)]


def read(path, **options):
    return list(open_rows(str(path), **options))


def as_table(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows([list(rows[0]), *(row.values() for row in rows)])
    return text.getvalue()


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
    st.sampled_from(["rows.json", "rows.csv", "rows.tsv", "rows.parquet", "rows.arrow"]),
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


def save_as(kind):
    table = datasets.Dataset.from_list(ROWS)
    Path("d").mkdir()
    if kind in ("csv", "tsv"):
        Path(f"d/a.{kind}").write_text(as_table(ROWS, delimiter={"csv": ";", "tsv": "\t"}[kind]))
    elif kind == "parquet":
        pyarrow.parquet.write_table(table.data.table, "d/a.parquet")
    elif kind == "arrow":
        pyarrow.feather.write_feather(table.data.table, "d/a.arrow")
    elif kind == "disk":
        datasets.DatasetDict(train=table, test=table.select([0])).save_to_disk("d")
    else:
        write_rows("d/train-0.jsonl", ROWS[:2])
        Path("d/train-1.json").write_text(json.dumps(ROWS[2:]))
        write_rows("d/test.jsonl", ROWS[:1])
    return next(Path("d").glob("a.*"), "d")


@pytest.mark.parametrize("kind", ["csv", "tsv", "parquet", "arrow", "disk", "folder"])
def test_every_format_reaches_the_reward_as_written(project, kind):
    Path("reward.py").write_text("def reward_fn(r): return r.answer == f'00{r.prompt[9]}'")
    succeeds(f"run recipe.toml --dataset-path {save_as(kind)} --epochs 1 --no-shuffle")
    seen = {line["prompt"]: line["reward"] for line in lines("out/samples.jsonl")}
    assert list(seen.items()) == [(row["question"], 1) for row in ROWS]
    if kind in ("disk", "folder"):
        assert read("d::test") == ROWS[:1]


@pytest.fixture
def hub_repository(project, monkeypatch):
    """A folder laid out as the hub's GSM8K is."""
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", project / "cache")
    card = "---\nconfigs:\n"
    for config, rows in {"main": ROWS, "socratic": ROWS[:2]}.items():
        Path("repo", config).mkdir(parents=True)
        card += f"- config_name: {config}\n  data_files:\n"
        for split, part in {"train": rows, "test": rows[:1]}.items():
            pyarrow.parquet.write_table(
                pyarrow.Table.from_pylist(part), f"repo/{config}/{split}.parquet"
            )
            card += f"  - split: {split}\n    path: {config}/{split}.parquet\n"
    Path("repo/README.md").write_text(card + "---\n")
    return project / "repo"


def test_a_hub_id_is_resolved_and_names_a_config_and_a_split(hub_repository, monkeypatch):
    info = create_autospec(huggingface_hub.dataset_info, return_value=SimpleNamespace(id="repo"))
    monkeypatch.setattr(huggingface_hub, "dataset_info", info)
    assert read("gsm8k:main") == read("gsm8k") == ROWS
    assert read("gsm8k:socratic") == ROWS[:2]
    assert read("gsm8k:main:test") == ROWS[:1]
    assert read("gsm8k:main:train[:3]") == ROWS[:3]
    with pytest.raises(ArenoError, match="'other' not found"):
        read("gsm8k:other")


def test_modelscope_serves_models_and_data_and_never_falls_back(hub_repository, ckpt, monkeypatch):
    import modelscope

    download = create_autospec(modelscope.snapshot_download)
    download.side_effect = lambda **o: {"model": ckpt, "dataset": hub_repository}[o["repo_type"]]
    monkeypatch.setattr(modelscope, "snapshot_download", download)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda *_, **__: pytest.fail("hf"))
    command = "run recipe.toml --model-hub modelscope --ckpt a/b --dataset-path c/d:main --epochs 1"
    succeeds(command)
    assert len(lines("out/samples.jsonl")) == 8 * len(ROWS)
    download.side_effect = OSError("no such repository")
    assert "ModelScope did not give it: no such" in areno(f"{command} --save-path other").output


@pytest.mark.parametrize(
    "body",
    [
        "[{'prompt': row['question'].upper()} for row in default_loader(path)]",
        "default_loader(path).map(lambda row: {'prompt': row['question'].upper()})",
    ],
)
def test_a_loader_function_makes_the_rows(project, body):
    write_rows("rows.jsonl", ROWS)
    Path("loader.py").write_text(f"def mine(path, default_loader, **_): return {body}")
    succeeds("run recipe.toml --dataset-loader-fn loader.py:mine --max-steps 1 --no-shuffle")
    assert lines("out/samples.jsonl")[0]["prompt"] == "QUESTION 0, PLEASE"


def user(text):
    return {"role": "user", "content": text}


def reply(text):
    return {"role": "assistant", "content": text}


CALL = {"type": "function", "function": {"name": "f", "arguments": {"x": "01"}}}
SHAREGPT = [
    {"from": "human", "value": "q"},
    {"from": "function_call", "value": '{"name": "f", "arguments": {"x": "01"}}'},
    {"from": "observation", "value": "r"},
    {"from": "gpt", "value": "a"},
]
TOOL_CHAT = [user("q"), reply("") | {"tool_calls": [CALL]}, {"role": "tool", "content": "r"}]


@pytest.mark.parametrize(
    ("keys", "written", "expected"),
    [
        (
            {},
            {" Question": "q", "ANSWER": 7, "Level": 1},
            {"prompt": "q", "answer": 7, "level": 1, "Level": 1},
        ),
        ({}, {"prompt": "q", "completion": "a"}, {"response": "a"}),
        (
            {},
            {"instruction": "i", "input": "x", "output": "a"},
            {"prompt": "i\n\nx", "response": "a"},
        ),
        (
            {},
            {"instruction": "i", "input": "", "history": [["h", "b"]], "system": "s"},
            {"prompt": [{"role": "system", "content": "s"}, user("h"), reply("b"), user("i")]},
        ),
        (
            {},
            {"messages": json.dumps([user("q"), reply("a")])},
            {"prompt": [user("q")], "answer": "a"},
        ),
        ({}, {"messages": [user("q") | {"tool_calls": None}]}, {"prompt": [user("q")]}),
        (
            {},
            {"conversations": SHAREGPT, "tools": '[{"name": "f"}]'},
            {
                "messages": [*TOOL_CHAT, reply("a")],
                "tools": [{"type": "function", "function": {"name": "f"}}],
            },
        ),
        (
            {},
            {"conversations": SHAREGPT[:1], "chosen": SHAREGPT[3]},
            {"prompt": [user("q")], "chosen": [reply("a")]},
        ),
        (
            {"prompt": "text", "answer": "Label"},
            {"text": "q", "label": 0, "question": "no"},
            {"prompt": "q", "answer": 0},
        ),
    ],
)
def test_layouts(keys, written, expected):
    row = ColumnMapper(keys)(written)
    assert {key: row.get(key) for key in expected} == expected


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("a.csv", "prompt,answer\nq,1\nq, more,1\n", "a.csv, line 3: 3 cells"),
        ("a.csv", 'prompt,answer\n"q\nq",1\n\nTotal\n', "a.csv, line 5: 1 cells"),
        ("a.csv", 'prompt,answer\n"q,1\nq,2\n', "a.csv, line 2: unexpected end"),
        ("a.csv", "prompt,prompt\nq,1\n", "two columns are named 'prompt'"),
        ("a.csv", "prompt,answer\nq,1\n,2\n", "line 3: 'prompt' must be non-empty"),
        ("a.csv", "task,gold\nq,1\n", "('task', 'gold') with --prompt-key"),
        ("a.json", '[\n{"prompt": "q"},\n{"prompt": 3}\n]', "a.json, line 3: 'prompt' must"),
        ("a.json", '[\n{"prompt": "q"}\n{"prompt": "q"}\n]', "a.json, line 3: not valid JSON"),
        ("a.jsonl", '{"prompt": "q", "x": ' + "[" * 70 + "]" * 70 + "}", "more than 64 deep"),
        ("a.jsonl", '{"prompt": "q", "x": ' + "[" * 10**6 + "}", "more than 64 deep"),
        ("a.jsonl", json.dumps({"prompt": "q" * 16_000_001}), "over 16,000,000 characters"),
        ("a.xlsx", "", "Save it as CSV"),
    ],
    ids=lambda value: value[:30],
)
def test_a_bad_file_names_its_line_and_cause(project, no_weights, name, text, words):
    Path(name).write_text(text)
    assert words in areno(f"run recipe.toml --dataset-path {name}").output


def test_a_large_file_is_not_tokenised_first_and_a_late_bad_row_costs_only_itself(
    project, monkeypatch
):
    rows = [{"prompt": f"q{n}"} for n in range(20_000)]
    rows[1] = {"prompt": [{"role": "robot", "content": "x"}]}
    write_rows("rows.jsonl", rows)
    Path("t.jinja").write_text(
        "{{ raise_exception('no robots') if messages[0].role == 'robot' }}" + tiny.TEMPLATE
    )
    encoded, encode = [], Chat.encode_prompt
    monkeypatch.setattr(Chat, "encode_prompt", lambda *a: encoded.append(1) or encode(*a))
    output = succeeds("run recipe.toml --max-steps 2 --no-shuffle --chat-template t.jinja")
    assert len(encoded) < data.PROBED_ROWS + 20
    assert "rows.jsonl, line 2" in output and "Skipped 1 rows" in output


@pytest.mark.parametrize("lora", [False, True])
def test_the_system_prompt_and_template_go_with_the_checkpoint(project, lora):
    Path("t.jinja").write_text(tiny.TEMPLATE.replace("<|end|>", "<|stop|>"))
    system = 'say "{{ é }}" \\n\nplease'
    with Path("recipe.toml").open("a") as file:
        file.write(f"system_prompt = {json.dumps(system)}\n")
    succeeds(f"run recipe.toml --max-steps 1 --chat-template t.jinja {'--lora-rank 2' * lora}")
    if lora:
        succeeds("export out/final merged --merge")
    saved = "merged" if lora else "out/final"
    render = transformers.AutoTokenizer.from_pretrained(saved).apply_chat_template
    assert (
        render([user("q")], tokenize=False)
        == f"<|turn|>system\n{system}<|stop|>\n<|turn|>user\nq<|stop|>\n"
    )
    assert "please" not in render([{"role": "system", "content": "own"}], tokenize=False)
    assert transformers.GenerationConfig.from_pretrained(saved).eos_token_id == [0, 2]


def test_a_dry_run_shows_what_is_trained_and_writes_nothing(project, ckpt, no_weights):
    write_rows("chats.jsonl", [{"conversations": SHAREGPT}, {"prompt": "q" * 99, "response": "a"}])
    before = set(project.iterdir())
    output = succeeds(
        f"train --algo sft --ckpt {ckpt} --dataset-path chats.jsonl --dry-run --max-context-len 100"
    )
    assert re.findall("«(.*?)»", output, re.S)[1:] == [
        "??name?: ?f?, ?arguments?: ??x?: ?01???<|end|>",
        "a<|end|>",
    ]
    assert "1 are over 100" in output and "GB for weights" in output
    output = succeeds("run recipe.toml --dry-run --reward 2*regex=answer")
    assert "2.25 (reward 0.25, regex 1)" in output
    assert set(project.iterdir()) == before


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("gsm8k/train.jsonl", "--algo gspo --reward math --max-new-tokens 2"),
        ("gsm8k/test.jsonl", "--algo sft"),
        ("gsm8k", "--algo sft"),
        ("sft/glaive_toolcall_en_demo.json", "--algo sft"),
        ("preference/dpo_en_demo.json", "--algo dpo"),
    ],
)
@pytest.mark.parametrize("template", [None, "qwen3"])
def test_the_published_files_train_with_no_loader(project, own_ckpt, shared, name, flags, template):
    tiny.edit_json(own_ckpt / "config.json", max_position_embeddings=4096)
    flags += f" --chat-template {shared}/chat_templates/{template}.jinja" if template else ""
    succeeds(
        f"train --ckpt {own_ckpt} --dataset-path {shared / name} --save-path out "
        f"--max-steps 1 --batch-size 2 {flags}"
    )
    assert lines("out/metrics.jsonl")[0]["train/sequence_tokens"] > 100


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("a.csv", "Problem,Set 3\nquestion,answer\nq,1\n", [["q", "1"]]),
        ("a.csv", "a,b\n1,x\n2,y\n3,question\n", [["1", "x"], ["2", "y"], ["3", "question"]]),
        ("a.csv", 'prompt,"answer, final"\nq,  1\n', [["q", "  1"]]),
        ("a.tsv", 'prompt\tanswer\n"a\t1\nb\t2\n5"\t3\n', [['"a', "1"], ["b", "2"], ['5"', "3"]]),
    ],
)
def test_tables_that_could_be_misread(tmp_path, name, text, expected):
    (tmp_path / name).write_text(text)
    assert [list(row.values()) for row in read(tmp_path / name)] == expected


def test_a_folders_split_is_its_innermost_and_a_copy_is_not_read_twice(tmp_path):
    (inner := tmp_path / "train_test_split").mkdir()
    write_rows(inner / "train.jsonl", ROWS[1:])
    write_rows(inner / "test.jsonl", ROWS[:1])
    (tmp_path / "dataset_info.json").write_text("{}")
    assert read(tmp_path) == ROWS[1:]
    (inner / "train.csv").write_text(as_table(ROWS))
    with pytest.raises(ArenoError, match="two formats"):
        read(tmp_path)


def test_a_pandas_table_has_no_nan_and_no_arrays():
    rows = [{"input": "x", "chat": [user("q")]}, {"input": None, "chat": [user("r")]}]
    assert list(as_rows(datasets.Dataset.from_list(rows).to_pandas(), "t")) == rows


def test_a_named_column_beats_the_usual_ones():
    written = {"messages": [user("m"), reply("old")], "prompt": "p", "new": "n", "solutions": 1}
    assert "messages" not in ColumnMapper({"response": "new"})(written)
    assert not {"messages", "prompt"} & ColumnMapper({"text": "new"})(written).keys()
    assert ColumnMapper({"answer": "new"})(written)["solutions"] == "n"
    assert ColumnMapper({"messages": "messages"})(written)["prompt"] == [user("m")]
