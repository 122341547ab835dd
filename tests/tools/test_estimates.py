"""The estimates of pass@k and of a mean's interval match their definitions."""

import itertools
import random

import pytest

from areno_tools.eval.evaluation import pass_at
from areno_tools.statistics import mean_and_interval, paired_difference


def test_pass_at_k_is_the_share_of_subsets_with_a_pass():
    for passed, k in itertools.product(range(7), range(1, 7)):
        subsets = list(itertools.combinations([1] * passed + [0] * (6 - passed), k))
        assert pass_at(k, 6, passed) == pytest.approx(sum(map(any, subsets)) / len(subsets))


def test_the_interval_is_wilsons_for_single_answers():
    assert mean_and_interval([[0]] * 10)[1] == pytest.approx([0, 0.2775], abs=1e-4)
    assert mean_and_interval([[1]] * 81 + [[0]] * 182)[1] == pytest.approx(
        [0.2553, 0.3662], abs=1e-4
    )


@pytest.mark.parametrize("scale", [1, 3])
def test_the_interval_covers_the_truth_when_a_rows_samples_go_together(scale):
    draw, covered = random.Random(0), 0
    for _ in range(400):
        chances = [draw.betavariate(0.3, 0.7) for _ in range(60)]
        low, high = mean_and_interval(
            [[scale * (draw.random() < p) for _ in range(8)] for p in chances]
        )[1]
        covered += low <= 0.3 * scale <= high
    assert 0.92 < covered / 400 < 0.98


def test_a_paired_difference_uses_only_the_rows_in_both():
    first = {"a": [1.0], "b": [5.0], "c": [9.0], "only here": [100.0]}
    second = {"c": [12.0], "b": [6.0, 8.0], "a": [2.0], "only there": [-100.0]}
    mean, interval = paired_difference(first, second)  # of 1, 2 and 3, whose deviation is 1
    assert [mean, *interval] == pytest.approx([2, -0.484, 4.484], abs=1e-3)


@pytest.mark.parametrize(("rows", "wins", "losses"), [(100, 4, 0), (5, 5, 0), (100, 9, 3)])
def test_a_paired_interval_is_the_same_in_either_order(rows, wins, losses):
    first = {row: [float(wins <= row < wins + losses)] for row in range(rows)}
    second = {row: [float(row < wins)] for row in range(rows)}
    (low, high), back = paired_difference(first, second)[1], paired_difference(second, first)[1]
    assert low < high and back == pytest.approx([-high, -low])


@pytest.mark.parametrize("rows", [2, 5, 8])
def test_a_paired_interval_covers_the_truth_on_few_rows(rows):
    draw, covered = random.Random(0), 0
    for _ in range(2000):
        first, second = ({row: [draw.gauss(mean)] for row in range(rows)} for mean in (0, 1))
        low, high = paired_difference(first, second)[1]
        covered += low <= 1 <= high
    assert 0.935 < covered / 2000 < 0.965
