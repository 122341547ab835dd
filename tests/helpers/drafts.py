"""A drafter that never paces itself, and is right some of the time."""

import random

from areno.engine.engine import Engine


class Guesser:
    """Drafts from the `known` texts, with slips, and sometimes tokens that no model has."""

    def __init__(self, known, seed=0):
        self.known, self._rng = known, random.Random(seed)
        self.drafted = self.accepted = 0

    def propose(self, sequences):
        self._lengths = {each: len(each.tokens) for each in sequences}
        return {each: self._draft(each.tokens) for each in sequences}

    def _draft(self, tokens):
        rng, at = self._rng, len(tokens)
        text = next((each for each in self.known if each[:at] == tokens), [])
        right = [*text[at:], 5, 5][: rng.choice([0, 1, 3, 9])]
        return [t if rng.random() < 0.85 else rng.choice([-1, 3, 4, 7, 10**7]) for t in right]

    def observe(self, plan, seconds):
        if plan.drafted:
            self.drafted += plan.drafted
            self.accepted += sum(len(s.tokens) - n - 1 for s, n in self._lengths.items())


def always_drafting(monkeypatch, guesser):
    """Makes every engine draft with `guesser`."""
    step = Engine.step

    def drafting(engine):
        engine.drafter = guesser
        return step(engine)

    monkeypatch.setattr(Engine, "step", drafting)
