"""The scheduler decides which tokens the next forward pass computes. It holds no tensors."""

from array import array
from dataclasses import dataclass, field

from areno.batch.tokens import Coordinates, coordinates_of, image_left
from areno.engine.pages import Match, Page, PagePool
from areno.engine.plan import Chunk, Context, Plan
from areno.engine.states import StatePool
from areno.engine.windows import WindowPool


@dataclass(eq=False)
class SequenceState:
    """A `SequenceState` is a request as the scheduler sees it."""

    id: int
    tokens: list[int]
    computed: int = 0
    cached: int | None = None  # prompt tokens that were found in the cache
    pages: list[Page] = field(default_factory=list)
    table: "array[int]" = field(default_factory=lambda: array("q"))  # the indices of `pages`
    first_in_window: int = 0  # the first of `pages` that the sliding window covers
    state: int = -1  # the slot of this sequence's recurrent state
    # The recurrent state is saved at these lengths, because other requests will start there.
    stops: list[int] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._coordinates = coordinates_of(self.tokens)

    def upcoming(self, count: int) -> list[int]:
        return self.tokens[self.computed : self.computed + count]

    def coordinates(self, start: int, end: int) -> list[Coordinates] | None:
        if (known := self._coordinates) is None:
            return None
        if len(known) < end:
            self._coordinates = known = coordinates_of(self.tokens + [0] * len(self.tokens)) or []
        return known[start:end]


