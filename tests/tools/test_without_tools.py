"""Core trains without areno-tools, and names that distribution wherever it is needed."""

from pathlib import Path

import pytest

from areno import Trainer
from areno.plugin import ArenoError
from areno.plugins.registry import installed
from helpers.commands import areno, succeeds

RUN = "run recipe.toml --reward-in-process --max-steps 1"


@pytest.fixture
def without_tools(monkeypatch):
    others = [plugin for plugin in installed().plugins if plugin.distribution != "areno-tools"]
    monkeypatch.setattr(installed(), "plugins", others)


def test_a_run_needs_no_tracker(project, without_tools):
    assert "Warning: report" not in succeeds(RUN)
    names = {path.name for path in Path("out").iterdir()}
    assert "final" in names and not names & {"report.html", "tensorboard"}


@pytest.mark.parametrize(
    "command",
    [
        *("report out", "export out new", "check", "env", "plugins new idea --kind loss"),
        f"{RUN} --metrics-log-dir board",
    ],
)
def test_what_needs_the_tools_says_so(project, without_tools, command):
    result = areno(command)
    assert result.exit_code == 1 and "Install areno-tools" in result.output


def test_a_trainer_that_logs_to_tensorboard_says_so_too(ckpt, tmp_path, without_tools):
    with pytest.raises(ArenoError, match="Install areno-tools"):
        Trainer(1, ckpt, metrics_log_dir=tmp_path)


def test_plugins_lists_new_only_where_it_is_installed(request):
    assert "Write a plugin's package" in succeeds("plugins --help")
    assert "plugins new" not in succeeds("--help")
    request.getfixturevalue("without_tools")
    assert "Write a plugin's package" not in succeeds("plugins --help")
