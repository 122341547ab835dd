"""Rows are split into micro-batches that keep shared prefixes together."""

from hypothesis import given
from hypothesis import strategies as st

from areno.learner.microbatch import Trunk, split
from helpers.forests import prefixes, sequence_lists


def passes(parts, units, start=0):
    """Yields each pass's units, which a trunk has none of, and how many tokens it computes."""
    for part in parts:
        if isinstance(part, Trunk):
            below = [*passes(part.parts, units, len(part.tokens))]
            sequences = [row for indices, _ in below for index in indices for row in units[index]]
            assert all(row[:-1][: len(part.tokens)] == part.tokens for row in sequences)
            yield [], len(part.tokens) - start
            yield from below
        else:
            yield part, len(prefixes(row for index in part for row in units[index])) - start


@given(sequence_lists, st.integers(1, 40), st.none() | st.integers(1, 5), st.integers(1, 2))
def test_micro_batches_cover_every_unit_once_within_the_limits(
    sequences, max_tokens, max_units, unit_rows
):
    units = [sequences[at : at + unit_rows] for at in range(0, len(sequences), unit_rows)]
    found = [*passes(split(units, lambda _: max_tokens, max_units), units)]
    assert sorted(index for part, _ in found for index in part) == list(range(len(units)))
    for part, tokens in found:
        assert tokens > 0 and len(part) <= (max_units or len(part))
        assert len(part) <= 1 or tokens <= max_tokens


@given(sequence_lists, st.integers(1, 19))
def test_under_a_small_budget_no_token_is_computed_twice(sequences, max_tokens):
    units = [[[*sequence, 9 + number]] for number, sequence in enumerate(sequences)]
    found = passes(split(units, lambda _: max_tokens), units)
    assert sum(tokens for _, tokens in found) == len(prefixes(row for (row,) in units))


def test_micro_batches_break_between_groups_when_they_can():
    rows = [[group] * 20 + [sample] * 10 for sample in range(10, 14) for group in range(3)]
    parts = split([[row] for row in rows], lambda _: 100)
    assert [{rows[index][0] for index in part} for part in parts] == [{0}, {1}, {2}]


def test_a_prefix_too_short_to_repay_a_pass_is_repeated():
    units = [[[0, 0] + [sample] * 500] for sample in range(1, 5)]
    assert split(units, lambda _: 640) == [[0], [1], [2], [3]]


def test_rows_whose_prefix_is_too_long_for_a_trunk_share_one_pass():
    units = [[[0] * 900 + [sample] * 20] for sample in range(1, 5)]
    assert isinstance(split(units, lambda _: 50)[0], Trunk)
    assert split(units, lambda _: 50, None, 800, 1000) == [[0, 1, 2, 3]]
    assert split(units, lambda _: 50, None, 800, 940) == [[0, 1], [2, 3]]
