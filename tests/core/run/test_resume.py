"""A run that is stopped, killed or starved of disk ends with the bits of one that was not."""

import hashlib
import itertools
import os
import random
import resource
import shutil
import signal
from functools import partial
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import forked
import tiny
from areno import ops
from areno.checkpoint import export
from areno.engine.engine import Engine
from areno.engine.rollouts import Rollouts
from areno.learner import training_state
from areno.run import folder
from areno.trainer import driver, memory_plan
from commands import areno, lines, succeeds, write_rows

RUN = "run recipe.toml --reward-in-process"
EVALUATED = "--eval-rows 2 --eval-interval"


def tensors(run):
    """The weights, and the optimizers' and the critic's tensors."""
    (weights,) = Path(run, "final").glob("*.safetensors")
    (state,) = Path(run, "final/resume").glob("*.distcp")
    assert state.stat().st_size > weights.stat().st_size / 2
    return [hashlib.sha256(path.read_bytes()).hexdigest() for path in (weights, state)]


def logs(run):
    metrics = [
        {k: v for k, v in line.items() if not k.startswith("time/")}
        for line in lines(f"{run}/metrics.jsonl")
    ]
    return metrics, Path(run, "samples.jsonl").exists() and lines(f"{run}/samples.jsonl")


def at_call(monkeypatch, owner, name, call, action):
    original, calls = getattr(owner, name), itertools.count(1)

    def wrapper(*arguments, **options):
        if next(calls) == call:
            action()
        return original(*arguments, **options)

    monkeypatch.setattr(owner, name, wrapper)


def interrupt():
    signal.raise_signal(signal.SIGINT)


REWARDED = "--reward-fn-path reward.py --reward-in-process --max-new-tokens 4 --n-samples 3"
ALGORITHMS = {
    **dict.fromkeys(["gspo", "dr_grpo", "rloo", "dapo"], REWARDED),
    "grpo": f"{REWARDED} --kl-loss-coef 0.1 --updates-per-rollout 2 --adam-8bit",
    "cispo": f"{REWARDED} --top-p 0.9 --loss noisy.py",
    "ppo": f"{REWARDED} --critic-warmup-steps 1",
    "distill": "--teacher-ckpt {teacher} --max-new-tokens 4",
    "sft": "--gradient-accumulation-steps 1 --mini-bs 2",
    "dpo": "",
}


