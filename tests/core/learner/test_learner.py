"""The learner's gradients equal those of `transformers`, one sequence at a time."""

import math
import random
from dataclasses import replace
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from areno.api import TrainSequence, grpo_loss_fn, gspo_loss_fn
from areno.base.config import OptimizerConfig
from areno.learner import forward
from areno.learner.learner import Learner
from areno.learner.limits import MicroBatchLimits
from areno.learner.optimizer import AdamW
from areno.plugin import loss
from helpers import tiny
from helpers.marks import slow


def accumulate(model, rows, loss_fn, tokens=10_000, mini_bs=None, recompute=False):
    model.zero_grad()
    limits = MicroBatchLimits(tokens, 0 if recompute else math.inf, fill=True)
    learner = Learner(model, AdamW(model.parameters(), OptimizerConfig()), limits)
    return learner.accumulate(rows, loss_fn, mini_bs)


def random_rows(rng, reference):
    """Rows that share prompts and some responses, off-policy enough that some get clipped."""
    rows, system = [], rng.choices(range(4), k=rng.randint(0, 6))
    for _ in range(rng.randint(1, 3)):
        # Among equal tokens, queries and keys have no gradient for an error to be relative to.
        prompt = system + rng.choices(range(4), k=rng.randint(1, 8)) + [4]
        for _ in range(rng.randint(1, 4)):
            tokens = prompt + rng.choices(range(3), k=rng.randint(1, 7))
            current = [0.0, *tiny.oracle_logprobs(reference, tokens).tolist()]
            advantage = rng.choice([0, rng.gauss()]) if rows else 1
            rows.append(
                TrainSequence(
                    tokens=tokens,
                    prompt_mask=[index < len(prompt) for index in range(len(tokens))],
                    loss_mask=[rng.random() < 0.8 for _ in tokens[1:]] + [True],
                    logprobs=(old := [each + rng.gauss(0, 0.2) * bool(rows) for each in current]),
                    proximal_logprobs=old,
                    advantages=[advantage] * len(tokens),
                )
            )
    return rows


def paper_loss(name, reference, rows, eps):
    """The papers' equations, one sequence at a time, on `transformers`."""
    objectives = []
    for row in rows:
        trained = torch.tensor(row.loss_mask[1:]) & ~torch.tensor(row.prompt_mask[1:])
        log_ratio = tiny.oracle_logprobs(reference, row.tokens) - torch.tensor(row.logprobs[1:])
        ratio = (log_ratio[trained] if name == "grpo" else log_ratio[trained].mean()[None]).exp()
        advantage = row.advantages[-1]
        objectives.append(torch.min(ratio * advantage, ratio.clamp(1 - eps, 1 + eps) * advantage))
    return -torch.cat(objectives).mean()


@pytest.mark.parametrize("name", ["grpo", slow("gspo")])
@settings(max_examples=25)
@given(seed=st.integers(0, 10**9))
def test_forest_gradients_equal_those_of_sequences_run_one_by_one(
    ckpt, backend, monkeypatch, name, seed
):
    rng, model, reference = random.Random(seed), tiny.ours(ckpt), tiny.oracle(ckpt)
    rows = random_rows(rng, reference)
    expected = paper_loss(name, reference, rows, 0.1)
    expected.backward()

    loss_fn = partial({"grpo": grpo_loss_fn, "gspo": gspo_loss_fn}[name], clip_eps=0.1)
    for tokens in (1, rng.randint(5, 40), 10_000):
        monkeypatch.setattr(forward, "LOGITS_PER_CHUNK", tiny.VOCAB * rng.choice([1, 5, 999]))
        mini_bs, recompute = rng.choice([None, 1, 3]), rng.random() < 0.5
        metrics = accumulate(model, rows, loss_fn, tokens, mini_bs, recompute)
        assert metrics["loss"] == pytest.approx(expected.item(), abs=1e-5)
        tiny.assert_same_gradients(model, ckpt, reference)


@pytest.mark.parametrize(("name", "loss_fn"), [("grpo", grpo_loss_fn), ("gspo", gspo_loss_fn)])
def test_a_stock_loss_works_inside_a_plain_one(ckpt, name, loss_fn):
    model, reference = tiny.ours(ckpt), tiny.oracle(ckpt)
    rows = random_rows(random.Random(5), reference)
    paper_loss(name, reference, rows, 0.1).backward()
    accumulate(model, rows, lambda pack, logprobs: loss_fn(pack, logprobs, clip_eps=0.1))
    tiny.assert_same_gradients(model, ckpt, reference)


