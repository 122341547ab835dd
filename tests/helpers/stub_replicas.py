"""These helpers run a router over replicas with no model, whose messages are really pickled."""

import pickle
import time
from collections import deque
from types import SimpleNamespace

from areno.api import SamplingParams
from areno.engine.engine import Engine
from areno.engine.pages import PagePool
from areno.engine.sampler import SamplerOutput
from areno.engine.scheduler import Scheduler
from areno_distributed.replica import Replica
from areno_distributed.router import Router

MODEL = SimpleNamespace(
    experts=[],
    placement=SimpleNamespace(on_gpu=False),
    config=SimpleNamespace(context_len=1 << 20, vocab_size=512),
    check_tokens=lambda tokens: None,
)


class StubExecutor:
    def run(self, passes, wanted):
        uniforms = passes[0].metadata.uniforms
        return SamplerOutput([int(512 * u) for u in uniforms], [-u for u in uniforms], {}, {})

    def drop_cache(self):
        pass


def engine_parts():
    return MODEL, StubExecutor(), Scheduler(PagePool(1 << 16, 16), 256, 8192)


class Cluster:
    """`seconds` and `sent` count only what rank 0 does. Unless it `generates`, it only routes."""

    def __init__(self, others, generates=True):
        self.commands_sent, self.arrived = 0, deque()
        self.router = Router(1 + others, self, *engine_parts())
        self.router.max_running = 256 * (1 + others)
        self.replicas = {n: Replica(Engine(*engine_parts())) for n in range(1, 1 + others)}
        self.seconds, self.sent, self.received, self._posted = 0.0, 0, 0, []
        if not generates:
            self.router._tokens_in_hand[0] = 1 << 60

    def post(self, replica, message):
        self._posted.append((replica, data := pickle.dumps(message)))
        self.sent += len(data)

    def step(self):
        for replica, data in self._posted:
            self.replicas[replica].receive(pickle.loads(data))
        self._posted.clear()
        reports = [
            (n, pickle.dumps(r))
            for n, each in self.replicas.items()
            if each.busy and (r := each.step())
        ]
        start = time.process_time()
        self.arrived += [(number, pickle.loads(data)) for number, data in reports]
        outputs = self.router.step()
        self.seconds += time.process_time() - start
        self.received += sum(len(data) for _, data in reports)
        return outputs

    def roll_out(self, prompts, samples, tokens, first_token=0):
        start = time.process_time()
        for prompt in ((first_token + n, *range(63)) for n in range(prompts)):
            for seed in range(samples):
                params = SamplingParams(max_new_tokens=tokens, seed=seed)
                self.router.submit(prompt, params, streams=False)
        self.seconds += time.process_time() - start
        results = {}
        while self.router.busy:
            results |= {output.request_id: output.result for output in self.step()}
        return results
