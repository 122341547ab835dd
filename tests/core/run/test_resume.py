"""A resumed run ends with the bits of an unbroken one, and no other run takes its folder."""

import shutil
import signal
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from areno.engine.engine import Engine
from areno.trainer import driver, memory_plan
from helpers import tiny
from helpers.commands import areno, lines, succeeds, write_rows
from helpers.marks import slow
from helpers.runs import EVALUATED, RUN, at_call, logs, tensors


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


@pytest.mark.parametrize(
    ("algo", "lora"),
    [
        *((algo, "") for algo in ALGORITHMS),
        ("gspo", "--lora-rank 2"),
        *(slow(algo, "--lora-rank 2") for algo in ALGORITHMS if algo != "gspo"),
    ],
)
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


def test_a_model_that_differs_only_far_from_its_files_end_cannot_take_its_place(project):
    wide = tiny.save(Path("wide"), "llama", intermediate_size=4096)
    succeeds(f"{RUN} --ckpt {wide} --max-steps 1")
    file = wide / "model.safetensors"
    end, weights = file.read_bytes()[-(1 << 20) :], load_file(file)
    weights = {name: each * (1 + ("layers.0.mlp" in name)) for name, each in weights.items()}
    save_file(weights, file, {"format": "pt"})
    assert file.read_bytes().endswith(end)
    assert "--ckpt does not hold" in areno(f"{RUN} --ckpt {wide} --max-steps 2 --resume").output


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


@pytest.mark.parametrize("flags", ["", "--ckpt adapter --dataset-path d.jsonl"])
def test_a_run_of_format_1_keeps_the_defaults_of_its_day(root, tmp_path, monkeypatch, flags):
    """The last release of format 1 made this DPO run from an adapter, with no other setting. It was
    stopped after 9 of 60 steps, and `unbroken.safetensors` is where it would have ended."""
    monkeypatch.chdir(shutil.copytree(root / "tests/fixtures/format_1_defaults", tmp_path / "a"))
    shutil.copytree(root / "tests/fixtures/format_1/base", "base")
    monkeypatch.setattr("areno.hardware.device._cpu_dtype", lambda: "bfloat16")
    output = succeeds(f"train --resume --save-path run --save-interval 10 {flags}")
    assert "on cpu in float32" in output and len([*Path("run").glob("step_*")]) == 7
    assert [line["step"] for line in lines("run/metrics.jsonl")] == [*range(1, 61)]
    start, ours, expected = (
        torch.cat([tensor.flatten() for _, tensor in sorted(load_file(path).items())])
        for path in (
            "run/step_000009/adapter_model.safetensors",
            "run/final/adapter_model.safetensors",
            "unbroken.safetensors",
        )
    )
    assert tiny.relative_error(ours - start, expected - start) < 1e-3
