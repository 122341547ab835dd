"""Decides which guesses a pass checks, so that drafting never makes generation much slower.

A pass takes the guesses that raise its expected tokens a second. In case those estimates are wrong,
drafting is also paid for from an account. That gets the time which drafts have saved, and a
small share of all time. Nothing is guessed while the account is overdrawn.
"""

import time
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from itertools import accumulate
from operator import mul
from statistics import median_low
from typing import NamedTuple

from areno.internal import Plan, SequenceState, bucket
from areno_drafts.estimates import Calibration, HitRate, PassCosts

_DEEPEST = 15
_LEAST_GAIN = 1.03
_LEAST_CHANCE = 0.25  # even a row that the padding had room for costs its attention and its logits
_OVERDRAFT_PASSES, _CAPTURE_PASSES = 4, 1
# A slow drafter must read each new prompt before it saves anything, so its account is larger.
_ALLOWANCE, _MOST_SAVED_PASSES = {False: 0.01, True: 0.015}, {False: 10, True: 100}
_PROBE_EVERY = 64  # passes, after which the choice not taken is measured again

Sequences = Sequence[SequenceState]


class Guess(NamedTuple):
    token: int
    confidence: float  # from 0 to 1: about the chance that it is right, if those before it are


class Pacer:
    def __init__(self, is_slow: bool) -> None:
        self._is_slow, self._costs, self._calibration = is_slow, PassCosts(), Calibration()
        self._hit_rate = HitRate(0.7)
        self._token_costs = deque([0.1], 8)  # of a slow drafter's token, in plain passes
        self._plain_passes = deque[tuple[int, float]](maxlen=3)  # their rows and seconds
        self._balance = self._guess_seconds = 0.0
        self._guessed: list[tuple[SequenceState, int, Sequence[Guess]]] = []
        self._passes = self._drafted_in_a_row = 0
        self._most_in_a_row = 2

    def propose(
        self, sequences: Sequences, guess: Callable[[Sequences, int], Sequence[Sequence[Guess]]]
    ) -> dict[SequenceState, list[int]]:
        self._guessed, self._passes, rows = [], self._passes + 1, len(sequences)
        if self._drafted_in_a_row >= self._most_in_a_row:  # only a plain pass shows what they cost
            self._most_in_a_row = min(self._most_in_a_row * 3 // 2, _PROBE_EVERY)
            return {}
        depth = self._depth_for(rows) if self._is_slow else _DEEPEST
        if not depth and self._passes % _PROBE_EVERY < 2:  # the first of two has to catch up
            sequences, depth = sequences[:1], 2
        if not (depth and self._plain_passes):
            return {}
        if self._balance < -_OVERDRAFT_PASSES * self._plain_seconds(rows):
            return {}
        began = time.perf_counter()
        guesses = zip(sequences, guess(sequences, depth), strict=True)
        self._guessed = [(each, len(each.tokens), own[:depth]) for each, own in guesses]
        drafts = self._worth_checking(rows)
        self._guess_seconds = time.perf_counter() - began
        return drafts

    def observe(self, plan: Plan, seconds: float) -> None:
        self._balance += _ALLOWANCE[self._is_slow] * seconds
        if plan.chunks:
            self._costs.interrupt()
            return
        rows, accepted = len(plan.decodes) - plan.drafted, 0
        is_typical = self._costs.is_captured(len(plan.decodes))
        self._drafted_in_a_row = self._drafted_in_a_row + 1 if plan.drafted else 0
        self._costs.note(len(plan.decodes), seconds)
        if not plan.drafted:
            self._plain_passes.append((rows, seconds))
        plain = self._plain_seconds(rows) if plan.drafted else seconds
        for sequence, length, guesses in self._guessed:
            accepted += len(sampled := sequence.tokens[length:]) - 1
            for token, guess in zip(sampled, guesses, strict=False):
                self._calibration[guess.confidence].note(token == guess.token)
                self._hit_rate.note(token == guess.token)
        if depth := max((len(guesses) for *_, guesses in self._guessed), default=0):
            self._token_costs.append(self._guess_seconds / depth / plain)
        if not is_typical:  # recording a size's graph is paid once, and must not stop all drafting
            seconds = max(seconds - _CAPTURE_PASSES * plain, plain)
        saved = plain * (1 + accepted / rows) - seconds - self._guess_seconds
        self._balance = min(self._balance + saved, _MOST_SAVED_PASSES[self._is_slow] * plain)
        self._guessed, self._guess_seconds = [], 0.0

    def _plain_seconds(self, rows: int) -> float:
        return median_low(took * self._costs.ratio(rows, then) for then, took in self._plain_passes)

    def _depth_for(self, rows: int) -> int:
        """Returns the deepest guess that is nearly as good as the best, as a drafter may stop."""
        chances = accumulate([self._hit_rate.value] * _DEEPEST, mul, initial=1.0)
        speeds = [
            tokens / (self._costs.ratio(rows * (1 + depth), rows) + depth * min(self._token_costs))
            for depth, tokens in enumerate(accumulate(chances))
        ]
        least = max(0.95 * max(speeds), _LEAST_GAIN)
        return max((depth for depth, speed in enumerate(speeds) if speed >= least), default=0)

    def _worth_checking(self, rows: int) -> dict[SequenceState, list[int]]:
        likely = []
        for sequence, _, guesses in self._guessed:
            chance = 1.0
            for guess in guesses:
                if (chance := chance * self._calibration[guess.confidence].value) < _LEAST_CHANCE:
                    break
                likely.append((chance, sequence, guess.token))
        likely.sort(key=lambda each: -each[0])  # a sequence's tokens stay in their order
        best, best_speed, tokens = 0, _LEAST_GAIN, float(rows)
        for count, (chance, _, _) in enumerate(likely, 1):
            tokens += chance
            if count == len(likely) or bucket(rows + count) == rows + count:
                speed = tokens / rows / self._costs.ratio(rows + count, rows)
                best, best_speed = (count, speed) if speed > best_speed else (best, best_speed)
        drafts = defaultdict(list)
        for _, sequence, token in likely[:best]:
            drafts[sequence].append(token)
        return drafts
