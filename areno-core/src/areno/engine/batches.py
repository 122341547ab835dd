"""This module turns a plan's chunks into the forest that the model takes."""

from collections.abc import Callable, Sequence
from itertools import accumulate

import numpy
import torch
from numpy.typing import NDArray
from torch import Tensor

from areno.base.device import upload
from areno.batch.forest import Forest, PageTable, Visibility, Window, placed, split_marks
from areno.engine.plan import Chunk, Context
from areno.nn.cache import PagedCache
from areno.nn.decoder import Decoder
from areno.nn.kept import NOWHERE, KeptActivations
from areno.ops.dispatch import Graphs, graphs_for

_FIRST_CAPACITY = 1 << 20
_FIELDS = 10


def forest_of(chunks: Sequence[Chunk], page_size: int) -> Forest:
    lengths = [len(chunk.tokens) for chunk in chunks]

    def seen(contexts: Sequence[Context]) -> tuple[Visibility, Tensor]:
        ends = numpy.cumsum([0, *(len(context.pages) for context in contexts)])
        firsts = _pages(contexts) * page_size
        runs = numpy.stack([firsts, numpy.full_like(firsts, page_size)], axis=1)
        runs[ends[1:] - 1, 1] = [(context.length - 1) % page_size + 1 for context in contexts]
        offsets = torch.tensor([0, *accumulate(lengths)]), torch.from_numpy(ends)
        slots = torch.tensor([slot for context in contexts for slot in context.slots])
        return Visibility(*offsets, torch.from_numpy(runs), reads_cache=True), slots

    ids, marks = split_marks([token for chunk in chunks for token in chunk.tokens])
    positions = torch.tensor([c.position + i for c in chunks for i in range(len(c.tokens))])
    recent = [chunk.window for chunk in chunks if chunk.window]
    starts = zip(accumulate(lengths, initial=0), chunks, strict=False)
    return Forest(
        ids,
        positions,
        [None] * len(chunks),
        *seen([chunk.context for chunk in chunks]),
        Window(*seen(recent)) if recent else None,
        [chunk.states for chunk in chunks if chunk.states],
        marks,
        placed(positions, {start: c.coordinates for start, c in starts if c.coordinates}),
    )


def _pages(contexts: Sequence[Context]) -> NDArray[numpy.int64]:
    return numpy.frombuffer(b"".join(context.pages for context in contexts), numpy.int64)


def bucket(batch: int) -> int:
    """Returns the padded size of a decode batch: 1, 2, 4, 8, then in steps of 16, then of 32."""
    if batch <= 8:
        return 1 << (batch - 1).bit_length()
    step = 16 if batch <= 128 else 32
    return -(-batch // step) * step


class DecodeSteps:
    """This class captures a graph of the decode step for each batch size. All that varies between
    steps is in one buffer, and weights change in place, so a graph stays valid."""

    def __init__(self, model: Decoder, eager: bool, kept: KeptActivations) -> None:
        self._model, self._eager, self._kept = model, eager, kept
        self._buffer = torch.empty(0)
        self._recorded_for: object = None
        self._graphs: Graphs | None = None
        self._replays: dict[int, Callable[[], Tensor]] = {}

    def run(
        self,
        chunks: Sequence[Chunk],
        cache: PagedCache,
        kept_rows: list[int],
        earlier: Tensor | None = None,
    ) -> Tensor:
        """Returns the hidden states [chunks, hidden], which are valid until the next step.

        If the device tensor `earlier` is given, each chunk's token is an index into that tensor.
        """
        placement, count = self._model.placement, len(chunks)
        size = count if self._eager else bucket(count)
        values = _packed(chunks, size, cache, kept_rows)
        if len(values) > len(self._buffer):
            capacity = max(2 * len(values), _FIRST_CAPACITY)
            self._buffer = torch.empty(capacity, dtype=torch.int64, device=placement.device)
        self._buffer[: len(values)] = upload(values, placement.device)
        if earlier is not None:
            self._buffer[:count] = earlier.index_select(0, self._buffer[:count])

        # A graph holds raw addresses, and does not keep the tensors at them alive.
        now = (
            cache.address,
            cache.size,
            self._kept.layout,
            len(self._buffer),
            torch.get_num_threads(),
        )
        if now != self._recorded_for:
            self.forget()
            self._recorded_for = now
            self._graphs = (
                None if self._eager else graphs_for(placement.device, placement.activation_dtype)
            )
        if size in self._replays:
            return self._replays[size]()[:count]

        def step() -> Tensor:
            return self._model(self._forest(size, cache), cache)

        if not self._graphs:
            return step()[:count]
        hidden, replay = self._graphs.capture(step)
        if replay:
            self._replays[size] = replay
        else:
            self._graphs = None
        return hidden[:count]

    def forget(self) -> None:
        self._replays.clear()
        self._recorded_for = self._graphs = None

    def _forest(self, size: int, cache: PagedCache) -> Forest:
        fields = self._buffer[: _FIELDS * size].view(_FIELDS, size)
        tokens, positions, states, kept_rows = fields[:4]
        page_size, backend = cache.size.page_size, self._model.placement.attn_backend
        most = -(-min(self._model.config.context_len, cache.size.slots["tokens"]) // page_size)

        def seen(slots: Tensor, lengths: Tensor, starts: Tensor) -> tuple[PageTable, Tensor]:
            return PageTable(lengths, starts, self._buffer, page_size, most, backend), slots

        whole, window = seen(*fields[4:7]), Window(*seen(*fields[7:]))
        products = self._kept.writer(kept_rows)
        return Forest(tokens, positions, (), *whole, window, state_slots=states, products=products)


def _packed(
    chunks: Sequence[Chunk], size: int, cache: PagedCache, kept_rows: list[int]
) -> NDArray[numpy.int64]:
    """Packs a step's inputs into one array: the fields [_FIELDS, size], then the page lists."""
    spare, padding = cache.size.slots, size - len(chunks)
    fields = [
        [chunk.tokens[0] for chunk in chunks] + [0] * padding,
        # Text has the same coordinate on every axis.
        [c.coordinates[0][0] if c.coordinates else c.position for c in chunks] + [0] * padding,
        [c.states[1][0] if c.states else 0 for c in chunks] + [spare["states"]] * padding,
        kept_rows + [NOWHERE] * padding,
    ]
    lists: list[NDArray[numpy.int64]] = []
    whole, recent = [c.context for c in chunks], [c.window for c in chunks if c.window]
    for contexts, slot in ((whole, spare["tokens"]), (recent, spare["window"])):
        first, padding = _FIELDS * size + sum(map(len, lists)), size - len(contexts)
        *starts, last = accumulate((len(context.pages) for context in contexts), initial=first)
        fields += [
            [context.slots[0] for context in contexts] + [slot] * padding,
            [context.length for context in contexts] + [1] * padding,
            starts + [last] * padding,
        ]
        lists += [_pages(contexts), numpy.array([slot // cache.size.page_size])]
    return numpy.concatenate([numpy.array(fields).ravel(), *lists])
