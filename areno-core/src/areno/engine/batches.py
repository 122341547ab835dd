"""The model's inputs for a plan: a token forest for its chunks, and graphs for its decodes."""

from collections.abc import Callable, Sequence
from itertools import accumulate

import numpy
import torch
from torch import Tensor

from areno.batch.forest import Forest, PageTable, Visibility, Window, placed, split_marks
from areno.engine.plan import Chunk, Context, Contexts, Decodes, Ints
from areno.hardware.device import upload
from areno.nn.activation_cache import NOWHERE, ActivationCache
from areno.nn.cache import PagedCache
from areno.nn.model import Model
from areno.ops.dispatch import Graphs, graphs_for

_FIRST_CAPACITY = 1 << 20
_FIELDS = 11


def forest_of(chunks: Sequence[Chunk], page_size: int) -> Forest:
    lengths = [len(chunk.tokens) for chunk in chunks]

    def seen(contexts: Sequence[Context]) -> tuple[Visibility, Tensor]:
        joined = Contexts.of([c.pages for c in contexts], [c.length for c in contexts], page_size)
        firsts = joined.pages * page_size
        runs = numpy.stack([firsts, numpy.full_like(firsts, page_size)], axis=1)
        runs[joined.offsets[1:] - 1, 1] = (joined.lengths - 1) % page_size + 1
        offsets = torch.tensor([0, *accumulate(lengths)]), torch.from_numpy(joined.offsets)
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


def bucket(batch: int) -> int:
    """Returns the padded size of a decode batch: 1, 2, 4, 8, then in steps of 16, then of 32."""
    if batch <= 8:
        return 1 << (batch - 1).bit_length()
    step = 16 if batch <= 128 else 32
    return -(-batch // step) * step


class DecodeSteps:
    """A captured graph of the decode step for each batch size. All that varies between steps is in
    one buffer, and weights change in place, so a graph stays valid."""

    def __init__(self, model: Model, eager: bool, kept: ActivationCache) -> None:
        self._model, self._eager, self._kept = model, eager, kept
        self._buffer = torch.empty(0)
        self._recorded_for: object = None
        self._address: int | None = None
        self._graphs: Graphs | None = None
        self._replays: dict[int, Callable[[], Tensor]] = {}
        # A batch shrinks as its sequences end, and a GPU's capture would stall some later rollout.
        self.captures_smaller = model.placement.on_gpu

    def run(
        self,
        decodes: Decodes,
        cache: PagedCache,
        kept_rows: list[int],
        earlier: Tensor | None = None,
    ) -> Tensor:
        """Returns the hidden states [decodes, hidden], which are valid until the next step.

        If the device tensor `earlier` is given, each row's token is an index into that tensor.
        """
        placement, count = self._model.placement, len(decodes)
        size = count if self._eager else bucket(count)
        values = _packed(decodes, size, cache, kept_rows)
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
        hidden = self._capture(size, cache)
        if self.captures_smaller and self._graphs:
            for smaller in sorted({*map(bucket, range(1, size))} - {*self._replays}, reverse=True):
                padding = _packed(decodes.without_rows(), smaller, cache, [])
                self._buffer[: len(padding)] = upload(padding, placement.device)
                self._capture(smaller, cache)
        return hidden[:count]

    def _capture(self, size: int, cache: PagedCache) -> Tensor:
        """Runs the step that the buffer describes, and keeps its graph if there can be one."""

        def step() -> Tensor:
            return self._model(self._forest(size, cache), cache)

        if not self._graphs:
            return step()
        hidden, replay = self._graphs.capture(step)
        if replay:
            self._replays[size] = replay
        else:
            self._graphs = None
        return hidden

    def follow(self, cache: PagedCache) -> None:
        """Forgets the graphs on every rank of a replica if the cache has moved on any, as the ranks
        must capture their collectives together."""
        if any(self._model.tp.objects(cache.address != self._address)):
            self.forget()
        self._address = cache.address

    def forget(self) -> None:
        self._replays.clear()
        self._recorded_for = self._graphs = None

    def _forest(self, size: int, cache: PagedCache) -> Forest:
        fields = self._buffer[: _FIELDS * size].view(_FIELDS, size)
        tokens, positions, states, kept_rows = fields[:4]
        self._model.choose_adapters(fields[10])
        page_size, backend = cache.size.page_size, self._model.placement.attn_backend
        most = -(-min(self._model.config.context_len, cache.size.slots["tokens"]) // page_size)

        def seen(slots: Tensor, lengths: Tensor, starts: Tensor) -> tuple[PageTable, Tensor]:
            return PageTable(lengths, starts, self._buffer, page_size, most, backend), slots

        whole, window = seen(*fields[4:7]), Window(*seen(*fields[7:10]))
        products = self._kept.writer(kept_rows)
        return Forest(tokens, positions, (), *whole, window, state_slots=states, products=products)


def _packed(decodes: Decodes, size: int, cache: PagedCache, kept_rows: list[int]) -> Ints:
    """Packs a step's inputs into one array: the fields [_FIELDS, size], then the page lists."""
    spare, count = cache.size.slots, len(decodes)
    # The rows after `count` are padding. They read and write only each store's spare slot.
    fields = numpy.zeros((_FIELDS, size), numpy.int64)
    fields[0, :count], fields[1, :count] = decodes.tokens, decodes.coordinates
    fields[2], fields[3] = spare["states"], NOWHERE
    fields[2, :count], fields[3, :count] = decodes.states or 0, kept_rows
    fields[10, :count] = decodes.adapters
    parts = [fields.ravel()]
    kinds = (decodes.context, spare["tokens"]), (decodes.window, spare["window"])
    for own, (contexts, slot) in zip((fields[4:7], fields[7:10]), kinds, strict=True):
        if contexts:
            first = sum(map(len, parts))
            own.T[count:] = slot, 1, first + len(contexts.pages)
            own[:, :count] = contexts.slots(), contexts.lengths, first + contexts.offsets[:-1]
            parts += [contexts.pages, numpy.array([slot // contexts.page_size])]
    return numpy.concatenate(parts)
