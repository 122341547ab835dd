"""Rollouts: several samples of each prompt, collected by prompt."""

import gc
import random
from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from areno.batch.sequences import RolloutSequence, SamplingParams
from areno.engine.request import RequestOutput
from areno.engine.service import EngineService

_NEVER = 1 << 30


@contextmanager
def full_collections_deferred() -> Iterator[None]:
    """Lets the garbage collector take only young objects. A full collection walks all of torch and
    `transformers`, and would stall the device for many decode steps."""
    young, middle, old = gc.get_threshold()
    gc.set_threshold(young, middle, _NEVER)
    try:
        yield
    finally:
        if old != _NEVER:  # or an enclosing block, perhaps on another thread, puts it back
            gc.set_threshold(young, middle, old)


class Rollouts:
    def __init__(
        self,
        service: EngineService,
        prompts: Sequence[Sequence[int]],
        n_samples: int,
        params: SamplingParams,
    ) -> None:
        self._service, self._n_samples = service, n_samples
        self._arrived: deque[tuple[int, int, RolloutSequence | Exception]] = deque()
        self._groups: dict[int, dict[int, RolloutSequence]] = defaultdict(dict)
        self._aborts, self.unfinished = [], len(prompts)  # the prompts still to be yielded
        # A sample's randomness follows from its prompt, not from its place in the batch.
        drawn: Counter[tuple[int, ...]] = Counter()
        for group, prompt in enumerate(map(tuple, prompts)):
            for index in range(n_samples):
                seed = random.Random(f"{params.seed} {drawn[prompt]} {prompt}").getrandbits(64)
                drawn[prompt] += 1
                own = params.model_copy(update={"seed": seed})
                callback = partial(self._on_output, group, index)
                self._aborts.append(service.submit(prompt, own, callback, streams=False).abort)

    def ended(self) -> Iterator[tuple[int, list[RolloutSequence]]]:
        """Yields the index and samples of each prompt that has finished since the last call."""
        while self._arrived and self.unfinished:
            group, index, outcome = self._arrived.popleft()
            if isinstance(outcome, Exception):
                raise outcome
            self._groups[group][index] = outcome
            if len(self._groups[group]) == self._n_samples:
                self.unfinished -= 1
                yield group, [sequence for _, sequence in sorted(self._groups.pop(group).items())]

    def close(self) -> None:
        self.unfinished = 0
        while self._aborts:
            self._aborts.pop()()
        self._service.drain_inbox()

    def _on_output(self, group: int, index: int, output: RequestOutput | Exception) -> None:
        if outcome := output if isinstance(output, Exception) else output.result:
            self._arrived.append((group, index, outcome))
