"""Decides which tokens the next forward pass computes. No tensors here."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from areno.engine.pages import Match, Page, PagePool
from areno.forest import Run


@dataclass(eq=False)
class Stream:
    """A request as the scheduler sees it. Whoever samples appends to `tokens`."""

    id: int
    tokens: list[int]
    computed: int = 0
    cached: int | None = None  # prompt tokens that were found in the cache
    pages: list[Page] = field(default_factory=list)


@dataclass(frozen=True)
class Chunk:
    """Consecutive tokens of one request: a whole prompt, a piece of one, or one decoded token."""

    request_id: int
    tokens: tuple[int, ...]
    position: int
    slots: tuple[int, ...]
    context: tuple[Run, ...]
    samples: bool  # it reaches the request's last token, so its logits are wanted


@dataclass(frozen=True)
class Plan:
    chunks: tuple[Chunk, ...]
    copies: tuple[tuple[int, int], ...]  # (from slot, to slot), before the forward pass


class Scheduler:
    """First come, first served. When pages run out, the newest request gives way."""

    def __init__(self, pool: PagePool, max_running: int, max_batch_tokens: int) -> None:
        self.pool = pool
        self.max_running = max_running
        self.max_batch_tokens = max_batch_tokens
        self.waiting: list[Stream] = []
        self.running: list[Stream] = []
        self.preemptions = 0

    @property
    def tokens_in_hand(self) -> int:
        return sum(len(stream.tokens) for stream in (*self.waiting, *self.running))

    def add(self, stream: Stream) -> None:
        self.waiting.append(stream)

    def remove(self, stream: Stream) -> None:
        (self.running if stream.pages else self.waiting).remove(stream)
        self.pool.release(stream.pages)
        stream.pages, stream.computed = [], 0

    def restart(self) -> None:
        """Forgets all cached state. Running requests keep their tokens and prefill them again."""
        while self.running:
            self._requeue_newest()
        self.pool.forget()

    def plan(self) -> Plan:
        """The next batch. Call `commit` once it has run, or `restart` if it could not."""
        chunks: list[Chunk] = []
        copies: list[tuple[int, int]] = []
        budget, preemptions = self.max_batch_tokens, self.preemptions

        while len(chunks) < len(self.running) and budget:
            stream = self.running[len(chunks)]
            count = min(budget, len(stream.tokens) - stream.computed)
            if self._pages_for(stream.computed + count) - len(stream.pages) > self.pool.available:
                self._requeue_newest()
                self.preemptions += 1
                continue
            chunks.append(self._advance(stream, count))
            budget -= count

        # Pages just taken from one request are not for another to start on.
        seats = self.max_running - len(self.running) if self.preemptions == preemptions else 0
        for stream in self.waiting[: max(seats, 0)]:
            if not budget:
                break
            # The last token is always computed: its logits are not cached.
            match = self.pool.match(stream.tokens[:-1])
            if match.partial and match.partial.written < match.partial_length:
                continue  # being computed in this plan; it can be copied in the next
            already_held = sum(page.holders > 0 for page in match.pages)
            if self._pages_for(len(stream.tokens)) - already_held > self.pool.available:
                break
            copies += self._admit(stream, match)
            chunks.append(self._advance(stream, min(budget, len(stream.tokens) - stream.computed)))
            budget -= len(chunks[-1].tokens)
        return Plan(tuple(chunks), tuple(copies))

    def commit(self) -> None:
        for stream in self.running:
            for page in reversed(stream.pages):
                if page.written == len(page.tokens):
                    break
                page.written = len(page.tokens)

    def _admit(self, stream: Stream, match: Match) -> Iterator[tuple[int, int]]:
        """Shares whole pages. The page that the request will write to is copied instead."""
        self.waiting.remove(stream)
        self.running.append(stream)
        self.pool.hold(match.pages)
        size = self.pool.page_size
        stream.pages = list(match.pages)
        stream.computed = len(match.pages) * size + match.partial_length
        if stream.cached is None:
            stream.cached = stream.computed
        if match.partial:
            own = self.pool.extend(stream.pages)
            own.tokens = match.partial.tokens[: match.partial_length]
            for offset in range(match.partial_length):
                yield match.partial.index * size + offset, own.index * size + offset

    def _advance(self, stream: Stream, count: int) -> Chunk:
        start, size = stream.computed, self.pool.page_size
        tokens = tuple(stream.tokens[start : start + count])
        slots = []
        for position, token in enumerate(tokens, start):
            page = stream.pages[-1] if position % size else self.pool.extend(stream.pages)
            page.tokens.append(token)
            slots.append(page.index * size + position % size)
        stream.computed += count
        context = tuple((page.index * size, len(page.tokens)) for page in stream.pages)
        samples = stream.computed == len(stream.tokens)
        return Chunk(stream.id, tokens, start, tuple(slots), context, samples)

    def _requeue_newest(self) -> None:
        stream = self.running[-1]
        self.remove(stream)
        self.waiting.insert(0, stream)

    def _pages_for(self, tokens: int) -> int:
        return -(-tokens // self.pool.page_size)
