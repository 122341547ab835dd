"""Group advantages and GAE match their definitions."""

import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from areno_algos.advantages import gae, group_advantages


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
