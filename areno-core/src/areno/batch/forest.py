"""The one batch type: a flat array of tokens, cut into segments that may have a parent.

A token sees its ancestors and its own segment's past. So a prefix that many sequences share is
computed once, and gets the sum of their gradients.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any, Self

import torch
from torch import Tensor

from areno.base.choices import AttnBackend
from areno.base.device import Placement, upload
from areno.batch.tokens import (
    Coordinates,
    Marked,
    coordinates_of,
    ids_of,
    image_left,
    shared_length,
)

# Consecutive key/value slots: (first, how many).
SlotRun = tuple[int, int]
# The slot that a segment's recurrent state starts from, if any, and those that it ends up in.
StateSlots = tuple[int | None, tuple[int, ...]]


@dataclass(frozen=True)
class Visibility:
    """What each segment attends to: runs of slots, in order, ending with its own tokens.

    In training a slot is a place in the forest. In generation it is a place in the cache.
    These tensors stay on the host.
    """

    token_offsets: Tensor  # [segments + 1]: segment s holds these tokens
    run_offsets: Tensor  # [segments + 1]: and reads these rows of `runs`
    runs: Tensor  # [runs, 2]
    reads_cache: bool = False
    attn_backend: AttnBackend = "auto"
    # What a kernel works out for one layer, and keeps for the others.
    memo: dict[Any, Any] = field(default_factory=dict, init=False, compare=False)

    @classmethod
    def of(cls, lengths: Sequence[int], contexts: Sequence[Sequence[SlotRun]]) -> "Visibility":
        return cls(
            torch.tensor([0, *accumulate(lengths)]),
            torch.tensor([0, *accumulate(map(len, contexts))]),
            torch.tensor([run for context in contexts for run in context]),
        )


@dataclass(frozen=True)
class PageTable:
    """The visibility of a decode step, where each segment is one token.

    It is all on the device, so a recorded step can be run again with other values in it.
    """

    lengths: Tensor  # [tokens]: how many slots each sees, its own the last
    starts: Tensor  # [tokens]: and where in `pages` they are listed
    pages: Tensor
    page_size: int
    most_pages: int  # of one token
    attn_backend: AttnBackend = "auto"
    memo: dict[Any, Any] = field(default_factory=dict, init=False, compare=False)

    def on_host(self) -> Visibility:
        size, contexts = self.page_size, []
        for start, length in zip(self.starts.tolist(), self.lengths.tolist(), strict=True):
            pages = self.pages[start : start + -(-length // size)].tolist()
            contexts.append([(p * size, min(size, length - i * size)) for i, p in enumerate(pages)])
        return replace(Visibility.of([1] * len(contexts), contexts), reads_cache=True)


@dataclass(frozen=True)
class Forest:
    tokens: Tensor  # [tokens]
    positions: Tensor  # [tokens]
    parents: Sequence[int | None]  # [segments]; None for a root, or where the past is cached
    visibility: Visibility | PageTable
    cache_slots: Tensor | None = None  # [tokens]: where generation stores each token's state
    window: "Window | None" = None
    states: Sequence[StateSlots] = ()  # [segments], in generation
    marks: Sequence[tuple[int, Marked]] = ()  # with their places
    # [tokens, 3], where an image makes them differ from positions
    coordinates: Tensor | None = None
    state_slots: Tensor | None = None  # [tokens]: in a decode step, these stand for `states`
    # What one layer works out, and keeps for the others.
    memo: dict[Any, Any] = field(default_factory=dict, init=False, compare=False)

    def __len__(self) -> int:
        return len(self.tokens)

    def on(self, placement: Placement) -> Self:
        if isinstance(self.visibility, PageTable):
            return self

        def moved(tensor: Tensor | None) -> Any:
            return None if tensor is None else upload(tensor, placement.device)

        def chosen(visibility: Visibility | PageTable) -> Visibility | PageTable:
            return replace(visibility, attn_backend=placement.attn_backend)

        recent = self.window
        return replace(
            self,
            tokens=moved(self.tokens),
            positions=moved(self.positions),
            visibility=chosen(self.visibility),
            cache_slots=moved(self.cache_slots),
            window=recent and Window(chosen(recent.visibility), moved(recent.cache_slots)),
            coordinates=moved(self.coordinates),
        )

    def upload(self, values: Any) -> Tensor:
        return upload(values, self.tokens.device)

    @cached_property
    def image_left(self) -> Tensor | None:
        """[tokens]: how many tokens of the same image follow each."""
        left = [0] * len(self)
        for place, token in self.marks:
            left[place] = image_left(token)
        return self.upload(left) if any(left) else None

    @cached_property
    def routes(self) -> tuple[Tensor, Tensor] | None:
        """The places of tokens whose experts are given, and those: [tokens, layers * experts]."""
        given = {place: token.route for place, token in self.marks if token.route}
        if not given:
            return None
        experts = torch.frombuffer(bytearray(b"".join(given.values())), dtype=torch.int16)
        return self.upload(list(given)), self.upload(experts.view(len(given), -1).long())


@dataclass(frozen=True)
class Window:
    """In generation, the slots of the layers that keep only recent tokens."""

    visibility: Visibility | PageTable
    cache_slots: Tensor


def split_marks(tokens: Sequence[int]) -> tuple[Tensor, list[tuple[int, Marked]]]:
    if min(tokens) >= 0:
        return torch.tensor(tokens), []
    return torch.tensor(ids_of(tokens)), [
        (i, t) for i, t in enumerate(tokens) if isinstance(t, Marked)
    ]


def merge(sequences: Sequence[list[int]]) -> tuple[Forest, list[Tensor]]:
    """The forest of non-empty `sequences`, and the place in it of each one's every token."""
    tokens: list[int] = []
    positions: list[int] = []
    coordinates: dict[int, list[Coordinates]] = {}  # from a place on
    paths: dict[int, list[int]] = {}
    # Where a sequence's own tokens start -> the place of the token before them, or -1.
    branches: dict[int, int] = {}

    # In sorted order, the most that a sequence shares with any earlier one it shares with the
    # one just before it.
    previous: list[int] = []
    path: list[int] = []
    for index in sorted(range(len(sequences)), key=sequences.__getitem__):
        sequence = sequences[index]
        shared, start = shared_length(previous, sequence), len(tokens)
        if shared < len(sequence):
            branches[start] = path[shared - 1] if shared else -1
        if min(sequence) < 0 and (own := coordinates_of(sequence)):
            coordinates[start] = own[shared:]
        tokens += sequence[shared:]
        positions += range(shared, len(sequence))
        path = [*path[:shared], *range(start, len(tokens))]
        paths[index], previous = path, sequence

    parents, visibility = _segments(branches, len(tokens))
    (ids, marks), depths = split_marks(tokens), torch.tensor(positions)
    forest = Forest(
        ids, depths, parents, visibility, marks=marks, coordinates=placed(depths, coordinates)
    )
    return forest, [torch.tensor(paths[index]) for index in range(len(sequences))]


def placed(positions: Tensor, stretches: Mapping[int, Sequence[Coordinates]]) -> Tensor | None:
    """[tokens, 3]: each stretch from its place on, and the positions elsewhere."""
    if not stretches:
        return None
    coordinates = positions[:, None].repeat(1, 3)
    for start, stretch in stretches.items():
        coordinates[start : start + len(stretch)] = torch.tensor(stretch).view(-1, 3)
    return coordinates


def _segments(branches: dict[int, int], size: int) -> tuple[list[int | None], Visibility]:
    """Cuts wherever a branch starts or leaves, so that a child follows the whole of its parent."""
    cuts = sorted({*branches, *(place + 1 for place in branches.values()), size})
    ending_at = {end - 1: segment for segment, end in enumerate(cuts[1:])}
    parents = [ending_at.get(branches.get(start, start - 1)) for start in cuts[:-1]]
    contexts: list[list[SlotRun]] = []
    for parent, (start, end) in zip(parents, pairwise(cuts), strict=True):
        context = [] if parent is None else list(contexts[parent])
        first = context.pop()[0] if context and sum(context[-1]) == start else start
        contexts.append([*context, (first, end - first)])
    return parents, Visibility.of([end - start for start, end in pairwise(cuts)], contexts)
