"""The stages of the GPU check that run the command line, on a tiny model in 16 bits."""

import json
import random
import shlex
import shutil
import subprocess
import sys
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
import transformers
from safetensors.torch import load_file

from gpu_work import TINY, Bench, Figures
from helpers import tiny
from helpers.commands import lines, write_rows

REWARD = """
def reward_fn(example, completions):
    return [sum(map(str.isdigit, text)) / 8 for text in completions]
"""
# It names no algorithm, so the default one runs.
RL = "--reward reward.py --reward-in-process --max-new-tokens 8 --lr 3e-3 --max-steps 30"
SFT = "--algo sft --batch-size 8 --lr 3e-3 --max-steps 4"
# The shares by which rounding in 16 bits may move a loss or a gradient's norm, and the weights'
# change over a run. A resume that loses AdamW's moments moves that change by over a third.
LOSS_ERROR, CHANGE_ERROR = 0.02, 0.05


class Project:
    """A folder with a tiny model, rows and a reward, in which commands run."""

    def __init__(self, bench: Bench) -> None:
        self.folder = bench.scratch / "project"
        self.model = self.folder / "model"
        shutil.copytree(bench.checkpoint(TINY), self.model, dirs_exist_ok=True)
        tiny.tokenizer().save_pretrained(self.model)
        dtype = "auto" if bench.device == "cuda" else "bfloat16"
        self._placement = f"--device {bench.device} --dtype {dtype}"
        (self.folder / "reward.py").write_text(REWARD)
        draw = random.Random(0)
        words = ("".join(draw.choices("abcdef", k=draw.randint(4, 24))) for _ in range(128))
        write_rows(self.folder / "rows.jsonl", [{"prompt": w, "response": w[::-1]} for w in words])

    def areno(self, line: str) -> None:
        subprocess.run(_command(line), cwd=self.folder, check=True)

    def train(self, name: str, flags: str) -> list[dict[str, float]]:
        """Starts or resumes the run `name`, and returns the metrics of all its steps."""
        self.areno(
            f"train --ckpt {self.model} --dataset-path rows.jsonl --eval-share 0 {self._placement} "
            f"--lr-decay-style constant --lr-warmup-steps 0 --save-path {name} --resume {flags}"
        )
        return [step for step in lines(self.folder / name / "metrics.jsonl") if step["step"]]

    @contextmanager
    def serving(self, name: str) -> Iterator[str]:
        command = _command(f"serve --ckpt {name} --port 0 {self._placement}")
        with subprocess.Popen(
            command, cwd=self.folder, stdout=subprocess.PIPE, text=True
        ) as server:
            try:
                yield next(line for line in server.stdout if line.startswith("Serving")).split()[-1]
            finally:
                server.terminate()


def _command(line: str) -> list[str]:
    return [sys.executable, "-m", "areno", *shlex.split(line)]


def commands(bench: Bench) -> Figures:
    """Trains with the default algorithm until the model learns, and exports and serves it."""
    project = Project(bench)
    project.areno("check")
    first, last = _rewards(project.train("rl", RL))
    project.areno("export rl exported")
    with project.serving("rl") as url:
        error = _served_error(url, project.folder / "exported")
    figures = {"first_reward": first, "last_reward": last, "served_logprobs_error": error}
    return _judged(
        figures,
        {"it did not learn": _has_learnt(first, last), "the server is not the export": error < 0.1},
    )


def resuming(bench: Bench) -> Figures:
    """Compares a run that stops and resumes with one that does not."""
    project = Project(bench)
    project.train("straight", SFT)
    project.train("stopped", f"{SFT} --max-steps 2")
    steps = [step["step"] for step in project.train("stopped", SFT)]
    folders = project.model, project.folder / "straight/final", project.folder / "stopped/final"
    start, straight, stopped = map(_weights, folders)
    error = float((stopped - straight).norm() / (straight - start).norm())
    checks = {f"it took steps {steps}": steps == [1, 2, 3, 4], "it strayed": error < CHANGE_ERROR}
    return _judged({"weight_change_error": error}, checks)


def ranks(bench: Bench) -> Figures:
    """Trains under each kind of parallelism: SFT must match one rank's, and RL must learn."""
    count = torch.cuda.device_count() if bench.device == "cuda" else 2
    if count < 2:
        return {"skipped_because": "there is one GPU"}
    project, size = Project(bench), 4 if count >= 4 else 2
    figures, checks, alone = {"ranks": size}, {}, project.train("alone", SFT)
    layouts = {"tp": "--tp-size 2", "fsdp_cp": "--fsdp --cp-size 2"}
    for name, layout in layouts.items():
        flags = f"--world-size {size} {layout}"
        errors = [
            abs(step[key] / expected[key] - 1)
            for step, expected in zip(project.train(name, f"{SFT} {flags}"), alone, strict=True)
            for key in ("train/loss", "train/grad_norm")
        ]
        first, last = _rewards(project.train(f"{name}_rl", f"{RL} {flags}"))
        figures |= {f"{name}_error": max(errors), f"{name}_last_reward": last}
        checks[f"{layout} is not one rank's run"] = all(error < LOSS_ERROR for error in errors)
        checks[f"{layout} did not learn"] = _has_learnt(first, last)
    return _judged(figures, checks)


def _judged(figures: Figures, checks: dict[str, bool]) -> Figures:
    failures = [failure for failure, holds in checks.items() if not holds]
    return figures | ({"failure": "; ".join(failures)} if failures else {})


def _rewards(steps: list[dict[str, float]]) -> tuple[float, float]:
    rewards = [step["rollout/rewards_mean"] for step in steps]
    return rewards[0], fmean(rewards[-3:])


def _has_learnt(first: float, last: float) -> bool:
    return first < 0.3 and last > 0.8


def _weights(folder: Path) -> torch.Tensor:
    files = folder.glob("*.safetensors")
    tensors = {name: tensor for file in files for name, tensor in load_file(file).items()}
    return torch.cat([tensors[name].float().flatten() for name in sorted(tensors)])


def _served_error(url: str, folder: Path) -> float:
    """Returns how far the server's log-probs are from those of `transformers` on `folder`."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer.encode("<|turn|>user\nabc<|end|>\n<|turn|>assistant\n")
    body = {"model": "any", "prompt": prompt, "max_tokens": 8, "n": 4, "logprobs": 0, "seed": 0}
    model, errors = tiny.oracle(folder), []
    for choice in _post(f"{url}/completions", body)["choices"]:
        tokens = tokenizer.convert_tokens_to_ids(choice["logprobs"]["tokens"])
        expected = tiny.oracle_logprobs(model, prompt + tokens)[len(prompt) - 1 :].detach()
        errors.append(torch.tensor(choice["logprobs"]["token_logprobs"]) - expected)
    return float(torch.cat(errors).abs().max())


def _post(url: str, body: dict[str, Any]) -> Any:
    headers = {"Content-Type": "application/json"}
    request = urllib.request.Request(url, json.dumps(body).encode(), headers)
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as reply:
        return json.load(reply)
