"""A failure never improves a result, and a run's folder stands for its best step."""

import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import areno
from areno.rollout.samples import with_failures
from areno.run.storage.best_checkpoint import Ranking
from helpers import templates
from helpers.commands import areno as command
from helpers.commands import lines, succeeds, write_rows
from helpers.runs import RUN

FAILS_ON_THREE = """
import time
def reward_fn(r):
    if r.source_record["n"] < 3:
        {}
    return 1
"""
PLUGIN = """
from areno.plugin import Algorithm, RunConfig, encode_response, hookimpl, loss

ARENO_API_VERSION = 3

class Own(Algorithm):
    config_type = RunConfig
    {}

    def encode(self, row, chat):
        return [encode_response(chat, row["prompt"], row["answer"])]

    def step(self, step):
        self.state["step"] = step.number
        step.train([e.sequences[0] for e in step.examples], loss()(lambda b: -b.logprobs))

    def evaluate(self, step):
        number = self.state.get("step", 0)
        return {{"first": number, "accuracy": -abs(number - 2)}}

@hookimpl
def areno_algorithms():
    return {{"own": lambda: Own}}
"""


@pytest.fixture
def evaluate(project, ckpt):
    write_rows("rows.jsonl", [{"prompt": f"q{n}", "n": n} for n in range(12)])

    def evaluate(failure, flags=""):
        Path("reward.py").write_text(FAILS_ON_THREE.format(failure))
        line = f"eval --ckpt {ckpt} --dataset-path rows.jsonl --reward reward.py --json {flags}"
        return json.loads(command(f"{line} --max-new-tokens 4").stdout)

    return evaluate


@pytest.mark.parametrize("failure", ["time.sleep(60)", "raise KeyError", "return None"])
def test_an_evaluation_counts_what_could_not_be_scored(evaluate, failure):
    results = evaluate(failure, "--reward-timeout-s 1")
    assert (results["pass@1"], results["rewards_mean"], results["scored_rows"]) == (0.75, 0.75, 9)
    assert results["reward/reward"] == 0.75


def test_the_user_can_give_failures_and_cut_off_replies_a_reward(evaluate):
    assert evaluate("raise KeyError", "--failure-reward -1")["rewards_mean"] == 0.5
    assert evaluate("raise KeyError", "--failure-reward 1")["pass@1"] == 0.75
    results = evaluate("pass", "--truncated-reward -2")
    assert results["truncated_frac"] > 0.5
    assert results["rewards_mean"] == pytest.approx(1 - 3 * results["truncated_frac"])


def test_an_eval_reward_keeps_its_own_scale(project):
    succeeds(f"{RUN} --max-steps 1 --eval-rows 2 --eval-reward regex=. --truncated-reward -7")
    line = lines("out/metrics.jsonl")[-1]
    assert line["eval/rewards_mean"] == 1 and line["rollout/rewards_mean"] < -5


def test_a_failure_with_a_reward_is_trained_against(project):
    Path("reward.py").write_text(
        "def reward_fn(r): return 1 / (r.metadata['sample_index'] == 7)"  # 7 in 8 raise
    )
    succeeds(f"{RUN} --max-steps 3 --failure-reward -1")
    line = lines("out/metrics.jsonl")[0]
    assert (line["rollout/rewards_mean"], line["rollout/reward_errors"]) == (-0.75, 28)
    assert line["train/grad_norm"] > 0


@given(st.lists(st.tuples(st.floats(0, 1), st.booleans()), min_size=1))
def test_no_failure_raises_a_mean(samples):
    counted = with_failures([None if fails else reward for reward, fails in samples])
    assert sum(counted) <= sum(reward for reward, _ in samples)


def test_the_best_step_is_not_one_whose_wrong_answers_went_unscored(project):
    Path("held.py").write_text(
        "def reward_fn(r):\n"
        "    done, n = r.metadata.get('steps_done'), int(r.prompt[-1])\n"
        "    return {None: 0, 0: n < 8, 1: n < 6 or None}[done]"
    )
    flags = "--eval-dataset-path rows.jsonl --eval-reward held.py --eval-interval 1 --max-steps 2"
    succeeds(f"{RUN} {flags}")
    assert [line["eval/rewards_mean"] for line in lines("out/metrics.jsonl")] == [0, 0.8, 0.6]
    assert Path("out/best").resolve().name == "step_000001"


