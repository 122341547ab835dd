"""Chooses the log-probs that a policy loss clips around.

The sampler's and the trainer's log-probs differ by rounding, so a ratio is taken between two of the
trainer's own: from before it first trained on a row, and from now.
"""

from array import array
from collections import OrderedDict
from collections.abc import Sequence

from areno.batch.sequences import TrainSequence

_REMEMBERED_TOKENS = 1 << 22


class ProximalLogprobs:
    """Remembers the actor's log-probs of recent rows, for later updates on the same rows."""

    def __init__(self) -> None:
        self._by_row: OrderedDict[int, array[float]] = OrderedDict()
        self._tokens = 0

    def remember(self, row: TrainSequence, logprobs: Sequence[float]) -> None:
        key = _key(row)
        self._tokens += len(logprobs) - len(self._by_row.pop(key, ()))
        self._by_row[key] = array("f", logprobs)
        while self._tokens > _REMEMBERED_TOKENS:
            self._tokens -= len(self._by_row.popitem(last=False)[1])

    def recall(self, row: TrainSequence) -> list[float]:
        return [*self._by_row.get(_key(row), ())]


def with_proximal(row: TrainSequence, logprobs: list[float]) -> TrainSequence:
    return row.model_copy(update={"proximal_logprobs": logprobs}) if logprobs else row


def _key(row: TrainSequence) -> int:
    return hash((*row.tokens, *row.logprobs, *row.prompt_mask, *row.loss_mask))
