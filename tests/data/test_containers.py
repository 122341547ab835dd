"""Workbooks, compressed files, archives, documents, and files that are something else."""

import bz2
import datetime
import gzip
import io
import json
import lzma
import pickle
import sqlite3
import tarfile
import zipfile
from pathlib import Path

import openpyxl
import pandas
import pytest
import xlwt
import zstandard
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from areno.api import ArenoError
from areno.data.locate import open_rows
from areno_data import archives
from helpers.commands import write_rows
from helpers.rows import as_table, read

FAULTS = Path(__file__).parents[1] / "fixtures" / "faults"
ROWS = [{"prompt": f"Größe {n}?", "answer": f"00{n}"} for n in range(4)]
LINES = "".join(json.dumps(row) + "\n" for row in ROWS).encode()
COMPRESSORS = {"gz": gzip, "bz2": bz2, "xz": lzma, "zst": zstandard}


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save_book(path="a.xlsx", **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return book


def cells(rows):
    return [list(rows[0]), *(list(row.values()) for row in rows)]


def save_zip(path, files):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)


def test_the_files_that_people_sent_are_read():
    assert read(FAULTS / "xlsx_file.xlsx") == [
        {"question": "What is the sky's colour?", "answer": "It is blue today."}
    ]
    text = (FAULTS / "plain_text_file.txt").read_text()
    assert read(FAULTS / "plain_text_file.txt") == [{"text": text}]


@pytest.mark.parametrize("suffix", ["xlsx", "ods", "xls"])
def test_each_kind_of_workbook_gives_the_rows(suffix):
    if suffix == "xls":
        sheet = (book := xlwt.Workbook()).add_sheet("a")
        for number, row in enumerate(cells(ROWS)):
            for column, cell in enumerate(row):
                sheet.write(number, column, cell)
        book.save("a.xls")
    else:
        pandas.DataFrame(ROWS).to_excel(f"a.{suffix}", index=False)
    assert read(f"a.{suffix}") == ROWS


@settings(max_examples=30)
@given(
    texts=st.lists(st.text("ab7 ,;\né").map(str.strip).filter(bool), min_size=1, max_size=4),
    above=st.sampled_from([[], [[]], [["My questions"], []], [["Spring", "v2", "x"], []]]),
    left=st.integers(0, 2),
)
def test_a_sheet_reads_the_same_wherever_its_table_stands(texts, above, left):
    rows = [{"prompt": text, "answer": "007"} for text in texts]
    save_book(Sheet=[*above, *([None] * left + row for row in cells(rows)), []])
    assert read("a.xlsx") == rows


def test_cells_are_the_text_that_they_show_and_errors_name_the_row():
    day = datetime.datetime(2024, 2, 1)
    values = [3, 0.1 + 0.2, 12.5, 10**14, day, day.replace(hour=9), True, None]
    save_book(S=[["Title"], ["prompt", "answer"], *(["q", value] for value in values)])
    assert [row["answer"] for row in read("a.xlsx")] == [
        *("3", "0.3", "12.5", "100000000000000", "2024-02-01", "2024-02-01 09:00:00", "TRUE", "")
    ]
    assert open_rows("a.xlsx").place(1) == "a.xlsx, sheet 'S' row 4"


def test_a_cell_that_is_merged_downwards_holds_for_each_row():
    book = save_book(S=[["prompt", "answer"], ["a", "yes"], ["b"], ["c", "no"]])
    book["S"].merge_cells("B2:B3")
    book.save("a.xlsx")
    assert [row["answer"] for row in read("a.xlsx")] == ["yes", "yes", "no"]


def test_sheets_with_one_header_are_joined_and_the_others_are_named(capsys):
    notes = [["Step", "Note"], *[["1", "Fill it in"]] * 9]
    save_book(Help=notes, Jan=cells(ROWS[:2]), Feb=cells(ROWS[2:3]), Test=cells(ROWS[3:]))
    assert read("a.xlsx") == ROWS[:3]
    assert "Reading 'Jan', 'Feb' of a.xlsx, and not 'Help', 'Test'." in capsys.readouterr().err
    assert read("a.xlsx::feb") == ROWS[2:3]
    assert read("a.xlsx", splits=["test"]) == ROWS[3:]
    with pytest.raises(ArenoError, match="no sheet 'Mar', only 'Help', 'Jan'"):
        read("a.xlsx::Mar")


