"""One rank never loads areno-distributed. Several say to install it, before any work is done."""

import subprocess
import sys

import pytest

from areno import Trainer
from areno.api import ArenoError
from areno.plugins.registry import hints, installed
from helpers.commands import areno

RUN = "run recipe.toml --reward-in-process --max-steps 1"
ADVICE = "Install areno-distributed"


@pytest.fixture
def uninstalled(monkeypatch):
    others = [plugin for plugin in installed().plugins if "parallelism" not in plugin.offers]
    monkeypatch.setattr(installed(), "plugins", others)


@pytest.mark.parametrize("flags", ["--world-size 2", "--tp-size 2 --dry-run"])
def test_several_ranks_say_what_to_install(project, uninstalled, no_weights, flags):
    result = areno(f"{RUN} {flags}")
    assert result.exit_code == 1 and ADVICE in result.output


@pytest.mark.parametrize("rank", ["0", "1"])
def test_each_launched_rank_says_what_to_install(project, ckpt, uninstalled, monkeypatch, rank):
    launched = {"TORCHELASTIC_RUN_ID": "a", "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
    for name, value in (launched | {"RANK": rank}).items():
        monkeypatch.setenv(name, value)
    assert ADVICE in areno(RUN).output
    with pytest.raises(ArenoError, match=ADVICE):
        Trainer(2, ckpt)


def test_the_hint_names_every_part():
    assert sorted(hints()["parallelism"]["areno-distributed"]) == installed().names("parallelism")


def test_a_run_on_one_rank_imports_none_of_the_parts(project):
    program = (
        "import sys, areno\n"
        "areno.train(recipe='recipe.toml', reward_in_process=True, max_steps=1)\n"
        "print([name for name in sys.modules if name.startswith('areno_distributed.')])"
    )
    ended = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert ended.stdout.endswith("\n[]\n"), ended.stderr
    assert (project / "out/final").exists()
