"""Several samples of each of several prompts, in flight."""

import random
from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Sequence
from functools import partial

from areno.batch.sequences import RolloutResult, RolloutSequence, SamplingParams
from areno.engine.engine import TokenEvent
from areno.engine.service import EngineService


class Rollouts:
    def __init__(
        self,
        service: EngineService,
        prompts: Sequence[Sequence[int]],
        n_samples: int,
        params: SamplingParams,
    ) -> None:
        self._service, self._prompts, self._n_samples = service, prompts, n_samples
        self._arrived: deque[tuple[int, int, RolloutSequence | Exception]] = deque()
        self._groups: dict[int, dict[int, RolloutSequence]] = defaultdict(dict)
        self._aborts = []
        # A sample's randomness follows from its prompt, not from its place in the batch.
        drawn: Counter[tuple[int, ...]] = Counter()
        for group, prompt in enumerate(map(tuple, prompts)):
            for index in range(n_samples):
                seed = random.Random(f"{params.seed} {drawn[prompt]} {prompt}").getrandbits(64)
                drawn[prompt] += 1
                own = params.model_copy(update={"seed": seed})
                listener = partial(self._listen, group, index)
                self._aborts.append(service.submit(prompt, own, listener))

    def ended(self) -> Iterator[tuple[int, RolloutResult]]:
        """Each prompt, by its index, whose last sample has ended since this was last asked."""
        while self._arrived:
            group, index, outcome = self._arrived.popleft()
            if isinstance(outcome, Exception):
                raise outcome
            self._groups[group][index] = outcome
            if len(self._groups[group]) == self._n_samples:
                sequences = [sequence for _, sequence in sorted(self._groups.pop(group).items())]
                yield (
                    group,
                    RolloutResult(prompt_tokens=[*self._prompts[group]], sequences=sequences),
                )

    def close(self) -> None:
        while self._aborts:
            self._aborts.pop()()
        self._service.drain_inbox()

    def _listen(self, group: int, index: int, event: TokenEvent | Exception) -> None:
        if outcome := event if isinstance(event, Exception) else event.result:
            self._arrived.append((group, index, outcome))
