"""`areno run` and `areno train` learn, evaluate and save."""

import json
import os
import pty
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from helpers import tiny
from helpers.commands import GROUP_REWARD, areno, lines
from helpers.marks import also_spawned

RECORD_REWARD = """
def reward_fn(record):
    assert record.source_record["prompt"] == record.prompt and record.answer == "007"
    assert len(record.tokens) == len(record.logprobs) == len(record.loss_mask)
    return sum(map(str.isdigit, record.final_answer)) / 4
"""


@pytest.mark.parametrize(("algo", "reward"), [("grpo", GROUP_REWARD), ("gspo", RECORD_REWARD)])
def test_a_run_learns_and_saves(project, algo, reward):
    Path("reward.py").write_text(reward)
    result = areno(
        f"run recipe.toml --algo {algo} --max-steps 25 --eval-dataset-path rows.jsonl "
        "--eval-interval 10 --save-interval 20 --keep-checkpoints 2"
    )
    assert result.exit_code == 0, result.output
    assert "step 25/25  reward" in result.output and "tokens/s" in result.output
    assert "\x1b" not in result.output

    metrics = lines("out/metrics.jsonl")
    assert [line["step"] for line in metrics] == list(range(26))
    assert [line["step"] for line in metrics if "eval/rewards_mean" in line] == [0, 10, 20, 25]
    assert metrics[1]["rollout/rewards_mean"] < 0.4 < 0.9 < metrics[-1]["rollout/rewards_mean"]
    assert metrics[1]["train/logprob_gap_max"] == 0
    assert sorted(path.name for path in Path("out").glob("step_*")) == [
        "step_000020",
        "step_000025",
    ]
    assert Path("out/final").readlink() == Path("step_000025")

    tokenizer, last = tiny.tokenizer(), lines("out/samples.jsonl")[-1]
    prompt = tokenizer.encode(f"<|turn|>user\n{last['prompt']}<|end|>\n<|turn|>assistant\n")
    reference = tiny.oracle("out/final")
    assert tokenizer.decode(tiny.oracle_greedy(reference, prompt, 4)) == last["completion"]
    logits = tiny.our_logits(tiny.ours("out/final"), prompt)
    assert tiny.relative_error(logits, reference(torch.tensor([prompt])).logits[0]) < 1e-4


def test_a_seed_fixes_the_run_and_evaluation_does_not_disturb_it(project):
    evaluate = "--eval-dataset-path rows.jsonl --eval-interval 1"
    for name, flags in {"a": "--seed 1", "b": f"--seed 1 {evaluate}", "c": "--seed 2"}.items():
        areno(f"run recipe.toml --max-steps 3 --save-path {name} {flags}")
    a, b, c = (Path(name, "final/model.safetensors").read_bytes() for name in "abc")
    assert a == b != c


@also_spawned
def test_train_is_run_without_a_file_and_each_epoch_sees_every_row(project, ckpt):
    with Path("rows.jsonl").open("a") as file:
        file.write(json.dumps({"prompt": "long " * 20}))
    result = areno(
        f"train --ckpt {ckpt} --dataset-path rows.jsonl --reward-fn-path reward.py:reward_fn "
        "--epochs 2 --n-samples 2 --max-new-tokens 2 --max-prompt-tokens 50 --world-size 1"
    )
    assert "Skipped 1 rows" in result.output
    (folder,) = Path("runs").iterdir()
    prompts = [line["prompt"] for line in lines(folder / "samples.jsonl")][::2]
    assert sorted(prompts[:10]) == sorted(prompts[10:]) == [f"question {n}" for n in range(10)]
    assert prompts[:10] != prompts[10:]


def test_disable_thinking_reaches_the_template(project):
    for name, flags in {"on": "", "off": "--disable-thinking"}.items():
        areno(f"run recipe.toml --max-steps 1 --max-new-tokens 1 --save-path {name} {flags}")
    on, off = (lines(f"{name}/metrics.jsonl")[0]["train/sequence_tokens"] for name in ("on", "off"))
    assert off - on == 32 * len("brief:")


def test_a_run_with_nothing_to_learn_says_so(project):
    Path("reward.py").write_text("def reward_fn(record): return 0")
    assert "2 steps in a row had nothing" in areno("run recipe.toml --max-steps 2").output


def test_a_held_out_score_counts_the_rows_that_got_none(project):
    Path("reward.py").write_text("def reward_fn(r): return None if '3' in r.prompt else 1")
    output = areno("run recipe.toml --max-steps 1 --eval-dataset-path rows.jsonl").output
    assert "-> 90.0% (1 unscored, counted as the worst)" in output


def test_a_run_that_fails_in_its_first_step_can_be_given_again(project):
    Path("reward.py").write_text("def reward_fn(r): return 1 / r.final_answer.count('answer')")
    assert areno("run recipe.toml --batch-size 8").exit_code == 1
    Path("reward.py").write_text(GROUP_REWARD)
    assert areno("run recipe.toml --max-steps 1").exit_code == 0


def test_a_terminal_gets_a_live_bar_and_an_interrupt_saves(project):
    screen, terminal = pty.openpty()
    process = subprocess.Popen(
        [sys.executable, "-m", "areno", "run", "recipe.toml", "--max-steps", "9999"],
        stdout=terminal,
        stderr=subprocess.DEVNULL,
        env={**os.environ, "TERM": "xterm", "COLUMNS": "120"},
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    os.close(terminal)
    try:
        shown = b""
        while b" left" not in shown:
            shown += os.read(screen, 4096)
        process.send_signal(signal.SIGINT)
        while b"Saved step" not in shown:
            shown += os.read(screen, 4096)
        assert process.wait(60) == 1
    finally:
        process.kill()
        os.close(screen)
    assert b"\x1b[" in shown and b"tokens/s" in shown and b"reward" in shown
    assert tiny.oracle("out/final").config.model_type == "qwen3"
