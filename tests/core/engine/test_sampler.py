"""The sampler draws from the distribution that its settings describe."""

import math
from collections import Counter

import pytest
import torch
from transformers import TopKLogitsWarper, TopPLogitsWarper

from areno.api import ArenoError, SamplingParams
from areno.engine import sampler
from helpers.engines import sample


def test_tokens_come_as_often_as_their_probability(backend):
    logits = torch.tensor([0.5, 0.3, 0.15, 0.05]).log().repeat(1000, 1)
    evenly = [(index + 0.5) / 1000 for index in range(1000)]
    picks = sample(logits, [SamplingParams()] * 1000, evenly)
    assert Counter(token for token, *_ in picks) == {0: 500, 1: 300, 2: 150, 3: 50}


@pytest.mark.parametrize(("top_k", "top_p"), [(5, 1), (-1, 0.3), (-1, 0.97), (40, 0.6), (9999, 1)])
def test_top_k_and_top_p_keep_what_transformers_keeps(top_k, top_p):
    logits = 2 * torch.randn(1, 5000, generator=torch.Generator().manual_seed(0))
    expected = TopKLogitsWarper(top_k if top_k > 0 else 5000)(None, logits / 0.8)
    expected = TopPLogitsWarper(top_p)(None, expected)
    params = SamplingParams(temperature=0.8, top_k=top_k, top_p=top_p)
    ((token, logprob, kept),) = sample(logits, [params], [0.5])
    assert torch.equal(logits.isfinite(), expected.isfinite())
    assert logprob == pytest.approx(float(expected.log_softmax(-1)[0, token]), abs=1e-5)
    ids = expected[0].isfinite().nonzero()[:, 0].tolist()
    assert kept == len(ids) if len(ids) > sampler.MAX_KEPT_IDS else sorted(kept) == ids


@pytest.mark.parametrize("options", [{}, {"greedy": True}, {"top_p": 0.5}])
def test_broken_logits_are_an_error_and_not_a_token(backend, options):
    with pytest.raises(ArenoError, match="not finite"):
        sample(torch.tensor([[0.0, math.nan, 1.0]]), [SamplingParams(**options)], [0.1])
