"""Each tracker's own library reads back what a run logged."""

import json
import os
import subprocess
import sys
from pathlib import Path

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from areno_tools.trackers.tensorboard import TensorBoard
from helpers.commands import lines, succeeds

RUN = "run recipe.toml --reward-in-process"


def test_tensorboard_reads_what_was_logged(project):
    succeeds(f"{RUN} --max-steps 2")
    succeeds(f"{RUN} --max-steps 2 --save-path other --metrics-log-dir board")
    for folder in ("out/tensorboard", "board"):
        events = EventAccumulator(folder).Reload().Scalars("rollout/rewards_mean")
        assert [(e.step, e.value) for e in events] == [
            (line["step"], line["rollout/rewards_mean"]) for line in lines("out/metrics.jsonl")
        ]


def test_a_tracker_that_fails_does_not_end_the_run(project, monkeypatch):
    monkeypatch.setattr(TensorBoard, "log", lambda *_: 1 / 0)
    assert succeeds(f"{RUN} --max-steps 3").count("tensorboard failed") == 1


def test_wandb_and_trackio_get_the_metrics_offline(project):
    offline = {
        "WANDB_MODE": "offline",
        "WANDB_ERROR_REPORTING": "false",
        "GRADIO_ANALYTICS_ENABLED": "False",
        "HF_HUB_OFFLINE": "1",
        "HOME": str(project),
        "TRACKIO_DIR": str(project / "trackio"),
    }

    def python(*arguments):
        done = subprocess.run(
            [sys.executable, *arguments], env=os.environ | offline, capture_output=True, text=True
        )
        assert done.returncode == 0 and "failed" not in done.stdout, done
        return done.stdout

    python("-m", "areno", *f"{RUN} --max-steps 2 --tracker wandb --tracker trackio".split())
    norms = [line["train/grad_norm"] for line in lines("out/metrics.jsonl")]
    (journal,) = Path("out/wandb").glob("offline-run-*/*.wandb")
    assert all(repr(norm).encode() in journal.read_bytes() for norm in norms)
    read_back = (
        "from trackio.sqlite_storage import SQLiteStorage as S\n"
        "print([log['train/grad_norm'] for log in S.get_logs('areno', S.get_runs('areno')[0])])"
    )
    assert json.loads(python("-c", read_back)) == norms
