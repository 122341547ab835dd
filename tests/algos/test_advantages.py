"""Group advantages and GAE match their definitions."""

import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from areno.plugin import Sample
from areno_algos.advantages import gae, gdpo, group_advantages
from helpers.commands import lines, succeeds


def test_advantages_are_grouped_by_id_and_not_by_position():
    rows = [("A", 1, 1 / 3), ("A", 0, -2 / 3), ("A", 1, 1 / 3), *[("B", 5, 0)] * 4, ("C", 3, 0)]
    random.Random(0).shuffle(rows)
    groups, rewards, centred = zip(*rows, strict=True)
    assert group_advantages(rewards, groups, scale=False) == pytest.approx(centred)
    deviation = (2 / 9) ** 0.5
    assert group_advantages(rewards, groups) == pytest.approx([c / deviation for c in centred])


@pytest.mark.parametrize("leave_one_out", [False, True])
def test_equal_rewards_get_no_advantage_from_rounding(leave_one_out):
    advantages = group_advantages([0.3] * 7 + [0.9], [0] * 8, leave_one_out=leave_one_out)
    gain = 8 / 7 if leave_one_out else 1
    assert advantages == pytest.approx([-gain / 7**0.5] * 7 + [gain * 7**0.5])
    assert group_advantages([0.1] * 8, [0] * 8, leave_one_out=leave_one_out) == [0] * 8
    assert group_advantages([0.1 + 0.2, 0.3], [0, 0], leave_one_out=leave_one_out) == [0, 0]


@given(st.lists(st.integers(-5, 5), min_size=1))
def test_one_group_matches_numpy(rewards):
    expected = (np.array(rewards) - np.mean(rewards)) / (np.std(rewards) + 1e-8)
    assert group_advantages(rewards, [0] * len(rewards)) == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize("gap", [2, 50])
def test_gae_carries_credit_across_tool_output(gap):
    _, returns = gae([0.0] * (gap + 3), [0, gap + 1], {gap + 2: 1}, gamma=0.9, lam=1)
    assert returns == pytest.approx([0.9, *[0] * gap, 1, 0])


def test_gae_is_the_discounted_sum_of_residuals():
    values = [0.2, 99, 0.5, -0.1]
    residuals = [0.9 * 0.5 - 0.2, 0.9 * -0.1 - 0.5, 2 + 0.1]
    expected = [sum(0.72**n * r for n, r in enumerate(residuals[t:])) for t in range(3)]
    advantages, _ = gae(values, [0, 2, 3], {3: 2}, gamma=0.9, lam=0.8)
    assert advantages == pytest.approx([expected[0], 0, *expected[1:]])


def with_terms(group, terms, weights, **fields):
    reward = sum(weights[name] * term for name, term in terms.items())
    own = {"reward": reward, "rewards": terms, "reward_weights": weights} | fields
    return Sample(None, group, None, **own)


@pytest.mark.parametrize("seed", range(5))
def test_gdpo_follows_the_papers_equations(seed):
    weights = {"right": 1.0, "brief": -0.5}
    terms = np.random.default_rng(seed).random((3, 4, 2)) * [1, 100]  # groups, samples, terms
    each = (terms - terms.mean(1, keepdims=True)) / terms.std(1, keepdims=True)
    summed = (each @ [*weights.values()]).flatten()
    samples = [
        with_terms(number, dict(zip(weights, own.tolist(), strict=True)), weights)
        for number, group in enumerate(terms)
        for own in group
    ]
    assert gdpo(samples) == pytest.approx((summed - summed.mean()) / summed.std(), abs=1e-5)


def test_gdpo_gives_nothing_without_signal_and_keeps_a_fixed_reward_lowest():
    weights = {"right": 1.0, "brief": 1.0}
    good, poor = {"right": 1, "brief": 1}, {"right": 0, "brief": 0}
    alike = [with_terms(0, good, weights)] * 2
    cut = [with_terms(1, good, weights, reward=-1, overran=True), with_terms(1, poor, weights)]
    assert gdpo(alike) == [0, 0]
    assert gdpo(alike + cut) == pytest.approx([0, 0, -(2**0.5), 2**0.5])


def test_a_run_gives_gdpo_the_terms_weights(project):
    line = "run recipe.toml --reward-in-process --max-steps 1 --advantage gdpo"
    succeeds(f"{line} --reward=-1*reward.py --save-path cancelled")
    succeeds(f"{line} --reward=2*reward.py")
    computed = [
        lines(f"{run}/metrics.jsonl")[0]["train/computed_tokens"] for run in ("cancelled", "out")
    ]
    assert computed[0] == 0 < computed[1]
