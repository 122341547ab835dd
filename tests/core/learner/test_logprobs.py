"""The sampler and the learner give a token the same log-prob."""

import math
from types import SimpleNamespace

import pytest
import torch

from areno.api import SamplingParams
from areno.batch.sequences import Draw
from areno.distributed.group import Cut
from areno.engine import sampler
from areno.learner import forward
from helpers.engines import sample


def both_sides(logits, params):
    """The sampler's and the trainer's log-probs of each row's first possible token."""
    tokens, sampled, kept = zip(*sample(logits.clone(), params, [0.0] * len(params)), strict=True)
    draws = [Draw(temperature=p.temperature, kept=k) for p, k in zip(params, kept, strict=True)]
    width = logits.shape[1]
    model = SimpleNamespace(
        logits=torch.clone,
        whole_logits=torch.clone,
        tp=SimpleNamespace(size=1),
        vocabulary=Cut(1, 0, width, width),
    )
    return list(sampled), forward._score(model, logits, torch.tensor(tokens), draws, False)[
        0
    ].tolist()


def test_sampler_and_learner_apply_each_tokens_temperature(backend):
    params = [SamplingParams(temperature=temperature) for temperature in (0.5, 1, 2)]
    for side in both_sides(torch.tensor([[2.0, 0.0]] * 3), params):
        assert side == pytest.approx([-0.0181, -0.1269, -0.3133], abs=1e-4)


@pytest.mark.parametrize("max_ids", [128, 1])
def test_sampler_and_learner_normalise_over_the_kept_tokens(backend, monkeypatch, max_ids):
    monkeypatch.setattr(sampler, "MAX_KEPT_IDS", max_ids)
    logits = torch.tensor([[0.5, 0.3, 0.15, 0.05]]).log()
    for side in both_sides(logits, [SamplingParams(top_p=0.7)]):
        assert side == pytest.approx([math.log(0.5 / 0.8)])
