"""The scheduler, which decides what tokens the next forward pass computes. It holds no tensors."""

from array import array
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Protocol

from areno.batch.tokens import image_left
from areno.engine.pages import Match, Page, PagePool
from areno.engine.plan import Chunk, Context, Contexts, Decodes, Plan
from areno.engine.sequence import SequenceState
from areno.engine.states import Prefix, StatePool
from areno.engine.windows import WindowPool

Sequences = Sequence[SequenceState]


class SharingPolicy(Protocol):
    """How several clients share the scheduler. A server gives one with its requests."""

    def in_turn(self, running: Sequences, waiting: Sequences, size: int) -> list[SequenceState]:
        """Returns `waiting` in the order of admission. `size` is the most tokens in a pass."""

    def to_preempt(
        self, running: Sequences, waiting: Sequences, seats: int
    ) -> Iterator[SequenceState]:
        """Yields the running sequences that give way to `waiting`, when `seats` more may run."""

    def is_unfair(self, running: Sequences, waiting: Sequences) -> bool: ...

    def victim(self, running: Sequences) -> SequenceState:
        """Returns the sequence to preempt when pages run out."""

    def most_tokens(self, sequence: SequenceState, size: int) -> int: ...

    def prefill_shares(
        self, prefilling: Sequences, newcomers: Sequences, budget: int, size: int
    ) -> dict[SequenceState, int]: ...

    def awaits_prefix(self, sequence: SequenceState, running: Sequences, end: int) -> bool: ...


