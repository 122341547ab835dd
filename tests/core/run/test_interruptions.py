"""A run that is signalled, killed or starved of disk ends with the bits of one that was not."""

import os
import random
import resource
import shutil
import signal
from functools import partial
from pathlib import Path

import pytest

from areno import ops
from areno.checkpoint import export
from areno.engine.engine import Engine
from areno.engine.rollouts import Rollouts
from areno.learner import state_files
from areno.run.storage import folder
from areno.trainer import driver
from helpers import forked
from helpers.commands import areno, lines, succeeds, write_rows
from helpers.marks import also_spawned, slow
from helpers.runs import EVALUATED, RUN, at_call, logs, tensors

SIGNALS = [signal.SIGINT, signal.SIGTERM, signal.SIGHUP]
# Each is the call at which the signal comes, and the step that must then be saved.
SIGNAL_MOMENTS = [
    (Rollouts, "__init__", 4, 2),
    (ops, "adamw", 45, 2),
    (export, "save_file", 1, 2),
    (Rollouts, "__init__", 5, 3),
]


@pytest.mark.parametrize(
    ("owner", "name", "call", "steps", "stop"),
    [
        # The quick suite has each moment once, and each signal at least once.
        (*moment, stop) if stop == SIGNALS[index % len(SIGNALS)] else slow(*moment, stop)
        for index, moment in enumerate(SIGNAL_MOMENTS)
        for stop in SIGNALS
    ],
)
def test_a_signal_at_any_moment_saves_a_whole_step(
    project, monkeypatch, stop, owner, name, call, steps
):
    command = f"{RUN} --max-steps 4 --updates-per-rollout 2 --save-interval 2 {EVALUATED} 3"
    succeeds(f"{command} --save-path unbroken")
    at_call(monkeypatch, owner, name, call, lambda: signal.raise_signal(stop))
    before = signal.signal(stop, lambda *_: pytest.fail("the run did not take the signal"))
    try:
        result = areno(command)
    finally:
        signal.signal(stop, before)
    assert result.exit_code == 1 and "--resume" in result.output
    assert Path("out/final").readlink().name == f"step_{steps:06d}"
    succeeds(f"{command} --resume")
    assert (tensors("out"), logs("out")) == (tensors("unbroken"), logs("unbroken"))


# Where a kill may fall, and the most calls of it to let by first.
MOMENTS = [
    (Engine, "step", 12),
    (ops, "adamw", 50),
    (export, "save_file", 2),
    (state_files, "save_file", 2),
    (os, "fsync", 20),
    (os, "rename", 3),
    (os, "replace", 5),
    (os, "unlink", 12),
    (folder.RunFolder, "_append", 5),
]


def run_until_killed(directory, command, seed):
    os.chdir(directory)
    owner, name, most = MOMENTS[seed % len(MOMENTS)]
    call = random.Random(seed).randint(1, most)
    at_call(pytest.MonkeyPatch(), owner, name, call, lambda: os.kill(os.getpid(), signal.SIGKILL))
    succeeds(command)


@pytest.mark.slow
def test_twenty_kills_lose_nothing(project):
    command = f"{RUN} --max-steps 40 --save-interval 1 --keep-checkpoints 2 {EVALUATED} 2 --resume"
    succeeds(f"{command} --save-path unbroken")
    reached = set()
    for seed in range(20):
        process = forked.CONTEXT.Process(target=run_until_killed, args=(project, command, seed))
        process.start()
        process.join()
        assert process.exitcode == -signal.SIGKILL
        reached.update(Path("out").glob("step_*"))
    assert len(reached) >= 8
    succeeds(command)
    assert (tensors("out"), logs("out")) == (tensors("unbroken"), logs("unbroken"))
    assert {p.name for p in Path("out").iterdir()} == {p.name for p in Path("unbroken").iterdir()}


@also_spawned
def test_each_prompt_is_trained_once_across_a_stop(project, monkeypatch):
    write_rows("rows.jsonl", [{"prompt": f"q{n}"} for n in range(12)])
    Path("reward.py").write_text(
        "import os, signal, time\ndef reward_fn(row, texts):\n"
        "    if row['prompt'] == 'q7' and not os.path.exists('once'):\n"
        f"        open('once', 'w'); os.kill({os.getpid()}, signal.SIGTERM); time.sleep(600)\n"
        "    return [0, 1]"
    )
    command = "run recipe.toml --epochs 1 --n-samples 2 --batch-size 3 --no-shuffle --resume"
    assert areno(command).exit_code == 1
    assert Path("out/final").readlink().name == "step_000002"
    succeeds(command)
    assert [line["prompt"] for line in lines("out/samples.jsonl")][::2] == [
        f"q{n}" for n in range(12)
    ]


@pytest.fixture
def full_disk(monkeypatch, tmp_path):
    """The system itself refuses the saves of the steps that are listed, in every folder."""
    failing, save = set(), driver.Driver.save_state

    def cramped(*arguments):
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        if arguments[0].engine.weight_version in failing:
            resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
        try:
            save(*arguments)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(driver.Driver, "save_state", cramped)
    return failing


def test_a_full_disk_leaves_whole_checkpoints(project, full_disk):
    command = f"{RUN} --max-steps 5 --save-interval 2 --keep-checkpoints 1"
    full_disk.update({4, 5})
    result = areno(command)
    assert "step 4 was not saved" in result.output and "Step 5 could not be saved" in result.output
    assert result.exit_code == 1
    assert [
        path.name for path in Path("out").iterdir() if "s" in path.name[:2] and path.is_dir()
    ] == ["step_000002"]
    assert "File too large" in result.output and not [*Path().glob("*rescued*")]
    full_disk.clear()
    succeeds(f"{command} --resume")
    succeeds(f"{command} --save-path unbroken")
    assert (tensors("out"), logs("out")) == (tensors("unbroken"), logs("unbroken"))


@pytest.mark.parametrize(
    "name",
    ["model.safetensors", "resume/rank_0_0.safetensors", "resume/progress.json", "config.json"],
)
def test_a_truncated_newest_checkpoint_is_set_aside(project, name):
    command = f"{RUN} --max-steps 4 --save-interval 2"
    succeeds(command)
    shutil.copytree("out", "unbroken", symlinks=True)
    os.truncate(path := Path("out/step_000004", name), path.stat().st_size // 2)
    assert "step_000004 is damaged" in succeeds(f"{command} --resume")
    assert (tensors("out"), logs("out")) == (tensors("unbroken"), logs("unbroken"))
    assert len(list(Path("out").glob("damaged_*"))) == 1


def test_logs_that_a_full_disk_refuses_are_written_later(project, monkeypatch):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    command = f"{RUN} --max-steps 6 --save-interval 1"
    succeeds(f"{command} --save-path unbroken")
    for call, soft in ((2, 7000), (5, limits[0])):
        limit = partial(resource.setrlimit, resource.RLIMIT_FSIZE, (soft, limits[1]))
        at_call(monkeypatch, driver.Driver, "train", call, limit)
    try:
        assert "samples.jsonl is behind" in succeeds(command)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (tensors("out"), logs("out")) == (tensors("unbroken"), logs("unbroken"))
