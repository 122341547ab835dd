"""These helpers draw token sequences that share prefixes."""

from hypothesis import strategies as st

sequence_lists = st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=12), min_size=1)


def prefixes(sequences):
    return {tuple(sequence[:end]) for sequence in sequences for end in range(1, len(sequence) + 1)}
