"""Rows are split into micro-batches that keep shared prefixes together."""

from hypothesis import given
from hypothesis import strategies as st

from areno.learner.microbatch import split
from helpers.forests import prefixes, sequence_lists


@given(sequence_lists, st.integers(1, 40), st.none() | st.integers(1, 5))
def test_micro_batches_cover_every_row_once_within_the_limits(sequences, max_tokens, max_rows):
    parts = list(split([[sequence] for sequence in sequences], max_tokens, max_rows))
    assert sorted(index for part in parts for index in part) == list(range(len(sequences)))
    for part in parts:
        assert len(part) <= (max_rows or len(part))
        assert len(part) == 1 or len(prefixes(sequences[index] for index in part)) <= max_tokens


def test_micro_batches_break_between_groups_when_they_can():
    rows = [[group] * 20 + [sample] * 10 for sample in range(10, 14) for group in range(3)]
    parts = list(split([[row] for row in rows], max_tokens=100))
    assert [{rows[index][0] for index in part} for part in parts] == [{0}, {1}, {2}]
