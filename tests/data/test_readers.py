"""A plugin adds a file format through `areno_readers`, and core alone reads only JSON."""

from pathlib import Path

import datasets
import pandas
import pytest

from areno.api import ArenoError
from areno.data.locate import open_rows
from areno.data.readers import as_rows
from areno.plugins.registry import installed
from helpers.commands import lines, succeeds, write_rows
from helpers.rows import read

PLUGIN = """
from areno.plugin import ArenoError, DataFile, hookimpl, lazy

ARENO_API_VERSION = 4

def read_cards(file: DataFile):
    for card in file.text().splitlines():
        if not card:
            raise ArenoError(f"{file.path} has a blank card. Remove it.")
        question, answer = card.split(" = ")
        yield {"prompt": question, "answer": answer}

def read_columns(file: DataFile):
    return [{"expected": sorted({"prompt", "task", "other"} & set(file.columns))}]

@hookimpl
def areno_readers():
    return {".cards": lazy("THIS_MODULE:read_cards"), ".book": lazy("THIS_MODULE:read_columns")}
"""
CARDS = [{"prompt": "1 + 1", "answer": "2"}, {"prompt": "2 + 2", "answer": "4"}]


@pytest.fixture
def cards(project, install):
    install("cards", PLUGIN)
    Path("deck").mkdir()
    Path("deck/train.CARDS").write_bytes("1 + 1 = 2\r\n2 + 2 = 4\r\n".encode("utf-16"))
    Path("deck/test.cards").write_text("3 + 3 = 6")
    return "deck/train.CARDS"


def test_a_run_trains_on_a_plugins_format(cards):
    succeeds(f"run recipe.toml --dataset-path {cards} --epochs 1 --no-shuffle")
    assert {line["prompt"] for line in lines("out/samples.jsonl")} == {"1 + 1", "2 + 2"}


def test_a_plugins_format_is_found_in_a_folder_and_by_a_loader(cards):
    assert read("deck") == CARDS
    assert read("deck::test") == [{"prompt": "3 + 3", "answer": "6"}]
    assert open_rows("deck").place(1) == f"{cards}, row 2"
    Path("loader.py").write_text(
        "def load_training_dataset(path, default_loader, **_):\n"
        "    return default_loader(path).filter(lambda row: row['answer'] == '4')"
    )
    assert read(cards, loader="loader.py") == CARDS[1:]
    with pytest.raises(ArenoError, match=r"absent\.cards does not exist"):
        read("absent.cards")


def test_a_reader_is_told_the_columns(cards):
    Path("a.book").touch()
    assert read("a.book", columns=["Task"]) == [{"expected": ["prompt", "task"]}]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("\n1 = 1", r"^bad\.cards has a blank card\. Remove it\.$"),
        ("no answer", r"(?s)^The reader of bad\.cards failed:.*in read_cards.*ValueError"),
    ],
)
def test_a_readers_error_names_the_file(cards, text, message):
    Path("bad.cards").write_text(text)
    with pytest.raises(ArenoError, match=message):
        read("bad.cards")


@pytest.fixture
def core_alone(tmp_path, monkeypatch):
    others = [plugin for plugin in installed().plugins if plugin.distribution != "areno-data"]
    monkeypatch.setattr(installed(), "plugins", others)
    monkeypatch.chdir(tmp_path)
    Path("plain").mkdir()
    write_rows("plain/train.jsonl", CARDS)


def test_core_alone_reads_json_lists_and_loaders(core_alone):
    Path("loader.py").write_text(
        "def load_training_dataset(path, default_loader, **_): return [*default_loader(path)]"
    )
    path = "plain/train.jsonl"
    assert read(path) == read(path, loader="loader.py") == [*as_rows(CARDS, "a")] == CARDS


@pytest.mark.parametrize(
    ("path", "file"),
    [
        *((name, name) for name in ("a.csv", "a.xlsx", "a.parquet", "a.md", "a.zip")),
        ("plain", "plain/train-1.csv"),
        ("plain", "plain/state.json"),
        ("plain:main", "unread"),
        ("owner/name", "unread"),
    ],
)
def test_without_the_plugin_each_other_path_says_to_install_it(core_alone, path, file):
    Path(file).touch()
    with pytest.raises(ArenoError, match="Install areno-data"):
        read(path)


@pytest.mark.parametrize("call", ["load_dataset(path)", "default_loader(path).map(dict)"])
def test_without_the_plugin_a_loader_that_needs_it_says_so(core_alone, call):
    Path("loader.py").write_text(f"def f(path, default_loader, load_dataset, **_): return {call}")
    with pytest.raises(ArenoError, match="Install areno-data"):
        read("plain/train.jsonl", loader="loader.py:f")


@pytest.mark.parametrize("make", [pandas.DataFrame, datasets.Dataset.from_list])
def test_without_the_plugin_a_table_object_says_to_install_it(core_alone, make):
    with pytest.raises(ArenoError, match="Install areno-data"):
        as_rows(make(CARDS), "table")


def test_a_streamed_dataset_and_splits_without_train_are_refused():
    table = datasets.Dataset.from_list(CARDS)
    for given in (table.to_iterable_dataset(), datasets.DatasetDict(other=table)):
        with pytest.raises(ArenoError, match=f"is a {type(given).__name__}. Give a list"):
            as_rows(given, "table")
