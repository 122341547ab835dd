import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from areno_algos.advantages import group_advantages


def test_p2_groups_go_by_id():
    rows = [("A", 1, 1 / 3), ("A", 0, -2 / 3), ("A", 1, 1 / 3), *[("B", 5, 0)] * 4, ("C", 3, 0)]
    random.Random(0).shuffle(rows)
    groups, rewards, centred = zip(*rows, strict=True)
    assert group_advantages(rewards, groups, scale=False) == pytest.approx(centred)
    deviation = (2 / 9) ** 0.5
    assert group_advantages(rewards, groups) == pytest.approx([c / deviation for c in centred])


@pytest.mark.parametrize("leave_one_out", [False, True])
def test_p3_rounding_residue_is_no_deviation(leave_one_out):
    advantages = group_advantages([0.3] * 7 + [0.9], [0] * 8, leave_one_out=leave_one_out)
    gain = 8 / 7 if leave_one_out else 1
    assert advantages == pytest.approx([-gain / 7**0.5] * 7 + [gain * 7**0.5])
    assert group_advantages([0.1] * 8, [0] * 8, leave_one_out=leave_one_out) == [0] * 8
    assert group_advantages([0.1 + 0.2, 0.3], [0, 0], leave_one_out=leave_one_out) == [0, 0]


@given(st.lists(st.integers(-5, 5), min_size=1))
def test_one_group_matches_numpy(rewards):
    expected = (np.array(rewards) - np.mean(rewards)) / (np.std(rewards) + 1e-8)
    assert group_advantages(rewards, [0] * len(rewards)) == pytest.approx(expected, abs=1e-9)
