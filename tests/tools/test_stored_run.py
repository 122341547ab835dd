"""`StoredRun` reads a run's folder for plugins."""

import math

import pytest

from areno.plugin import ArenoError, StoredRun
from helpers.stored_runs import held_out, store_run


def test_a_stored_run_gives_its_settings_logs_and_best_step(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    losses = {0: 0.5, 1: 2.0, 2: 1.0, 3: math.inf}
    metrics = [{"step": step, "eval/loss": loss} for step, loss in losses.items()]
    settings = {"ckpt": "/home/me/model", "system_prompt": "private"}
    store_run("run", metrics, held_out(2, [1, 0]), ranked_by=["eval/loss", False], **settings)
    run = StoredRun("run")
    assert run.settings == {"algo": "grpo", "seed": 0, **settings}
    assert run.shareable_settings() == {"algo": "grpo", "seed": 0, "ckpt": "model"}
    assert run.series("eval/loss") == losses
    assert [*run.series("eval/loss", finite=True)] == [0, 1, 2]
    assert [sample["reward"] for sample in run.samples()] == [1, 0]
    assert (run.status.state, run.best_step()) == ("finished", 2)


def test_a_run_of_format_1_opens_and_another_folder_does_not(root):
    run = StoredRun(root / "tests/fixtures/format_1/run")
    assert (run.status, run.ranking, run.step_of("final")) == (None, None, 2)
    with pytest.raises(ArenoError, match="not a run's folder"):
        StoredRun(root / "tests/fixtures/format_1/base")