@pytest.mark.parametrize("lora", ["", "--lora-rank 2"])
@pytest.mark.parametrize("algo", ALGORITHMS)
def test_every_algorithm_resumes_to_the_same_bits(
    project, ckpt, checkpoints, monkeypatch, algo, lora
):
    rows = [
        {"prompt": f"q {n}", "response": f"r{n}", "chosen": "yes", "rejected": f"no {n}"}
        for n in range(11)
    ]
    write_rows("rows.jsonl", rows)
    Path("noisy.py").write_text("import torch\ndef loss_fn(b): return b.logprobs * torch.rand(1)")
    own = ALGORITHMS[algo].format(teacher=checkpoints("llama"))
    command = (
        f"train --algo {algo} --ckpt {ckpt} --dataset-path rows.jsonl --eval-rows 2 --max-steps 6 "
        f"--lr 1e-2 --lr-warmup-steps 2 --lr-decay-steps 6 {own} {lora}"
    )
    succeeds(f"{command} --save-path unbroken")
    at_call(monkeypatch, driver.Driver, "train", 3, interrupt)
    assert areno(f"{command} --save-path out --resume").exit_code == 1
    assert "Resumed after step" in succeeds("train --save-path out --resume")
    assert tensors("out") == tensors("unbroken")
    assert logs("out") == logs("unbroken")


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
@pytest.mark.parametrize(
    ("owner", "name", "call", "steps"),
    [
        (Rollouts, "__init__", 4, 2),
        (ops, "adamw", 45, 2),
        (export, "save_file", 1, 2),
        (Rollouts, "__init__", 5, 3),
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
    (training_state._Saver, "resolve_data", 60),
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


def test_p15_each_prompt_is_trained_once_across_a_stop(project, monkeypatch):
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
def full_disk(monkeypatch):
    """The system itself refuses the writes of the saves that are listed."""
    failing, calls, save = set(), itertools.count(1), driver.Driver.save_state

    def cramped(*arguments):
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        if next(calls) in failing:
            resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
        try:
            save(*arguments)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    monkeypatch.setattr(driver.Driver, "save_state", cramped)
    return failing


def test_a_full_disk_leaves_whole_checkpoints(project, full_disk):
    command = f"{RUN} --max-steps 5 --save-interval 2 --keep-checkpoints 1"
    full_disk.update({2, 3})
    result = areno(command)
    assert "step 4 was not saved" in result.output and "Step 5 could not be saved" in result.output
    assert result.exit_code == 1
    assert [
        path.name for path in Path("out").iterdir() if "s" in path.name[:2] and path.is_dir()
    ] == ["step_000002"]
    succeeds(f"{command} --resume")
    succeeds(f"{command} --save-path unbroken")
    assert (tensors("out"), logs("out")) == (tensors("unbroken"), logs("unbroken"))


@pytest.mark.parametrize(
    "name", ["model.safetensors", "resume/__0_0.distcp", "resume/progress.json", "config.json"]
)
def test_a_truncated_newest_checkpoint_is_set_aside(project, name):
    command = f"{RUN} --max-steps 4 --save-interval 2"
    succeeds(command)
    shutil.copytree("out", "unbroken", symlinks=True)
    os.truncate(path := Path("out/step_000004", name), path.stat().st_size // 2)
    assert "step_000004 is damaged" in succeeds(f"{command} --resume")
    assert (tensors("out"), logs("out")) == (tensors("unbroken"), logs("unbroken"))
    assert len(list(Path("out").glob("damaged_*"))) == 1


def test_the_recorded_micro_batch_budget_outlasts_a_change_of_memory(project, monkeypatch):
    with monkeypatch.context() as tight:
        tight.setattr(memory_plan, "available_bytes", lambda: 10**7)
        tight.setattr(memory_plan, "_SMALLEST_BUDGET", 64)
        succeeds(f"{RUN} --max-steps 4 --save-path unbroken")
        succeeds(f"{RUN} --max-steps 2")
    assert "--max-steps 2 -> 4" in succeeds(f"{RUN} --max-steps 4 --resume")
    succeeds(f"{RUN} --max-steps 4 --save-path roomy")
    assert tensors("out") == tensors("unbroken") != tensors("roomy")


def test_the_newest_and_the_best_are_kept(project):
    Path("reward.py").write_text(
        "def reward_fn(r): return -abs(r.metadata.get('steps_done', 0) - 2)"
    )
    succeeds(f"{RUN} --max-steps 8 --save-interval 2 --keep-checkpoints 2 {EVALUATED} 1")
    assert sorted(path.name[-1] for path in Path("out").glob("step_*")) == ["3", "6", "8"]
    assert Path("out/best").readlink().name == "step_000003"


def test_resuming_a_finished_run_changes_nothing(project):
    succeeds(command := f"{RUN} --epochs 1 --eval-rows 2 --resume")
    before = tensors("out"), logs("out")
    succeeds(command)
    assert (tensors("out"), logs("out")) == before


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("", "or continue that run with --resume"),
        ("--resume --seed 1", "started with --seed 0"),
        ("--resume --lora-rank 2", "started with --lora-rank None"),
        ("--resume --dataset-path other.jsonl", "--dataset-path does not hold"),
        ("--resume --ckpt out/final", "--ckpt does not hold"),
        ("--resume --save-path .", "not a run's folder"),
    ],
)
def test_another_run_cannot_take_a_runs_place(project, flags, words):
    succeeds(f"{RUN} --max-steps 1")
    write_rows("other.jsonl", lines("rows.jsonl")[::-1])
    before = {path: path.read_bytes() for path in Path("out").rglob("[!.]*") if path.is_file()}
    assert words in areno(f"{RUN} --max-steps 2 {flags}").output
    assert {path: path.read_bytes() for path in before} == before


def test_two_runs_cannot_share_a_folder(project, monkeypatch):
    second = []
    at_call(monkeypatch, Engine, "step", 1, lambda: second.append(areno(f"{RUN} --resume")))
    succeeds(f"{RUN} --max-steps 2")
    assert "Another run is using out" in second[0].output
    assert [line["step"] for line in lines("out/metrics.jsonl")] == [1, 2]


def test_a_run_of_format_1_opens_and_resumes(root, tmp_path, monkeypatch):
    """tests/fixtures/format_1 is never made again: it stands for what users have stored."""
    monkeypatch.chdir(
        shutil.copytree(root / "tests/fixtures/format_1", tmp_path / "a", symlinks=True)
    )
    assert tiny.oracle("run/final").config.model_type == "qwen3"
    succeeds("report run")
    succeeds("run recipe.toml --resume --max-steps 3")
    assert [line["step"] for line in lines("run/metrics.jsonl")] == [1, 2, 3]
    expected = load_file("step_3.safetensors")
    start = load_file("run/step_000002/model.safetensors")
    moved = [
        torch.cat([(weights[name] - start[name]).flatten() for name in expected])
        for weights in (load_file("run/final/model.safetensors"), expected)
    ]
    assert tiny.relative_error(*moved) < 1e-3  # another CPU may round otherwise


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
