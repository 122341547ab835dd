from itertools import pairwise

from hypothesis import given
from hypothesis import strategies as st

from areno.batch.forest import merge
from areno.learner.microbatch import split

sequence_lists = st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=12), min_size=1)


def prefixes(sequences):
    return {tuple(sequence[:end]) for sequence in sequences for end in range(1, len(sequence) + 1)}


@given(sequence_lists)
def test_each_distinct_prefix_is_one_token_that_sees_exactly_that_prefix(sequences):
    forest, paths = merge(sequences)
    assert len(forest) == len(prefixes(sequences))

    visibility, seen = forest.visibility, {}
    segments = list(pairwise(visibility.token_offsets.tolist()))
    contexts = pairwise(visibility.run_offsets.tolist())
    for (start, end), (first, last), parent in zip(segments, contexts, forest.parents, strict=True):
        slots = [s for at, n in visibility.runs[first:last].tolist() for s in range(at, at + n)]
        inherited = [] if parent is None else seen[segments[parent][1] - 1]
        assert slots == [*inherited, *range(start, end)]
        seen |= {place: slots[: slots.index(place) + 1] for place in range(start, end)}

    for sequence, path in zip(sequences, paths, strict=True):
        assert forest.tokens[path].tolist() == sequence
        assert forest.positions[path].tolist() == list(range(len(sequence)))
        assert seen[int(path[-1])] == path.tolist()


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