def test_a_sheets_split_counts_before_its_size():
    save_book(Train=cells(ROWS[:1]), Test=cells([row | {"text": "x"} for row in ROWS]))
    assert read("a.xlsx") == ROWS[:1] and len(read("a.xlsx", splits=["test"])) == 4


def test_a_formula_with_no_value_is_refused():
    save_book(S=[["prompt", "answer"], ["q", "=1+1"]])
    with pytest.raises(ArenoError, match="cell B2 was never calculated"):
        read("a.xlsx")


def test_a_stray_cell_in_the_far_corner_is_refused():
    book = save_book(S=cells(ROWS))
    book["S"]["XFD1048576"] = "x"
    book.save("a.xlsx")
    with pytest.raises(ArenoError, match=r"a\.xlsx: Cell limit"):
        read("a.xlsx")


@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_a_compressed_file_is_read_whole_or_not_at_all(suffix):
    compress, middle = COMPRESSORS[suffix].compress, LINES.index(b"\n") + 1
    Path(name := f"a.jsonl.{suffix}").write_bytes(
        compress(LINES[:middle]) + compress(LINES[middle:])
    )
    assert read(name) == ROWS
    assert open_rows(name).place(2) == f"{name}, line 3"
    assert open_rows(name).folder(0) == Path()
    Path(name).write_bytes(compress(LINES)[:-9])
    with pytest.raises(ArenoError, match=f"Cannot read the dataset {name}"):
        read(name)


def test_a_folder_reads_compressed_shards_beside_plain_ones():
    Path("d").mkdir()
    write_rows("d/train-0.jsonl", ROWS[:2])
    Path("d/train-1.csv.gz").write_bytes(gzip.compress(as_table(ROWS[2:]).encode()))
    Path("d/test.jsonl.gz").write_bytes(gzip.compress(LINES))
    assert read("d") == read("d::test") == ROWS


def test_an_archive_is_read_as_its_folder_would_be(capsys):
    picture = io.BytesIO()
    Image.new("RGB", (2, 2)).save(picture, "PNG")
    files = {"set/train.jsonl": LINES + b"{broken}", "set/test.csv": as_table(ROWS[:1]).encode()}
    files |= {"set/README.md": b"Hello", "__MACOSX/set/._train.jsonl": b"\0"}
    files |= {"set/a.png": picture.getvalue()}
    save_zip("a.zip", files)
    with tarfile.open("a.tar.gz", "w:gz") as archive:
        for name, content in files.items():
            (member := tarfile.TarInfo(name)).size = len(content)
            archive.addfile(member, io.BytesIO(content))
    for name in ("a.zip", "a.tar.gz"):
        rows = open_rows(name)
        assert [rows[index] for index in range(4)] == ROWS
        assert (rows.folder(0) / "a.png").is_file()
        with pytest.raises(ArenoError, match=f"^{name}/set/train.jsonl, line 5: not valid"):
            rows[4]
        assert f"Reading train.jsonl of {name}, and not test.csv." in capsys.readouterr().err
        assert read(f"{name}::test") == ROWS[:1]


def test_an_archive_neither_follows_a_link_nor_writes_outside(tmp_path):
    write_rows("mine.jsonl", [{"prompt": "private"}])
    for name, member in (("a.tar", "rows.jsonl"), ("b.tar", f"../../..{tmp_path}/new.jsonl")):
        with tarfile.open(name, "w") as archive:
            link = tarfile.TarInfo("link.jsonl")
            link.type, link.linkname = tarfile.SYMTYPE, str(tmp_path / "mine.jsonl")
            archive.addfile(link)
            (info := tarfile.TarInfo(member)).size = len(LINES)
            archive.addfile(info, io.BytesIO(LINES))
    assert read("a.tar") == ROWS
    with pytest.raises(ArenoError, match="outside the destination"):
        read("b.tar")
    assert not Path("new.jsonl").exists()


@pytest.mark.parametrize("name", ["a.jsonl.gz", "a.zip", "a.tgz"])
def test_a_file_that_unpacks_to_too_much_is_refused(name, monkeypatch):
    monkeypatch.setattr(archives, "available_bytes", lambda: 4_000_000)
    Path("a.jsonl").write_bytes(content := b" " * 3_000_000)
    Path("a.jsonl.gz").write_bytes(gzip.compress(content))
    save_zip("a.zip", {"a.jsonl": content})
    with tarfile.open("a.tgz", "w:gz") as archive:
        archive.add("a.jsonl")
    with pytest.raises(ArenoError, match="unpacks to over"):
        read(name)


