"""A dataset may be a file, a folder, a hub's id, a table or a loader function."""

import json
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import create_autospec

import datasets
import huggingface_hub
import pyarrow.feather
import pyarrow.parquet
import pytest

from areno.api import ArenoError
from areno.data.readers import as_rows
from helpers.commands import areno, lines, succeeds, write_rows
from helpers.rows import as_table, read, user

ROWS = [{"question": f"question {n}, please", "answer": f"00{n}"} for n in range(6)]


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