def test_shared_prompts_and_zero_advantages_are_not_computed(ckpt):
    rows = [
        TrainSequence(
            tokens=[3] * 20 + [first] * 6,
            prompt_mask=[True] * 20 + [False] * 6,
            advantages=[advantage] * 26,
        )
        for first, advantage in ((4, 1), (5, -2), (6, 0))
    ]
    metrics = accumulate(tiny.ours(ckpt), rows, grpo_loss_fn)
    assert metrics["computed_tokens"] == 20 + 5 + 5
    assert metrics["loss"] == pytest.approx(1 / 3)  # the skipped row still counts in the divisor


def test_a_prompt_is_computed_once_for_a_group_that_is_larger_than_the_budget(ckpt):
    prompt = random.Random(0).choices(range(3, 40), k=891)
    rows = [
        TrainSequence(
            tokens=prompt + [first] * 65,
            prompt_mask=[True] * 891 + [False] * 65,
            advantages=[first - 8.5] * 956,
        )
        for first in range(4, 12)
    ]
    model = tiny.ours(ckpt)
    model.config = replace(model.config, context_len=1000)
    assert accumulate(model, rows, grpo_loss_fn, tokens=1000)["computed_tokens"] == 1403


@pytest.mark.parametrize("recompute", [False, slow(True)])
@pytest.mark.parametrize("name", ["qwen3.5-moe-text", "gemma4-text", "ling3-other"])
def test_every_kind_of_layer_continues_a_prefix_with_the_same_gradients(family, name, recompute):
    model, rng = tiny.ours(family(name)), random.Random(0)
    system, rows = rng.choices(range(300, 600), k=19), []
    for _ in range(2):
        prompt = system + rng.choices(range(300, 600), k=11)
        responses = [rng.choices(range(300, 600), k=rng.randint(2, 9)) for _ in range(4)]
        rows += (
            TrainSequence(tokens=prompt + each, advantages=[rng.gauss()] * (30 + len(each)))
            for each in responses
        )
    whole = accumulate(model, rows, grpo_loss_fn)
    expected = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    pieces = accumulate(model, rows, grpo_loss_fn, 38, recompute=recompute)
    assert pieces["computed_tokens"] == whole["computed_tokens"] > 38
    for name, grad in expected.items():
        atol = 1e-4 * float(grad.abs().max())
        torch.testing.assert_close(model.get_parameter(name).grad, grad, rtol=0, atol=atol)


def test_the_loss_has_one_divisor_for_the_whole_update(ckpt):
    rows = [
        TrainSequence(tokens=[3, 4], advantages=[10] * 2),
        TrainSequence(tokens=list(range(5, 15)), advantages=[0] * 10),
    ]

    @loss(divisor="tokens")
    def given_values(batch):
        return batch.advantages + batch.logprobs - batch.logprobs.detach(), {}

    model, reference = tiny.ours(ckpt), tiny.oracle(ckpt)
    (sum(tiny.oracle_logprobs(reference, row.tokens).sum() for row in rows) / 10).backward()
    for mini_bs in (2, 1):
        assert accumulate(model, rows, given_values, mini_bs=mini_bs)["loss"] == pytest.approx(1)
        tiny.assert_same_gradients(model, ckpt, reference)


def test_eos_is_trained_and_attended_when_it_is_also_the_pad_id(ckpt):
    tokenizer = tiny.tokenizer()
    assert tokenizer.pad_token_id == tokenizer.eos_token_id

    def chat(*turns):
        parts = [(tokenizer.encode(f"{text}<|end|>"), n % 2 == 0) for n, text in enumerate(turns)]
        tokens = [token for ids, _ in parts for token in ids]
        mask = [asked for ids, asked in parts for _ in ids]
        return TrainSequence(tokens=tokens, prompt_mask=mask, eos_token_id=tiny.EOS)

    short, long = chat("hi", "yo", "2+2", "4"), chat("a much longer question", "and its answer")
    total = loss(divisor="sequences")(lambda batch: (-batch.logprobs, {}))
    reference = tiny.oracle(ckpt)
    alone = [
        -tiny.oracle_logprobs(reference, row.tokens)[~torch.tensor(row.prompt_mask[1:])].sum()
        for row in (short, long)
    ]
    assert [short.tokens[index] for index in short.trained_indices()].count(tiny.EOS) == 2
    batched = accumulate(tiny.ours(ckpt), [short, long], total)["loss"]
    assert batched == pytest.approx(sum(alone).item() / 2, rel=1e-5)