def test_an_evaluation_that_was_mostly_unscored_decides_nothing():
    ranking = Ranking("eval/rewards_mean")
    earlier = [{"step": 1, "eval/rewards_mean": 0.9}]
    outage = {"step": 2, "eval/rewards_mean": 0.1, "eval/unscored_frac": 0.9}
    assert ranking.step_to_return_to(earlier, outage, 0.1) is None
    assert not ranking.has_stalled([*earlier, outage], 1)
    assert ranking.step_to_return_to(earlier, outage | {"eval/unscored_frac": 0.3}, 0.1) == 1


@pytest.mark.parametrize(
    ("declared", "best"),
    [("metric_for_best, greater_is_better = 'accuracy', True", "step_000002"), ("", "best")],
)
def test_only_a_declared_metric_ranks_the_steps(project, ckpt, install, declared, best):
    install("own", PLUGIN.format(declared))
    train = f"train --algo own --ckpt {ckpt} --dataset-path rows.jsonl --eval-rows 2 --max-steps 4"
    succeeds(f"{train} --eval-interval 1 --save-path out")
    assert Path("out/best").resolve().name == best and Path("out/best").exists() == bool(declared)
    stopped = command(f"{train} --early-stopping-patience 1 --dry-run")
    assert ("declares no `metric_for_best`" in stopped.output) != bool(declared)


def test_after_an_early_stop_the_run_stands_for_its_best_step(project, ckpt, capsys):
    result = areno.train(
        ckpt=ckpt,
        dataset=[{"prompt": "q", "response": "aaab"}] * 8,
        eval_dataset=[{"prompt": "p", "response": "aaxy"}],
        lr=1e-2,
        max_steps=40,
        eval_interval=1,
        early_stopping_patience=3,
        save_path="out",
    )
    best = min(result.metrics[1:], key=lambda line: line["eval/loss"])["step"]
    assert best == result.metrics[-1]["step"] - 3
    assert f"Step {best} did best" in capsys.readouterr().out
    assert f"Exporting out/best (step {best})" in succeeds("export out model")
    evaluation = "eval --ckpt out --dataset-path rows.jsonl --reward length=1 --max-new-tokens 1"
    assert f"Using out/best (step {best})" in succeeds(evaluation)
    weights = Path(f"out/step_{best:06d}/model.safetensors").read_bytes()
    for folder in (result.checkpoint, Path("model")):
        assert (folder / "model.safetensors").read_bytes() == weights
    output = succeeds(f"{RUN} --ckpt out --save-path next --max-steps 1")
    assert f"Training out/step_{best:06d} with" in output


def test_a_format_reward_sees_the_reasoning_that_the_template_opened(project, tmp_path):
    model = templates.save(tmp_path / "r1", "deepseek_r1_distill")
    Path("reward.py").write_text("def reward_fn(r): return r.completion.startswith('<think>')")
    flags = "--dataset-path rows.jsonl --reward reward.py --max-new-tokens 2 --json"
    assert json.loads(command(f"eval --ckpt {model} {flags}").stdout)["rewards_mean"] == 1


def test_the_metrics_of_two_updates_in_a_step_are_both_kept(project, ckpt, install):
    plugin = PLUGIN.format("").replace(
        "        step.train(",
        "        named = loss()(lambda b: (-b.logprobs, {'own': 7.0}))\n"
        "        step.train(step.examples[0].sequences, named)\n"
        "        step.train(",
    )
    install("own", plugin)
    succeeds(
        f"train --algo own --ckpt {ckpt} --dataset-path rows.jsonl --max-steps 1 --save-path out"
    )
    assert lines("out/metrics.jsonl")[0]["train/own"] == 7


def test_a_partial_outage_of_the_judge_is_no_fall():
    def line(step, mean, unscored):
        means = {"eval/rewards_mean": mean, "eval/scored_mean": mean / (1 - unscored)}
        return {"step": step, "eval/unscored_frac": unscored, **means}

    ranking, earlier = Ranking("eval/rewards_mean"), [line(0, 0.5, 0), line(5, 0.8, 0)]
    assert ranking.step_to_return_to(earlier, line(10, 0.48, 0.4), 0.1) is None
    assert ranking.step_to_return_to(earlier, line(10, 0.48, 0), 0.1) == 5


def test_a_run_resumes_while_its_held_out_judge_is_down(project):
    Path("judge.py").write_text("def reward_fn(record): return float(open('up').read())")
    line = "run recipe.toml --reward-in-process --eval-rows 2 --eval-reward judge.py --resume"
    assert "FileNotFoundError" in command(f"{line} --max-steps 1").output
    Path("up").write_text("1")
    succeeds(f"{line} --max-steps 1")
    Path("up").unlink()
    succeeds(f"{line} --max-steps 2")
    assert lines("out/metrics.jsonl")[-1]["eval/unscored_frac"] == 1
