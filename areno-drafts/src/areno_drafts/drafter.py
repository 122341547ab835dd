"""The base of drafters. A subclass only guesses, and the base decides which guesses to check."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence

from areno.internal import ArenoConfig, Plan, SequenceState, Source
from areno_drafts.pacing import Guess, Pacer


class Drafter(ABC):
    # If set, each token of a guess takes a part of a pass, so few are asked for when few will do.
    is_slow = False
    nbytes = 0  # the memory that `load` takes

    def __init__(self, name: str, target: Source, config: ArenoConfig) -> None:
        """Checks that the drafter suits `target`. `name` is the value of --speculate."""
        self._pacer = Pacer(self.is_slow)

    def load(self) -> None:  # noqa: B027
        """Prepares to guess. It is called once, in the process of each engine."""

    @abstractmethod
    def guess(self, sequences: Sequence[SequenceState], depth: int) -> Sequence[Sequence[Guess]]:
        """Returns up to `depth` next tokens for each sequence."""

    def propose(self, sequences: Sequence[SequenceState]) -> Mapping[SequenceState, Sequence[int]]:
        return self._pacer.propose(sequences, self.guess)

    def observe(self, plan: Plan, seconds: float) -> None:
        self._pacer.observe(plan, seconds)
