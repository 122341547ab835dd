"""The scheduler runs against a toy cache, whose slots hold the prefix that filled them."""

import random
from collections import Counter

from hypothesis import given, settings
from hypothesis import strategies as st

from areno.batch.tokens import shared_length
from areno.engine import pages
from areno.engine.pages import PagePool
from areno.engine.scheduler import Scheduler
from areno.engine.sequence import SequenceState
from areno.engine.states import StatePool
from areno.engine.windows import WindowPool
from areno_serve.fair_share import FairShare


class Simulation:
    def __init__(self, pages, page_size, max_running=64, max_batch_tokens=512, **stores):
        self.pool = PagePool(pages, page_size)
        self.scheduler = Scheduler(self.pool, max_running, max_batch_tokens, **stores)
        self.scheduler.policy = FairShare()
        self.recent, self.states = {}, {}
        self.slots, self.live, self.ids = {}, {}, 0
        self.version = self.computed = 0

    def add(self, prompt, new_tokens, client=None):
        sequence = SequenceState(self.ids, list(prompt), client)
        self.live[sequence.id] = sequence, len(prompt) + new_tokens
        self.ids += 1
        self.scheduler.add(sequence)

    def drop(self, request_id):
        self.scheduler.remove(self.live.pop(request_id)[0])

    def step(self, rng):
        plan = self.scheduler.plan()
        plan.chunks[:0] = plan.decodes.as_chunks()
        assert plan.chunks or not self.live, "stuck"
        assert sum(len(chunk.tokens) for chunk in plan.chunks) <= self.scheduler.max_batch_tokens
        assert len(plan.chunks) <= self.scheduler.max_running
        written = [slot for chunk in plan.chunks for slot in chunk.context.slots]
        assert len(written) == len(set(written))
        assert all(slot < self.pool.capacity * self.pool.page_size for slot in written)
        self.computed += len(written)

        self.slots |= {target: self.slots[source] for source, target in plan.copies}
        for chunk in plan.chunks:
            tokens = self.live[chunk.request_id][0].tokens
            assert list(chunk.tokens) == tokens[chunk.position :][: len(chunk.tokens)]
            for end, slot in enumerate(chunk.context.slots, chunk.position + 1):
                self.slots[slot] = self.version, tokens[:end]
        for chunk in plan.chunks:
            tokens = self.live[chunk.request_id][0].tokens
            read = [self.slots[slot] for slot in self.seen(chunk.context)]
            ends = range(1, chunk.position + len(chunk.tokens) + 1)
            assert read == [(self.version, tokens[:end]) for end in ends]
        if self.scheduler.windows:
            self.use_windows(plan)
        if self.scheduler.states:
            self.use_states(plan)
        self.scheduler.commit()

        for chunk in plan.chunks:
            sequence, final_length = self.live[chunk.request_id]
            if chunk.samples:
                sequence.tokens.append(rng.randrange(2))
                if len(sequence.tokens) == final_length:
                    self.drop(sequence.id)
        self.audit()

    def seen(self, context):
        size = self.pool.page_size
        assert len(context.pages) == -(-context.length // size)
        return [context.pages[at // size] * size + at % size for at in range(context.length)]

    def prefix(self, chunk, end):
        return self.version, self.live[chunk.request_id][0].tokens[:end]

    def use_windows(self, plan):
        self.recent |= {target: self.recent[source] for source, target in plan.window_copies}
        for chunk in plan.chunks:
            for end, slot in enumerate(chunk.window.slots, chunk.position + 1):
                self.recent[slot] = self.prefix(chunk, end)
        for chunk in plan.chunks:
            slots = self.seen(chunk.window)
            first = max(1, chunk.position + 2 - self.scheduler.windows.tokens)
            ends = range(first, chunk.position + len(chunk.tokens) + 1)
            read = [self.recent[slot] for slot in slots[-len(ends) :]]
            assert read == [self.prefix(chunk, end) for end in ends]
            # Old pages are let go.
            assert len(slots) < len(ends) + self.pool.page_size

    def use_states(self, plan):
        for chunk in plan.chunks:
            expected = self.prefix(chunk, chunk.position) if chunk.position else None
            assert self.states.get(chunk.states[0]) == expected
        written = [(slot, chunk) for chunk in plan.chunks for slot in chunk.states[1]]
        assert len(written) == len(dict(written))
        for slot, chunk in written:
            self.states[slot] = self.prefix(chunk, chunk.position + len(chunk.tokens))

    def audit(self):
        holders = Counter(page for sequence, _ in self.live.values() for page in sequence.pages)
        assert all(page.holders == count for page, count in holders.items())
        assert self.pool.available == self.pool.capacity - len(holders)
        owned = [page.index for page in (*holders, *self.pool._idle)]
        assert sorted(owned) == list(range(self.pool.used))

    def drain(self, rng):
        for _ in range(5000):
            if not self.live:
                return
            self.step(rng)
        raise AssertionError("never finished")


@settings(max_examples=600)
@given(st.integers(0, 10**9))
def test_every_token_reads_its_own_prefix_and_no_page_leaks(seed):
    rng = random.Random(seed)
    page_size = rng.randint(1, 6)
    pages = -(-24 // page_size) + rng.choice([0, 1, 3, 40])
    max_running, stores = rng.randint(1, 8), {}
    if rng.random() < 0.4:
        stores["windows"] = WindowPool(rng.randint(1, 9), pages, page_size)
    if rng.random() < 0.4:
        stores["states"] = StatePool(2 * max_running + rng.choice([0, 1, 20]))
    world = Simulation(pages, page_size, max_running, rng.randint(1, 30), **stores)
    stems = [rng.choices([0, 1], k=12) for _ in range(2)]
    clients = rng.choice([[None], range(2), range(9)])
    for _ in range(60):
        action, client = rng.random(), rng.choice(clients)
        if action < 0.3:
            prompt = rng.choice(stems)[: rng.randint(1, 12)] + rng.choices(
                [0, 1], k=rng.randint(0, 3)
            )
            for _ in range(rng.randint(1, 4)):
                world.add(prompt, rng.randint(1, 10), client)
        elif action < 0.37 and world.live:
            world.drop(rng.choice(list(world.live)))
        elif action < 0.41:
            world.scheduler.restart()
            world.version += 1
        else:
            world.step(rng)
    world.drain(rng)
    assert world.pool.available == pages


@given(st.integers(0, 10**9))
def test_a_short_request_takes_at_most_twice_its_passes_beside_any_few_clients(seed):
    rng = random.Random(seed)
    world = Simulation(rng.choice([60, 2000]), page_size=4, max_running=8, max_batch_tokens=64)
    for client in range(rng.randint(1, 4)):
        prompt = rng.choices(range(9), k=rng.choice([3, 40, 150]))
        for _ in range(rng.choice([1, 20])):
            world.add(prompt, 30, client)
    for _ in range(rng.randint(0, 20)):
        world.step(rng)
    world.add(rng.choices(range(9), k=8), 10, "short")
    short = world.ids - 1
    for _ in range(20):
        world.step(rng)
    assert short not in world.live or world.pool.capacity < 2000
    world.drain(rng)


def test_clients_with_one_long_prefix_compute_it_once():
    world = Simulation(pages=500, page_size=4, max_batch_tokens=32)
    for client in range(4):
        world.add([*range(200), client], 1, client)
    world.drain(random.Random(0))
    assert world.computed == 200 + 4


def test_a_group_computes_its_prompt_once():
    world = Simulation(pages=100, page_size=16)
    for _ in range(8):
        world.add(range(45), new_tokens=1)
    world.drain(random.Random(0))
    assert world.computed == 45 + 7  # each of the others needs the last token's logits


def test_a_finished_request_leaves_its_prefix_for_the_next():
    world = Simulation(pages=100, page_size=16)
    for length in (40, 50):
        world.add(range(length), new_tokens=1)
        world.drain(random.Random(0))
    assert world.computed == 50


def test_a_full_cache_preempts():
    world = Simulation(pages=6, page_size=4)
    for first in range(3):
        world.add([first] * 4, new_tokens=18)
    world.drain(random.Random(0))
    assert world.scheduler.preemptions > 0


def test_a_reply_stays_in_the_cache_for_the_next_turn():
    world = Simulation(pages=100, page_size=4)
    world.add(range(2, 7), new_tokens=10)
    sequence = world.live[0][0]
    world.drain(random.Random(0))
    world.add([*sequence.tokens, 9], new_tokens=1)
    world.drain(random.Random(0))
    assert world.computed == 16


@given(st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=4), max_size=30), st.data())
def test_the_pool_finds_the_page_that_shares_most(cached, data):
    pool = PagePool(30, 5)
    for tokens in cached:
        pool.fill(pool.extend([]), tokens, is_written=data.draw(st.booleans()))
    wanted = data.draw(st.lists(st.integers(0, 2), max_size=4))
    shared = [shared_length(tokens, wanted) for tokens in cached]
    assert pool.match(wanted).length == max(shared, default=0)


def test_admitting_a_request_costs_no_more_beside_a_larger_cache(monkeypatch):
    world, compared = Simulation(pages=2000, page_size=16), []
    monkeypatch.setattr(pages, "shared_length", lambda *a: compared.append(a) or shared_length(*a))
    for first in range(500):
        compared.clear()
        world.add([7, 7, first, 3], new_tokens=1)
        world.drain(random.Random(0))
        assert len(compared) <= 2
    assert len(world.pool._idle) == 500 and compared


def test_a_limit_on_prefills_holds_no_decode_back():
    world, rng = Simulation(pages=100, page_size=4), random.Random(0)
    world.scheduler.max_prefill_tokens = 3
    for first in range(8):
        world.add([first] * 3, new_tokens=20)
    for step in range(9):
        before = world.computed
        world.step(rng)
        assert world.computed - before == step + 3 * (step < 8)
