"""A forest holds each distinct prefix of its sequences once."""

from itertools import pairwise

from hypothesis import given

from areno.batch.forest import merge
from helpers.forests import prefixes, sequence_lists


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