class Scheduler:
    """First come, first served, unless a `policy` shares the scheduler among several clients.

    When pages run out, the newest request is preempted.
    """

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
        self.max_prefill_tokens: int | None = None  # set where memory allows fewer than a batch
        self.policy: SharingPolicy | None = None
        self.waiting: list[SequenceState] = []
        self.running: list[SequenceState] = []
        self.preemptions = self._plans = 0
        self._clients: Counter[Hashable] = Counter()  # each one's sequences, running or waiting
        self._is_short_of_pages = False  # the next waiting request did not fit
        self._saving: list[tuple[Prefix, int]] = []  # with their slots, in the current plan

    def add(self, sequence: SequenceState) -> None:
        sequence.arrival = self._plans
        self.waiting.append(sequence)
        self._clients[sequence.client] += 1

    def remove(self, sequence: SequenceState) -> None:
        self._release(sequence)
        self._clients[sequence.client] -= 1
        if not self._clients[sequence.client]:
            del self._clients[sequence.client]

    def _release(self, sequence: SequenceState) -> None:
        (self.running if sequence.pages else self.waiting).remove(sequence)
        self.drop_drafts(sequence)
        if self.windows:
            self.windows.release(sequence.pages[sequence.first_in_window :])
        if sequence.pages:  # a chat's next turn starts here
            self._fill_last_page(sequence, is_written=True)
            if self.states:
                self.states.save(_state_key(sequence, sequence.computed), sequence.state)
        self.pool.release(sequence.pages)
        sequence.pages, sequence.computed, sequence.is_decoding = [], 0, False
        self._is_short_of_pages = False

    def restart(self) -> None:
        """Forgets all cached state. Running requests keep their tokens and prefill them again."""
        while self.running:
            self._requeue(self.running[-1])
        self._saving.clear()
        for store in (self.pool, self.windows, self.states):
            if store:
                store.forget()

    def plan(self) -> Plan:
        """Plans the next batch. Call `commit` before planning again, or `restart` if it fails."""
        self._plans += 1
        if (policy := self._sharing) and self.waiting:
            self._take_turns(policy)
        preemptions, self._is_short_of_pages = self.preemptions, False
        decoding, counts = self._share_budget()
        while self._new_pages(decoding, counts) > self.pool.available:
            self._requeue(policy.victim(self.running) if policy else self.running[-1])
            self.preemptions += 1
            decoding, counts = self._share_budget()
        plan = Plan(self._decode(decoding, [sequence.tokens[-1] for sequence in decoding]))
        plan.chunks += (self._advance(each, count, each.state) for each, count in counts.items())
        # Admit nothing after a preemption, or a new request would take the pages just freed.
        if self.preemptions == preemptions:
            self._admit_waiting(plan)
        return plan

    @property
    def can_plan_ahead(self) -> bool:
        """Returns whether the next plan would only decode one token for each running request."""
        running = self.running
        if self.waiting and len(running) < self.max_running and not self._is_short_of_pages:
            return False
        if (policy := self._sharing) and self.waiting and policy.is_unfair(running, self.waiting):
            return False
        fits = self._new_pages(running, {}) <= self.pool.available
        is_behind = any(each.computed != len(each.tokens) for each in running)
        return fits and len(running) <= self.max_batch_tokens and not is_behind

    @property
    def pages_used_ahead(self) -> int:
        """Returns what `pool.used` would be after `plan_ahead`."""
        return self.pool.used_after(self._new_pages(self.running, {}))

    def plan_ahead(self, pending: Plan) -> Plan:
        """Plans the decode step after `pending`. Each token is an index into that one's output."""
        places = {request_id: place for place, request_id in enumerate(pending.sampling_ids)}
        return Plan(self._decode(self.running, [places[each.id] for each in self.running]))

    def with_drafts(self, plan: Plan, drafts: Mapping[SequenceState, Sequence[int]]) -> Plan:
        """Adds a row for each drafted token to a plan that only decodes, if there is room for all.
        A sequence's rows attend to each other, as each layer writes its cache before it reads."""
        rows = [(s, t, s.computed + n) for s, own in drafts.items() for n, t in enumerate(own, 1)]
        new = {s: self._pages_for(s.computed + len(d)) - len(s.pages) for s, d in drafts.items()}
        has_room = plan.token_count + len(rows) <= self.max_batch_tokens
        if not rows or not has_room or sum(new.values()) > self.pool.available:
            return plan
        for sequence in Counter(new).elements():
            self._extend(sequence)
        by_id = {each.id: each for each in self.running}
        latest = [(s, s.tokens[-1], s.computed) for s in map(by_id.__getitem__, plan.sampling_ids)]
        sequences, tokens, lengths = zip(*latest, *rows, strict=True)
        return Plan(self._columns(sequences, [*tokens], lengths), drafted=len(rows))

    def accept_draft(self, sequence: SequenceState) -> None:
        """Notes that the sequence's latest token was drafted, and so is in the cache already."""
        if not sequence.computed % self.pool.page_size:
            self._fill_last_page(sequence, is_written=True)
        sequence.computed += 1

    def drop_drafts(self, sequence: SequenceState) -> None:
        """Gives back the pages that hold only rejected drafts."""
        while len(sequence.pages) > self._pages_for(sequence.computed):
            page, sequence.table = self.pool.shorten(sequence.pages), sequence.table[:-1]
            if self.windows:
                self.windows.release([page])
                sequence.window_table = sequence.window_table[:-1]

    def commit(self) -> None:
        self.pool.commit()
        if windows := self.windows:
            for sequence in self.running:
                passed = windows.first_page(sequence.computed) - sequence.first_in_window
                if passed:
                    windows.release(sequence.pages[sequence.first_in_window :][:passed])
                    sequence.first_in_window += passed
                    sequence.window_table = sequence.window_table[passed:]
        if self.states:
            for sequence in self.running:
                if sequence.stops:
                    sequence.stops = [stop for stop in sequence.stops if stop > sequence.computed]
            while self._saving:
                self.states.save(*self._saving.pop())

    def _share_budget(self) -> tuple[list[SequenceState], dict[SequenceState, int]]:
        """Returns the running requests that decode, and how many tokens the others prefill."""
        decoding = [each for each in self.running if each.is_decoding][: self.max_batch_tokens]
        budget, counts = self._prefill_budget(len(decoding)), {}
        prefilling = [each for each in self.running if not each.is_decoding]
        if policy := self._sharing:
            newcomers = self.waiting[: max(self.max_running - len(self.running), 0)]
            shares = policy.prefill_shares(prefilling, newcomers, budget, self.max_batch_tokens)
            return decoding, {each: _next_count(each, share) for each, share in shares.items()}
        for sequence in prefilling:
            if budget > 0:
                counts[sequence] = _next_count(sequence, budget)
                budget -= counts[sequence]
        return decoding, counts

    @property
    def _sharing(self) -> SharingPolicy | None:
        return self.policy if len(self._clients) > 1 else None

    def _take_turns(self, policy: SharingPolicy) -> None:
        """Orders the waiting sequences, and preempts the running ones that must give way."""
        self.waiting = policy.in_turn(self.running, self.waiting, self.max_batch_tokens)
        seats = self.max_running - len(self.running)
        needs_pages = self._is_short_of_pages and seats > 0
        for sequence in policy.to_preempt(self.running, self.waiting, 0 if needs_pages else seats):
            self._release(sequence)
            self.waiting.append(sequence)
            self.preemptions += 1
            if needs_pages and self._pages_for(len(self.waiting[0].tokens)) <= self.pool.available:
                break

    def _prefill_budget(self, decodes: int) -> int:
        room = self.max_batch_tokens - decodes
        return min(room, self.max_prefill_tokens or room)

    def _new_pages(self, decoding: Sequences, counts: dict[SequenceState, int]) -> int:
        size = self.pool.page_size
        prefilled = (self._pages_for(s.computed + n) - len(s.pages) for s, n in counts.items())
        return [each.computed % size for each in decoding].count(0) + sum(prefilled)

    def _decode(self, sequences: Sequences, tokens: list[int]) -> Decodes:
        size = self.pool.page_size
        for sequence in sequences:
            if not sequence.computed % size:
                self._fill_last_page(sequence, is_written=True)
                self._extend(sequence)
            sequence.computed += 1
        return self._columns(sequences, tokens, [each.computed for each in sequences])

    def _columns(self, sequences: Sequences, tokens: list[int], lengths: Sequence[int]) -> Decodes:
        """Returns a row for each of `tokens`, which makes its sequence that long."""
        size, rows, window = self.pool.page_size, [*zip(sequences, lengths, strict=True)], None
        context = Contexts.of([each.table for each in sequences], lengths, size)
        if self.windows:
            recent = [length - each.first_in_window * size for each, length in rows]
            window = Contexts.of([each.window_table for each in sequences], recent, size)
        states = [each.state for each in sequences] if self.states else None
        coordinates = [length - 1 + each.shift for each, length in rows]
        ids, adapters = [each.id for each in sequences], [each.adapter for each in sequences]
        return Decodes(ids, tokens, coordinates, context, window, states, adapters)

    def _admit_waiting(self, plan: Plan) -> None:
        budget = self._prefill_budget(len(plan.decodes)) - plan.prefilled_tokens
        for sequence in self.waiting[: max(self.max_running - len(self.running), 0)]:
            if budget <= 0:
                break
            if not (found := self._find(sequence)):
                continue  # its prefix is still being computed, and a later plan can reuse it
            match, saved_state = found
            policy, next_page_end = self._sharing, match.length + self.pool.page_size
            if policy and policy.awaits_prefix(sequence, self.running, next_page_end):
                continue
            already_held = sum(page.holders > 0 for page in match.pages)
            if self._pages_for(len(sequence.tokens)) - already_held > self.pool.available:
                self._is_short_of_pages = True
                break
            self._admit(sequence, match, plan)
            most = policy.most_tokens(sequence, self.max_batch_tokens) if policy else budget
            count = _next_count(sequence, min(budget, most))
            plan.chunks.append(self._advance(sequence, count, saved_state))
            budget -= count

    def _find(self, sequence: SequenceState) -> tuple[Match, int | None] | None:
        """Returns the longest prefix that every kind of layer has cached, and the slot of its saved
        state. Returns None if `sequence` should wait for a prefix that is still being computed."""
        # The last token is always computed: its logits are not cached.
        tokens, saved_state = sequence.tokens[:-1], None
        if sequence.scores_top is not None:  # nor are those of a token that is still to be scored
            tokens = tokens[: sequence.scored]
        match = self.pool.match(tokens, sequence.adapter)
        shared = length = match.length
        while True:
            usable = self.windows.usable(match) if self.windows else length
            if self.states:
                usable, saved_state = self.states.longest(_state_key(sequence, usable))
            if usable == length:
                break
            match, length = self.pool.match(tokens[:usable], sequence.adapter), usable
        if match.partial and not match.partial.is_written:
            return None
        if self.states:
            coming = ((other, stop) for other in self.running for stop in other.stops)
            if any(
                length < stop <= shared and _state_key(other, stop) == _state_key(sequence, stop)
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
        if sequence.client is not None:  # its other sequences now wait behind all that have come
            for other in self.waiting:
                if other.client == sequence.client:
                    other.arrival = self._plans
        self.pool.hold(match.pages)
        sequence.pages, sequence.computed = list(match.pages), match.length
        sequence.table = array("q", (page.index for page in match.pages))
        if sequence.cached is None:
            sequence.cached = sequence.computed
        if self.states:
            sequence.state = self.states.take()
        if windows := self.windows:
            first = sequence.first_in_window = windows.first_page(sequence.computed)
            windows.hold(sequence.pages[first:])
            sequence.window_table = array("q", map(windows.place, sequence.pages[first:]))
        if partial := match.partial:
            size, offsets = self.pool.page_size, range(match.partial_length)
            source = windows.place(partial) if windows else 0  # the new page may take this place
            own = self._extend(sequence)
            plan.copies += ((partial.index * size + i, own.index * size + i) for i in offsets)
            if windows:
                target = windows.place(own)
                plan.window_copies += ((source * size + i, target * size + i) for i in offsets)

    def _advance(self, sequence: SequenceState, count: int, from_state: int | None) -> Chunk:
        tokens, start, size = sequence.upcoming(count), sequence.computed, self.pool.page_size
        end = start + count
        while sequence.computed < end:
            if not sequence.computed % size:
                self._extend(sequence)
            sequence.computed = min(end, len(sequence.pages) * size)
            self._fill_last_page(sequence, is_written=False)

        def context(table: "array[int]", length: int) -> Context:
            slots = [table[at // size] * size + at % size for at in range(length - count, length)]
            return Context(slots, table, length)

        window = states = None
        if self.windows:
            window = context(sequence.window_table, end - sequence.first_in_window * size)
        if self.states:
            copies = [self.states.take()] if end in sequence.stops else []
            self._saving += ((_state_key(sequence, end), slot) for slot in copies)
            states = from_state, (sequence.state, *copies)
        samples = sequence.is_decoding = end == len(sequence.tokens)
        whole, coordinates = context(sequence.table, end), sequence.coordinates(start, end)
        chunk = Chunk(sequence.id, tokens, start, whole, samples, coordinates, window, states)
        chunk.adapter = sequence.adapter
        if sequence.scores_top is not None:
            chunk.scores = sequence.tokens[start + 1 : end + 1], sequence.scores_top
        return chunk

    def _extend(self, sequence: SequenceState) -> Page:
        page = self.pool.extend(sequence.pages, sequence.adapter)
        sequence.table = sequence.table + array("q", [page.index])  # plans keep the old tables
        if self.windows:
            self.windows.hold([page])
            sequence.window_table = sequence.window_table + array("q", [self.windows.place(page)])
        return page

    def _fill_last_page(self, sequence: SequenceState, is_written: bool) -> None:
        last = self._pages_for(sequence.computed) - 1
        tokens = sequence.tokens[last * self.pool.page_size : sequence.computed]
        self.pool.fill(sequence.pages[last], tokens, is_written)

    def _requeue(self, sequence: SequenceState) -> None:
        self._release(sequence)
        self.waiting.insert(0, sequence)

    def _pages_for(self, tokens: int) -> int:
        return -(-tokens // self.pool.page_size)


def _state_key(sequence: SequenceState, length: int) -> Prefix:
    return sequence.adapter, tuple(sequence.tokens[:length])


def _next_count(sequence: SequenceState, budget: int) -> int:
    """Returns the next chunk's length. No image is split, as its tokens may attend both ways."""
    end = min(len(sequence.tokens), sequence.computed + budget, *sequence.stops)
    return min(len(sequence.tokens), end + image_left(sequence.tokens[end - 1])) - sequence.computed
