"""A plan: the scheduler's description of one forward pass. It holds no tensors."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Self

import numpy
from numpy.typing import NDArray

from areno.batch.forest import StateSlots
from areno.batch.tokens import Coordinates

Ints = NDArray[numpy.int64]
Copies = list[tuple[int, int]]  # (from slot, to slot)


@dataclass(slots=True)
class Context:
    """Where one kind of layer caches a chunk's tokens and those they attend to."""

    slots: list[int]
    pages: "array[int]"  # packed, so that joining a batch's page lists is a memory copy
    length: int  # the number of tokens in those pages, which end with the chunk's own


@dataclass(slots=True)
class Chunk:
    """A span of one request's tokens, such as all or part of its prompt."""

    request_id: int
    tokens: list[int]
    position: int
    context: Context
    samples: bool  # the chunk reaches the request's last token, so its logits are wanted
    coordinates: list[Coordinates] | None = None
    window: Context | None = None
    states: StateSlots | None = None
    # If the prompt is being scored, these are the tokens that follow, and a number of top tokens.
    scores: tuple[list[int], int] | None = None
    adapter: int = 0


@dataclass
class Contexts:
    """The `Context` of many rows, as columns."""

    pages: Ints  # each row's pages, one row after another
    lengths: Ints
    page_size: int

    @classmethod
    def of(cls, tables: Sequence["array[int]"], lengths: Sequence[int], page_size: int) -> Self:
        own = (table[: -(-n // page_size)] for table, n in zip(tables, lengths, strict=True))
        pages = numpy.frombuffer(b"".join(own), numpy.int64)
        return cls(pages, numpy.array(lengths, numpy.int64), page_size)

    @cached_property
    def offsets(self) -> Ints:
        """Returns where each row starts in `pages`, and then where the last one ends."""
        return numpy.concatenate([[0], (-(-self.lengths // self.page_size)).cumsum()])

    def slots(self, back: int = 0) -> Ints:
        """Returns the slot of each row's last token, or of the one `back` tokens before that."""
        page, within = numpy.divmod(self.lengths - 1 - back, self.page_size)
        return self.pages[self.offsets[:-1] + page] * self.page_size + within

    def rows(self) -> list[Context]:
        tables = (array("q", own.tobytes()) for own in numpy.split(self.pages, self.offsets[1:-1]))
        slots = self.slots()[:, None].tolist()
        return [*map(Context, slots, tables, self.lengths.tolist())]


@dataclass
class Decodes:
    """The requests that compute their latest token and sample, as columns. Their drafts follow."""

    request_ids: list[int]
    tokens: list[int]
    coordinates: list[int]  # a token's position, unless an image before it has shifted that
    context: Contexts
    window: Contexts | None
    states: list[int] | None  # each state is updated in its slot
    adapters: list[int]

    def __len__(self) -> int:
        return len(self.request_ids)

    def without_rows(self) -> "Decodes":
        empty = Contexts.of([], [], self.context.page_size)
        return Decodes([], [], [], empty, self.window and empty, None, [])

    def as_chunks(self) -> list[Chunk]:
        """Returns these rows in the form that lets them share a forest with other chunks."""
        windows, chunks = self.window.rows() if self.window else None, []
        for row, context in enumerate(self.context.rows()):
            position, coordinate = context.length - 1, self.coordinates[row]
            chunk = Chunk(self.request_ids[row], [self.tokens[row]], position, context, True)
            chunk.coordinates = None if coordinate == position else [(coordinate,) * 3]
            chunk.window = windows[row] if windows else None
            chunk.states = (self.states[row], (self.states[row],)) if self.states else None
            chunk.adapter = self.adapters[row]
            chunks.append(chunk)
        return chunks


@dataclass
class Plan:
    """A plan's rows are its decodes, and then its chunks."""

    decodes: Decodes
    chunks: list[Chunk] = field(default_factory=list)
    # These cache slots are copied before the forward pass.
    copies: Copies = field(default_factory=list)
    window_copies: Copies = field(default_factory=list)
    drafted: int = 0  # the last of `decodes`, whose tokens may not be the ones that get sampled

    @property
    def prefilled_tokens(self) -> int:
        return sum(len(chunk.tokens) for chunk in self.chunks)

    @property
    def token_count(self) -> int:
        return len(self.decodes) + self.prefilled_tokens

    @property
    def sampling_ids(self) -> list[int]:
        return self.decodes.request_ids + [c.request_id for c in self.chunks if c.samples]

    @property
    def sampling_adapters(self) -> list[int]:
        return self.decodes.adapters + [c.adapter for c in self.chunks if c.samples]
