import json
import random
from collections import defaultdict
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace

import pytest

from areno_algos.prompt_choice import PromptChooser
from helpers.commands import areno, lines, succeeds
from helpers.runs import logs, tensors

REWARD = """
def reward_fn(example, completions):
    kind = int(example["prompt"][-1]) % 3
    return [float(kind if kind < 2 else index % 2) for index, _ in enumerate(completions)]
"""
RUN = "run recipe.toml --reward-in-process --batch-size 5 --choose-prompts"


def visits(rewards_of, epochs, rows):
    """Returns the epochs in which each row is sampled, when a batch has all the rows."""
    records, seen, examples = {}, defaultdict(list), [SimpleNamespace(index=i) for i in range(rows)]
    for epoch in range(epochs):

        def sample(chosen, epoch=epoch):
            for each in chosen:
                seen[each.index].append(epoch)
            rewards = ((each, r) for each in chosen for r in rewards_of(each.index, epoch))
            return [SimpleNamespace(example=e, group=e.index, reward=r) for e, r in rewards]

        step = SimpleNamespace(sample=sample, metrics={})
        groups = {each.group for each in PromptChooser(records).sample(step, examples)}
        assert groups and step.metrics["rollout/passed_over"] == rows - len(groups)
        records = json.loads(json.dumps(records))
    return seen


def test_a_prompt_rests_longer_each_time_and_returns_once_it_has_signal():
    def rewards(row, epoch):
        return [0, 1] * 4 if row == 0 or (row == 3 and epoch > 3) else [row % 2] * 8

    seen = visits(rewards, 30, 4)
    assert seen[0] == [*range(30)] and seen[1] == seen[2] == [0, 2, 6, 12, 20, 28]
    assert seen[3] == [0, 2, *range(6, 30)]


@pytest.mark.parametrize("seed", range(5))
def test_no_prompt_starves_and_no_step_is_empty(seed):
    draw = random.Random(seed)
    rates = draw.choices([0, 0, 0.05, 0.5, 1], k=1 + 2 * seed)
    seen = visits(lambda row, _: [draw.random() < rates[row] for _ in range(8)], 60, len(rates))
    assert max(b - a for row in range(len(rates)) for a, b in pairwise([-1, *seen[row], 60])) <= 8


@pytest.mark.parametrize("algo", ["grpo", "dapo"])
def test_a_run_counts_them_and_resumes_to_the_bit(project, algo):
    Path("reward.py").write_text(REWARD)
    line = f"{RUN} --algo {algo} --no-shuffle --lr-warmup-steps 0"
    shown = succeeds(f"{line} --max-steps 7 --save-path whole")
    metrics = lines("whole/metrics.jsonl")
    count = sum(each["rollout/passed_over"] for each in metrics)
    assert count and f"Passed over {count} prompts" in shown and " passed over" in shown
    if algo == "grpo":
        assert [each["rollout/passed_over"] for each in metrics] == [0, 0, 4, 3, 0, 0, 4]
        assert metrics[2]["rollout/pass_rate"] == metrics[0]["rollout/rewards_mean"]
    succeeds(f"{line} --max-steps 3")
    succeeds(f"{line} --max-steps 7 --resume")
    assert tensors("out") == tensors("whole") and logs("out") == logs("whole")


def test_it_is_off_unless_asked_for_and_is_refused_where_it_would_do_nothing(project):
    Path("reward.py").write_text(REWARD)
    assert "assed over" not in succeeds(f"{RUN.removesuffix('--choose-prompts')} --max-steps 4")
    assert all("rollout/passed_over" not in each for each in lines("out/metrics.jsonl"))
    assert "--choose-prompts" in areno(f"{RUN} --max-staleness 1").output