def test_a_plain_loss_gets_the_originals_pack_and_is_averaged_per_mini_batch(ckpt):
    rows = [
        TrainSequence(tokens=[3, 4, 5], prompt_mask=[1, 1, 0], advantages=[0, 0, 2]),
        TrainSequence(tokens=[3, 4, 6, 7], loss_mask=[0, 1, 0, 1], logprobs=[0, -1, -2, -3]),
        TrainSequence(tokens=[8, 9]),
    ]
    packs = []

    def loss_fn(pack, logprobs):
        packs.append(pack)
        return logprobs.mean(), {"rows": pack["packed_num_sequences"]}

    model, reference = tiny.ours(ckpt), tiny.oracle(ckpt)
    assert accumulate(model, rows, loss_fn, mini_bs=2)["rows"] == 1.5
    a, b, c = (tiny.oracle_logprobs(reference, row.tokens) for row in rows)
    ((torch.cat([a, b]).mean() + c.mean()) / 2).backward()
    tiny.assert_same_gradients(model, ckpt, reference)

    pack = {name: torch.as_tensor(value).tolist() for name, value in packs[0].items()}
    assert pack["packed_response_mask"] == [False, True, True, False, True]
    assert pack["packed_advantages"] == [0, 2, 0, 0, 0]
    assert pack["packed_logprobs"][2:] == [-1, -2, -3]
    assert pack["packed_seq_ids"] == [0, 0, 1, 1, 1]
    assert pack["input_ids"] == [[3, 4, 5, 3, 4, 6, 7]]
    assert (pack["lengths"], pack["advantages"]) == ([3, 4], [[0, 0, 2, 0], [0, 0, 0, 0]])


def test_a_frozen_head_is_multiplied_once_and_gives_the_same_gradients(ckpt, backend, monkeypatch):
    monkeypatch.setattr(forward, "LOGITS_PER_CHUNK", 3 * tiny.VOCAB)
    model, scored, score = tiny.ours(ckpt), [], forward._score
    monkeypatch.setattr(
        forward, "_score", lambda *a, **k: scored.append(len(a[1])) or score(*a, **k)
    )
    rows, results = random_rows(random.Random(1), tiny.oracle(ckpt)), []
    for is_trained in (True, False):
        model.head_weight.requires_grad_(is_trained)
        scored.clear()
        accumulate(model, rows, grpo_loss_fn)
        results.append((sum(scored), [each.grad.clone() for each in model.layers.parameters()]))
    (twice, expected), (once, actual) = results
    assert twice == 2 * once - 3 and all(each.any() for each in expected)
    torch.testing.assert_close(actual, expected, atol=1e-6, rtol=1e-5)


@pytest.mark.parametrize("tokens", [1, 30, 10_000])
def test_pairs_stay_whole_and_entropy_has_its_gradient(ckpt, backend, monkeypatch, tokens):
    monkeypatch.setattr(forward, "LOGITS_PER_CHUNK", 3 * tiny.VOCAB)
    rng, model, reference = random.Random(0), tiny.ours(ckpt), tiny.oracle(ckpt)
    rows = [TrainSequence(tokens=rng.choices(range(4), k=rng.randint(3, 9))) for _ in range(6)]

    @loss(divisor="pairs", needs_entropy=True)
    def product(batch):
        first, second = batch.sequence_sums(batch.entropy + batch.logprobs / 3).view(-1, 2).T
        return (first * second**2)[batch.sequence_ids // 2] / (2 * batch.lengths)

    def total(row):
        logits = reference(torch.tensor([row.tokens])).logits[0, :-1]
        entropy = torch.distributions.Categorical(logits=logits).entropy()
        return (entropy + tiny.oracle_logprobs(reference, row.tokens) / 3).sum()

    (
        sum(total(a) * total(b) ** 2 for a, b in zip(rows[::2], rows[1::2], strict=True)) / 3
    ).backward()
    accumulate(model, rows, product, tokens, mini_bs=3)
    tiny.assert_same_gradients(model, ckpt, reference)