def test_a_folder_of_documents_is_read_whole_whatever_they_are_called(capsys):
    pages = ["README.md", "dev/setup.md", "how-to-train.md", "notes.txt", "train.md"]
    Path("d/dev").mkdir(parents=True)
    for page in pages:
        Path("d", page).write_text(f"About {page}")
    Path("d/empty.md").touch()
    Path("d/manual.pdf").write_bytes(b"%PDF-1.4")
    assert read("d") == [{"text": f"About {page}"} for page in pages]
    assert "Not reading manual.pdf" in capsys.readouterr().err


def test_documents_that_are_named_for_splits_stay_apart():
    Path("d").mkdir()
    for split in ("train", "valid", "test"):
        Path(f"d/wiki.{split}.txt").write_text(split)
    assert read("d") == [{"text": "train"}]
    assert read("d", splits=["validation"]) == [{"text": "valid"}]


def test_rows_are_read_in_place_of_the_notes_beside_them(capsys):
    Path("d").mkdir()
    write_rows("d/rows.jsonl", ROWS)
    Path("d/README.md").write_text("About")
    assert read("d") == ROWS and not capsys.readouterr().err
    Path("d/chapter.md").write_text("Once")
    assert read("d") == ROWS
    assert "Not reading chapter.md of d. To read those, give d::.md." in capsys.readouterr().err
    assert read("d::.md") == [{"text": "About"}, {"text": "Once"}]


@pytest.mark.parametrize(
    "content",
    [LINES, json.dumps(ROWS, indent=1).encode(), as_table(ROWS, delimiter="\t").encode("utf-16")],
)
def test_rows_that_are_saved_as_txt_are_still_rows(content):
    Path("a.txt").write_bytes(content)
    assert read("a.txt") == ROWS


def test_a_log_is_a_document_and_commented_json_is_not():
    Path("a.txt").write_text(log := "2024-01-05 10:00:01 - INFO: started\n" * 3)
    assert read("a.txt") == [{"text": log}]
    Path("a.jsonl").write_bytes(b"# mine\n" + LINES)
    with pytest.raises(ArenoError, match="line 1: not valid JSON"):
        read("a.jsonl")


def test_a_part_that_nothing_takes_is_refused():
    write_rows("a.jsonl", ROWS)
    with pytest.raises(ArenoError, match="has no part 'test'"):
        read("a.jsonl::test")


def saved(write):
    write("made.xlsx")
    return Path("made.xlsx").read_bytes()


def database(path):
    with sqlite3.connect(path) as connection:
        connection.execute("create table t (a)")
    connection.close()


@pytest.mark.parametrize(
    ("name", "make", "words"),
    [
        ("a.pdf", lambda: b"%PDF-1.7\n%\xe2\xe3\n", "a PDF. Convert it"),
        ("a.pkl", lambda: pickle.dumps(ROWS), "a pickle"),
        ("a.db", lambda: saved(database), "an SQLite database"),
        ("a.jsonl", lambda: gzip.compress(LINES), "a .gz file. Give its name that suffix"),
        ("a.csv", lambda: saved(lambda path: save_book(path, S=cells(ROWS))), "a .xlsx file"),
        ("a.json", lambda: saved(pandas.DataFrame(ROWS).to_parquet), "a Parquet file"),
        ("a.dat", lambda: as_table(ROWS[:1]).encode(), "a table. Give its name the suffix .csv"),
        ("a.text", lambda: b"Once upon a time.\nThe end.", "plain text"),
        ("a.yaml", lambda: b"- prompt: Hello\n  answer: Hi\n", "YAML"),
        ("a.json", lambda: str(ROWS).encode(), "Python's text for dicts"),
        ("a.jsonl", lambda: "\n".join(map(str, ROWS)).encode(), "Python's text for dicts"),
        ("a.parquet", lambda: b"<!DOCTYPE html><html>", "a web page"),
        *(
            (f"a.{suffix}", lambda: b"version https://git-lfs.github.com/spec/v1\n", "a Git LFS")
            for suffix in ("jsonl", "csv", "txt", "parquet", "zip")
        ),
    ],
)
def test_a_file_of_another_kind_says_what_it_looks_like(name, make, words):
    Path(name).write_bytes(make())
    with pytest.raises(ArenoError, match=f"^{name} looks like {words}"):
        read(name)
