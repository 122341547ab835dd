"""A token forest is the only batch type: a flat array of tokens, cut into trees of segments.

A token attends to its segment's ancestors and to the earlier tokens of its own segment. So a prefix
that many sequences share is computed once, and gets the sum of their gradients.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any, Self

import torch
from torch import Tensor, nn

from areno.base.config import AttnBackend
from areno.batch.tokens import (
    Coordinates,
    Marked,
    coordinates_of,
    ids_of,
    image_left,
    shared_length,
)
from areno.hardware.device import Placement, upload

# A run is a range of consecutive key/value slots, given as (first, count).
SlotRun = tuple[int, int]
# A segment's recurrent state is read from the first slot, if any, and is written to the others.
StateSlots = tuple[int | None, tuple[int, ...]]
# A replacement for `ops.linear`. It takes a projection, its input and its weight.
Products = Callable[[nn.Module, Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class Visibility:
    """The attention mask: the runs of slots that each segment attends to, its own tokens last.

    In training a slot is an index into the forest. In generation it is an index into the cache. The
    tensors stay on the host.
    """

    token_offsets: Tensor  # [segments + 1]: the range of tokens that each segment holds
    run_offsets: Tensor  # [segments + 1]: the range of `runs` that each segment reads
    runs: Tensor  # [runs, 2]
    reads_cache: bool = False
    attn_backend: AttnBackend = "auto"
    # A kernel stores here what it computes for one layer and reuses for the others.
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
    """The form of `Visibility` for a decode step, where each segment is one token.

    Its tensors are all on the device, so a recorded step can be replayed with new values in them.
    """

    lengths: Tensor  # [tokens]: how many slots each token sees, its own slot last
    starts: Tensor  # [tokens]: where each token's list of pages starts in `pages`
    pages: Tensor
    page_size: int
    most_pages: int  # the most pages that any one token reads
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
    """The input of one forward pass: tokens, positions and what each token sees."""

    tokens: Tensor  # [tokens]
    positions: Tensor  # [tokens]
    parents: Sequence[int | None]  # [segments]; None for a root, or where the past is cached
    visibility: Visibility | PageTable
    cache_slots: Tensor | None = None  # [tokens]: where generation stores each token's state
    window: "Window | None" = None
    states: Sequence[StateSlots] = ()  # [segments], in generation
    marks: Sequence[tuple[int, Marked]] = ()  # each `Marked` token, with its index in the forest
    # M-RoPE coordinates [tokens, 3] are set only if an image makes them differ from `positions`.
    coordinates: Tensor | None = None
    state_slots: Tensor | None = None  # [tokens]: replaces `states` in a decode step
    products: Products | None = None  # records or replays matmul outputs
    # In training, each layer of experts leaves here its router's scores and its choices.
    routing: dict[nn.Module, tuple[Tensor, Tensor]] | None = None
    share: Any = None  # a `TokenShare`, if this is one rank's part in context parallelism
    # A layer stores here what it computes once for the other layers to reuse.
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

    def after(self, start: int) -> Self:
        """Returns the forest without its first `start` tokens, a prefix of every sequence. The
        prefix keeps its slots, so a mixer must read it from a cache."""
        if not start:
            return self
        seen = self.visibility
        assert isinstance(seen, Visibility)
        gone = int(seen.token_offsets[1] == start)  # 1 if the first segment ends there
        visibility = Visibility(
            (seen.token_offsets[gone:] - start).clamp(min=0),
            seen.run_offsets[gone:] - seen.run_offsets[gone],
            seen.runs[int(seen.run_offsets[gone]) :],
        )
        return replace(
            self,
            tokens=self.tokens[start:],
            positions=self.positions[start:],
            parents=[None if p is None or p < gone else p - gone for p in self.parents[gone:]],
            visibility=visibility,
            marks=[(place - start, token) for place, token in self.marks if place >= start],
            coordinates=None if self.coordinates is None else self.coordinates[start:],
        )

    def note_routing(self, layer: nn.Module, scores: Tensor, chosen: Tensor) -> None:
        if self.routing is not None:
            self.routing.setdefault(layer, (scores, chosen))  # a recomputed layer changes nothing

    def upload(self, values: Any) -> Tensor:
        return upload(values, self.tokens.device)

    @property
    def is_generating(self) -> bool:
        """Returns whether `Cache.write` will give the whole paged cache, and no gradient."""
        return self.cache_slots is not None

    @property
    def image_places(self) -> list[int]:
        """Lists the indices of the tokens that stand for parts of images."""
        return [place for place, token in self.marks if token.image]

    @cached_property
    def image_left(self) -> Tensor | None:
        """Returns how many tokens of the same image follow each token [tokens], if any do."""
        left = [0] * len(self)
        for place, token in self.marks:
            left[place] = image_left(token)
        return self.upload(left) if any(left) else None

    @cached_property
    def routes(self) -> tuple[Tensor, Tensor] | None:
        """Returns the indices of the tokens whose experts were recorded in sampling, and those
        experts as [tokens, layers * top_k]."""
        given = {place: token.route for place, token in self.marks if token.route}
        if not given:
            return None
        experts = torch.frombuffer(bytearray(b"".join(given.values())), dtype=torch.int16)
        return self.upload(list(given)), self.upload(experts.view(len(given), -1).long())


@dataclass(frozen=True)
class Window:
    """The cache slots that sliding-window layers use in generation."""

    visibility: Visibility | PageTable
    cache_slots: Tensor


def split_marks(tokens: Sequence[int]) -> tuple[Tensor, list[tuple[int, Marked]]]:
    if min(tokens) >= 0:
        return torch.tensor(tokens), []
    return torch.tensor(ids_of(tokens)), [
        (i, t) for i, t in enumerate(tokens) if isinstance(t, Marked)
    ]


def merge(sequences: Sequence[list[int]]) -> tuple[Forest, list[Tensor]]:
    """Merges non-empty `sequences` into a forest, and returns it with each one's token indices."""
    tokens: list[int] = []
    positions: list[int] = []
    coordinates: dict[int, list[Coordinates]] = {}  # keyed by the index where they start
    paths: dict[int, list[int]] = {}
    # `branches` maps the index of a sequence's first unshared token to the token before it, or -1.
    branches: dict[int, int] = {}

    # In sorted order, a sequence's longest prefix in common with any earlier sequence is the one
    # that it shares with the sequence just before it.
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
    """Returns coordinates [tokens, 3]: each of `stretches` from its index on, else `positions`."""
    if not stretches:
        return None
    coordinates = positions[:, None].repeat(1, 3)
    for start, stretch in stretches.items():
        coordinates[start : start + len(stretch)] = torch.tensor(stretch).view(-1, 3)
    return coordinates


def _segments(branches: dict[int, int], size: int) -> tuple[list[int | None], Visibility]:
    """Cuts a segment wherever a branch starts or leaves, so a child follows its whole parent."""
    cuts = sorted({*branches, *(place + 1 for place in branches.values()), size})
    ending_at = {end - 1: segment for segment, end in enumerate(cuts[1:])}
    parents = [ending_at.get(branches.get(start, start - 1)) for start in cuts[:-1]]
    contexts: list[list[SlotRun]] = []
    for parent, (start, end) in zip(parents, pairwise(cuts), strict=True):
        context = [] if parent is None else list(contexts[parent])
        first = context.pop()[0] if context and sum(context[-1]) == start else start
        contexts.append([*context, (first, end - first)])
    return parents, Visibility.of([end - start for start, end in pairwise(cuts)], contexts)
