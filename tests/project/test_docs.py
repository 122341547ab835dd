"""Each page's code blocks run in order on a tiny model, and its links, flags and names exist."""

import ast
import json
import os
import re
import runpy
import shlex
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from pkgutil import resolve_name

import click
import pytest
from click.testing import CliRunner

from areno.cli.main import main
from areno.plugins.registry import installed
from helpers.commands import write_rows
from helpers.servers import server_process

ROOT = Path(__file__).parents[2]
PAGES = sorted(str(p.relative_to(ROOT)) for p in (*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")))
BLOCK = re.compile(r"^```(\w+)([^\n]*)\n(.*?)^```", re.DOTALL | re.MULTILINE)
# A command, with its continued lines and any here-document.
COMMAND = re.compile(r"(?:.*\\\n)*(?:.*<<'END'\n(?:.*\n)*?END|.+)")
DOTTED_NAME = re.compile(r"(?<![\w/.-])areno(?:_\w+)?(?:\.\w+)+")
FILE_SUFFIXES = (".json", ".toml", ".py")
IMPORT = re.compile(r"^ *(from areno\w*[\w.]* import (?:\([^)]*\)|.+))", re.MULTILINE)
# What a page's file must be good for, where none of its commands comes after it.
TRIALS = {
    "reward.py": "areno run recipe.toml --dry-run --reward-in-process",
    "train.jsonl": "areno run recipe.toml --dry-run --reward-in-process",
}
MODEL = re.compile(r"HuggingFaceTB/SmolLM2-\w+-Instruct")
# These pages train on replies that a limit of a few tokens would skip.
OWN_LENGTHS = (
    "README.md",
    *(f"docs/tutorials/{n}.md" for n in ("fine-tune", "tool-caller", "extraction")),
)


def write_stand_in_for_bfcl():
    Path("bfcl/possible_answer").mkdir(parents=True)
    tool = {"name": "f", "parameters": {"type": "dict", "properties": {"x": {"type": "integer"}}}}
    questions = [[[{"role": "user", "content": f"Call f on {n}."}]] for n in range(10)]
    name = "BFCL_v4_simple_python.json"
    write_rows(f"bfcl/{name}", [{"question": each, "function": [tool]} for each in questions])
    answers = [{"ground_truth": [{"f": {"x": [n]}}]} for n in range(10)]
    write_rows(f"bfcl/possible_answer/{name}", answers)


class Reader:
    def __init__(self, stack):
        self._stack, self._names, self._url = stack, {}, None

    def follow(self, language, tags, text):
        if file := re.search(r'title="(.+)"', tags):
            Path(file[1]).write_text(text)
            self.shell(TRIALS.get(file[1], ""))
        elif language == "python":
            exec(text.replace("http://127.0.0.1:8000", self._url or ""), self._names)
        elif language == "sh":
            self.shell(text)

    def shell(self, text):
        for command in COMMAND.findall(text):
            program, *words = shlex.split(command.replace("\\\n", ""), comments=True)
            if program == "make":
                assert re.search(rf"^{words[0]}:", (ROOT / "Makefile").read_text(), re.MULTILINE)
            elif Path(program).name != "areno":
                path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
                subprocess.run(
                    ["bash", "-ec", command], check=True, env=os.environ | {"PATH": path}
                )
            elif words[0] in ("serve", "online"):
                server = server_process(*words[1:], "--port=0", command=words[0])
                self._url = self._stack.enter_context(server).url.removesuffix("/v1")
            else:
                result = CliRunner().invoke(main, words, catch_exceptions=False)
                assert result.exit_code == 0, f"{command}\n{result.output}"


@pytest.mark.parametrize("page", [p for p in PAGES if BLOCK.search((ROOT / p).read_text())])
def test_a_pages_commands_and_code_run(page, byte_ckpt, tmp_path, monkeypatch, request):
    if page == "docs/code.md":
        request.getfixturevalue("sandbox")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ARENO_MAX_STEPS", "1")
    monkeypatch.setenv("ARENO_BATCH_SIZE", "1")
    if page not in OWN_LENGTHS:
        monkeypatch.setenv("ARENO_MAX_NEW_TOKENS", "4")
    Path("examples").symlink_to(ROOT / "examples")
    write_stand_in_for_bfcl()
    for name in ("train.jsonl", "eval.jsonl"):
        write_rows(name, [{"prompt": "What is 2 + 3?", "answer": "5"}])
    Path("reward.py").write_text("def reward_fn(record): return len(record.completion)")
    Path("recipe.toml").write_text(
        f'ckpt = "{byte_ckpt}"\ndataset_path = "train.jsonl"\nreward = "reward.py"'
    )
    with ExitStack() as stack:
        stack.callback(installed.cache_clear)
        reader = Reader(stack)
        for language, tags, text in BLOCK.findall((ROOT / page).read_text()):
            if "not-run" not in tags:
                reader.follow(language, tags, MODEL.sub(str(byte_ckpt), text))


def flags_of(command):
    context = click.Context(command)
    for each in command.get_params(context):
        yield from (*each.opts, *each.secondary_opts)
    if isinstance(command, click.Group):
        for name in command.list_commands(context):
            yield from flags_of(command.get_command(context, name))


@pytest.fixture(scope="module")
def flags():
    return {*flags_of(main)}


@pytest.mark.parametrize("page", PAGES)
def test_a_pages_links_and_flags_exist(page, flags):
    text = (ROOT / page).read_text()
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        target = (ROOT / page).parent / path if path else ROOT / page
        assert target.exists(), path
        if anchor:
            titles = re.findall(r"^#+ (.+)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles]
    if page not in ("docs/original.md", "docs/performance.md"):  # they name other programs' too
        assert set(re.findall(r"`(--[a-z0-9-]+)", text)) <= flags


def names_in(text):
    """Yields each dotted name of ours that a page shows or imports."""
    for name in DOTTED_NAME.findall(text):
        if not name.endswith(FILE_SUFFIXES):
            yield name
    for statement in IMPORT.findall(text):
        (node,) = ast.parse(statement).body
        yield from (f"{node.module}.{each.name}" for each in node.names)


def test_names_are_found_in_prose_and_in_imports():
    text = "`areno.a.B` and areno.json.\n    from areno_x.y import (\n  c as d,\n  e,\n)\n"
    assert {*names_in(text)} == {"areno.a.B", "areno_x.y", "areno_x.y.c", "areno_x.y.e"}


@pytest.mark.parametrize("page", [page for page in PAGES if page != "CHANGELOG.md"])
def test_each_name_that_a_page_shows_exists(page):
    """Also in the blocks that no test runs. The changelog names what has been removed."""
    for name in sorted({*names_in((ROOT / page).read_text())}):
        resolve_name(name)


def test_the_flags_page_is_current():
    generator = runpy.run_path(str(ROOT / "docs/generate.py"))
    assert generator["PAGE"].read_text() == generator["page"](), "Run `make docs`."


def test_the_charts_are_current():
    for path, draw in runpy.run_path(str(ROOT / "docs/chart.py"))["CHARTS"].items():
        assert path.read_text() == draw(), "Run `make docs`."


def test_the_algorithm_in_the_docs_trains(install, root, ckpt, tmp_path):
    page = (root / "docs/plugins.md").read_text().partition("## A model family")[0]
    source = "\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL))
    install("mine", source.replace("my_plugin.algorithm", "THIS_MODULE"))
    (tmp_path / "rows.jsonl").write_text('{"prompt": "hi"}')
    (tmp_path / "reward.py").write_text("def reward_fn(record): return 1")
    command = [sys.executable, "-m", "areno", "train", "--algo=reinforce", "--baseline=3"]
    command += [f"--ckpt={ckpt}", "--dataset-path=rows.jsonl", "--reward-fn-path=reward.py"]
    command += ["--max-steps=1", "--save-path=out"]
    path = os.pathsep.join(filter(None, (str(tmp_path), os.environ.get("PYTHONPATH"))))
    subprocess.run(command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": path}, check=True)
    # An advantage of 1 - 3, times a negative log-prob, negated.
    assert json.loads((tmp_path / "out/metrics.jsonl").read_text())["train/loss"] < 0
