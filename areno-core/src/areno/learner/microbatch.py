"""Cuts an update into forests that fit a token budget, repeating as little as it can."""

from collections.abc import Iterator, Sequence

from areno.forest import shared_length


def split(
    sequences: Sequence[list[int]], max_tokens: int, max_rows: int | None = None
) -> Iterator[list[int]]:
    """Yields lists of indices. A sequence longer than the budget is a micro-batch by itself."""
    order = sorted(range(len(sequences)), key=sequences.__getitem__)
    ranked = [sequences[index] for index in order]
    shared = [0, *map(shared_length, ranked, ranked[1:]), 0]  # with the sequence before
    max_rows = max_rows or len(order)

    start = 0
    while start < len(order):
        end, size, cuts = start + 1, len(ranked[start]), []
        while end < len(order) and end - start < max_rows:
            if 2 * size >= max_tokens:
                cuts.append(end)
            size += len(ranked[end]) - shared[end]
            if size > max_tokens:
                break
            end += 1
        # A cut repeats the prefix shared across it. Of the cuts that leave the micro-batch at
        # least half full, take the cheapest, and the latest among equals.
        end = min([end, *reversed(cuts)], key=shared.__getitem__)
        yield order[start:end]
        start = end