class Scheduler:
    """The scheduler is first come, first served. Out of pages, it preempts the newest request."""

    def __init__(
        self,
        pool: PagePool,
        max_running: int,
        max_batch_tokens: int,
        windows: WindowPool | None = None,
        states: StatePool | None = None,
    ) -> None:
        self.pool, self.windows, self.states = pool, windows, states
        self.max_running = max_running
        self.max_batch_tokens = max_batch_tokens
        self.waiting: list[SequenceState] = []
        self.running: list[SequenceState] = []
        self.preemptions = 0
        self._is_short_of_pages = False  # the next waiting request did not fit
        self._saving: list[tuple[list[int], int]] = []  # prefixes and slots, in the current plan

    @property
    def tokens_in_hand(self) -> int:
        return sum(len(sequence.tokens) for sequence in (*self.waiting, *self.running))

    def add(self, sequence: SequenceState) -> None:
        self.waiting.append(sequence)

    def remove(self, sequence: SequenceState) -> None:
        (self.running if sequence.pages else self.waiting).remove(sequence)
        if self.windows:
            self.windows.release(sequence.pages[sequence.first_in_window :])
        if self.states and sequence.pages:  # a chat's next turn starts here
            self.states.save(sequence.tokens[: sequence.computed], sequence.state)
        self.pool.release(sequence.pages)
        sequence.pages, sequence.computed = [], 0
        self._is_short_of_pages = False

    def append(self, sequence: SequenceState, token: int) -> None:
        sequence.tokens.append(token)
        if sequence.computed == len(sequence.tokens):  # `plan_ahead` left a placeholder token
            sequence.pages[-1].tokens[-1] = token

    def restart(self) -> None:
        """Forgets all cached state. Running requests keep their tokens and prefill them again."""
        while self.running:
            self._requeue_newest()
        self._saving.clear()
        for store in (self.pool, self.windows, self.states):
            if store:
                store.forget()

    def plan(self) -> Plan:
        """Plans the next batch. Call `commit` before planning again, or `restart` if it fails."""
        plan, budget, preemptions = Plan(), self.max_batch_tokens, self.preemptions
        self._is_short_of_pages = False
        while len(plan.chunks) < len(self.running) and budget > 0:
            sequence = self.running[len(plan.chunks)]
            count = _next_count(sequence, budget)
            new_pages = self._pages_for(sequence.computed + count) - len(sequence.pages)
            if new_pages > self.pool.available:
                self._requeue_newest()
                self.preemptions += 1
                continue
            plan.chunks.append(self._advance(sequence, sequence.upcoming(count), sequence.state))
            budget -= count

        # Admit nothing after a preemption, or a new request would take the pages just freed.
        room = self.max_running - len(self.running) if self.preemptions == preemptions else 0
        for sequence in self.waiting[: max(room, 0)]:
            if budget <= 0:
                break
            if not (found := self._find(sequence)):
                continue  # its prefix is still being computed, and a later plan can reuse it
            match, saved_state = found
            already_held = sum(page.holders > 0 for page in match.pages)
            if self._pages_for(len(sequence.tokens)) - already_held > self.pool.available:
                self._is_short_of_pages = True
                break
            self._admit(sequence, match, plan)
            tokens = sequence.upcoming(_next_count(sequence, budget))
            plan.chunks.append(self._advance(sequence, tokens, saved_state))
            budget -= len(tokens)
        return plan

    @property
    def can_plan_ahead(self) -> bool:
        """Returns whether the next plan would only decode one token for each running request."""
        if self.waiting and len(self.running) < self.max_running and not self._is_short_of_pages:
            return False
        new_pages = sum(not sequence.computed % self.pool.page_size for sequence in self.running)
        fits = new_pages <= self.pool.available and len(self.running) <= self.max_batch_tokens
        return fits and all(sequence.computed == len(sequence.tokens) for sequence in self.running)

    def plan_ahead(self) -> Plan:
        """Plans a decode step before its input tokens are sampled. `append` fills them in."""
        return Plan([self._advance(sequence, [0], sequence.state) for sequence in self.running])

    def commit(self) -> None:
        for sequence in self.running:
            for page in reversed(sequence.pages):
                if page.written == len(page.tokens):
                    break
                page.written = len(page.tokens)
            sequence.stops = [stop for stop in sequence.stops if stop > sequence.computed]
            if self.windows:
                first = self.windows.first_page(sequence.computed)
                self.windows.release(sequence.pages[sequence.first_in_window : first])
                sequence.first_in_window = first
        while self.states and self._saving:
            self.states.save(*self._saving.pop())

    def _find(self, sequence: SequenceState) -> tuple[Match, int | None] | None:
        """Returns the longest prefix that every kind of layer has cached, and the slot of its saved
        state. Returns None if `sequence` should wait for a prefix that is still being computed."""
        # The last token is always computed: its logits are not cached.
        tokens, saved_state = sequence.tokens[:-1], None
        match = self.pool.match(tokens)
        shared = length = match.length
        while True:
            usable = self.windows.usable(match) if self.windows else length
            if self.states:
                usable, saved_state = self.states.longest(tokens[:usable])
            if usable == length:
                break
            match, length = self.pool.match(tokens[:usable]), usable
        if match.partial and match.partial.written < match.partial_length:
            return None
        if self.states:
            coming = ((other, stop) for other in self.running for stop in other.stops)
            if any(
                length < stop <= shared and other.tokens[:stop] == tokens[:stop]
                for other, stop in coming
            ):
                return None
            # Save where this prompt leaves an earlier one, and where its other samples will start.
            sequence.stops = sorted({stop for stop in (shared, len(tokens)) if stop > length})
        return match, saved_state

    def _admit(self, sequence: SequenceState, match: Match, plan: Plan) -> None:
        """Starts `sequence` on the pages of `match`, and copies the page that it will write to."""
        self.waiting.remove(sequence)
        self.running.append(sequence)
        self.pool.hold(match.pages)
        sequence.pages, sequence.computed = list(match.pages), match.length
        sequence.table = array("q", (page.index for page in match.pages))
        if sequence.cached is None:
            sequence.cached = sequence.computed
        if self.states:
            sequence.state = self.states.take()
        if windows := self.windows:
            sequence.first_in_window = windows.first_page(sequence.computed)
            windows.hold(sequence.pages[sequence.first_in_window :])
        if partial := match.partial:
            size, offsets = self.pool.page_size, range(match.partial_length)
            sources = [windows.slot(partial, offset) for offset in offsets] if windows else []
            own = self._extend(sequence)
            own.tokens = partial.tokens[: match.partial_length]
            plan.copies += ((partial.index * size + i, own.index * size + i) for i in offsets)
            if windows:
                plan.window_copies += zip(
                    sources, (windows.slot(own, i) for i in offsets), strict=True
                )

    def _advance(self, sequence: SequenceState, tokens: list[int], from_state: int | None) -> Chunk:
        start, size = sequence.computed, self.pool.page_size
        places = []
        for position, token in enumerate(tokens, start):
            page = sequence.pages[-1] if position % size else self._extend(sequence)
            page.tokens.append(int(token))  # a plain int, or the cache would keep images alive
            places.append((page, position % size))
        end = sequence.computed = start + len(tokens)
        window = states = None
        if windows := self.windows:
            first = sequence.first_in_window
            seen = array("q", windows.places(sequence.pages[first:]))
            window = Context([windows.slot(*place) for place in places], seen, end - first * size)
        if self.states:
            copies = [self.states.take()] if end in sequence.stops else []
            self._saving += ((sequence.tokens[:end], slot) for slot in copies)
            states = from_state, (sequence.state, *copies)
        context = Context([page.index * size + at for page, at in places], sequence.table, end)
        samples, coordinates = end >= len(sequence.tokens), sequence.coordinates(start, end)
        return Chunk(sequence.id, tokens, start, context, samples, coordinates, window, states)

    def _extend(self, sequence: SequenceState) -> Page:
        page = self.pool.extend(sequence.pages)
        sequence.table = sequence.table + array("q", [page.index])  # plans keep the old one
        if self.windows:
            self.windows.hold([page])
        return page

    def _requeue_newest(self) -> None:
        sequence = self.running[-1]
        self.remove(sequence)
        self.waiting.insert(0, sequence)

    def _pages_for(self, tokens: int) -> int:
        return -(-tokens // self.pool.page_size)


def _next_count(sequence: SequenceState, budget: int) -> int:
    """Returns the next chunk's length. No image is split, as its tokens may attend both ways."""
    end = min(len(sequence.tokens), sequence.computed + budget, *sequence.stops)
    return min(len(sequence.tokens), end + image_left(sequence.tokens[end - 1])) - sequence.computed
