"""Each loss matches its paper's equation, worked out in plain Python on two short sequences."""

from math import exp, log

import pytest
import torch

from areno import api
from areno.plugin import LossBatch
from areno_algos.corrections import with_options
from areno_algos.losses import kl_estimate
from areno_algos.options import PolicyConfig

LOGPROBS = [-1.0, -2.0, -0.5, -1.5, -3.0]
RATIOS = [1.25, 0.5, 6.0, 0.7, 1.1]
REF = [-1.2, -1.0, -0.9, -1.5, -2.0]
PROXIMAL_WEIGHTS = [1.0, 0.4, 3.0, 1.0, 1.1]
ENTROPY = [0.1, 0.2, 0.3, 0.4, 0.5]
GAPS = [own - ref for own, ref in zip(LOGPROBS, REF, strict=True)]
# The first sequence has two tokens and advantage 2; the second has three and advantage -1.


def value_and_gradient(loss, weights=(1.0,) * 5):
    """`weights` are the proximal policy's probabilities over the sampler's."""
    logprobs = torch.tensor(LOGPROBS, requires_grad=True)
    sampled = logprobs.detach() - torch.tensor(RATIOS).log()
    optional = {
        "ref_logprobs": torch.tensor(REF),
        "entropy": torch.tensor(ENTROPY),
        "proximal_logprobs": sampled + torch.tensor(weights).log(),
    }
    advantages, ids = torch.tensor([2.0, 2, -1, -1, -1]), torch.tensor([0, 0, 1, 1, 1])
    terms, _ = loss.evaluate(LossBatch(logprobs, sampled, advantages, ids, optional))
    value = terms.sum() / loss.count(sequences=2, tokens=5)
    value.backward()
    return value.item(), logprobs.grad.tolist()


def sigmoid(x):
    return 1 / (1 + exp(-x))


GRPO_SUM = -2 * 1.2 - 2 * 0.5 + 6 + 0.8 + 1.1
GRPO_GRADIENT = [0, -1, 6, 0, 1.1]
S1, S2 = 1.25 * 0.5, 6 * 0.7 * 1.1
G1, G2 = S1 ** (1 / 2), S2 ** (1 / 3)
M = 0.5 * (sum(GAPS[:2]) - sum(GAPS[2:]))
DPO_SLOPE = 0.5 * (-0.9 * sigmoid(-M) + 0.1 * sigmoid(M))


def over(divisor, values):
    return [value / divisor for value in values]


@pytest.mark.parametrize(
    ("name", "parameters", "value", "gradient"),
    [
        ("grpo", {}, GRPO_SUM / 5, over(5, GRPO_GRADIENT)),
        ("dr_grpo", {"max_new_tokens": 8}, GRPO_SUM / 16, over(16, GRPO_GRADIENT)),
        ("dapo", {}, (-2 * 1.25 - 1 + 6 + 0.8 + 1.1) / 5, over(5, [-2.5, -1, 6, 0, 1.1])),
        ("ppo", {}, (-2 * 1.2 - 1 + 3 + 0.8 + 1.1) / 5, over(5, [0, -1, 0, 0, 1.1])),
        ("gspo", {}, (-2 * G1 + G2) / 2, over(2, [-G1, -G1, G2 / 3, G2 / 3, G2 / 3])),
        ("rloo", {}, (-2 * S1 + S2) / 2, over(2, [-2 * S1, -2 * S1, S2, S2, S2])),
        (
            "cispo",
            {},
            (2.5 * 1 + 1 * 2 - 5 * 0.5 - 0.7 * 1.5 - 1.1 * 3) / 5,
            over(5, [-2.5, -1, 5, 0.7, 1.1]),
        ),
        ("sft", {}, 8 / 5, [-1 / 5] * 5),
        (
            "dpo",
            {"beta": 0.5, "label_smoothing": 0.1},
            -0.9 * log(sigmoid(M)) - 0.1 * log(sigmoid(-M)),
            [DPO_SLOPE] * 2 + [-DPO_SLOPE] * 3,
        ),
    ],
)
def test_a_loss_and_its_gradient_match_the_papers_equation(name, parameters, value, gradient):
    actual = value_and_gradient(getattr(api, f"{name}_loss_fn").bind(**parameters))
    assert actual == (pytest.approx(value, abs=1e-5), pytest.approx(gradient, abs=1e-5))


def test_distill_is_the_reverse_kl_in_expectation():
    logits = torch.tensor([0.3, -1.0, 2.0], requires_grad=True)
    student, teacher = logits.log_softmax(0), torch.tensor([0.5, 0.3, 0.2]).log()
    kl = (student.exp() * (student - teacher)).sum()
    sampled = student.detach()
    batch = LossBatch(student, sampled, teacher - sampled, torch.arange(3))
    expectation = (sampled.exp() * api.distill_loss_fn.evaluate(batch)[0]).sum()
    torch.testing.assert_close(expectation, kl)
    torch.testing.assert_close(
        *(torch.autograd.grad(x, logits, retain_graph=True) for x in (expectation, kl))
    )


def optioned(base=api.grpo_loss_fn, **options):
    return with_options(base, PolicyConfig(algo="", ckpt="model", dataset_path="rows", **options))


K3 = [exp(-gap) + gap - 1 for gap in GAPS]
# The clip is around the proximal policy: ratios 1.25, 1.25, 2, 0.7, 1.
DECOUPLED = [-2.4, -2.4, 2, 0.8, 1]


def weighted(weights):
    return sum(w * term for w, term in zip(weights, DECOUPLED, strict=True))


@pytest.mark.parametrize(
    ("options", "total"),
    [
        ({"kl_loss_coef": 0.5, "kl_loss_type": "k1"}, GRPO_SUM + 0.5 * sum(GAPS)),
        ({"kl_loss_coef": 0.5, "kl_loss_type": "k2"}, GRPO_SUM + sum(g * g for g in GAPS) / 4),
        ({"kl_loss_coef": 0.5}, GRPO_SUM + 0.5 * sum(K3)),
        ({"entropy_coef": 2}, GRPO_SUM - 2 * 1.5),
        ({"off_policy_mask_threshold": 0.1}, GRPO_SUM),  # the one that drifted is above average
    ],
)
def test_each_shared_option_changes_the_loss_by_its_formula(options, total):
    assert value_and_gradient(optioned(**options))[0] == pytest.approx(total / 5, abs=1e-5)


@pytest.mark.parametrize(
    ("loss", "total"),
    [
        (api.grpo_loss_fn, weighted([1, 0.4, 2, 1, 1.1])),
        (optioned(), weighted([1, 0.4, 2, 1, 1.1])),
        (optioned(importance_sampling="none"), weighted(PROXIMAL_WEIGHTS)),
        (optioned(importance_sampling="mask"), weighted([1, 0, 0, 1, 1.1])),
        (optioned(decoupled_loss=False), GRPO_SUM),
    ],
)
def test_the_samplers_gap_is_an_importance_weight(loss, total):
    assert value_and_gradient(loss, PROXIMAL_WEIGHTS)[0] == pytest.approx(total / 5, abs=1e-5)


@pytest.mark.parametrize("kind", ["k1", "k2"])
def test_a_kl_penalty_has_the_kls_gradient_in_expectation(kind):
    logits = torch.tensor([0.3, -1.0, 2.0], requires_grad=True)
    policy, reference = logits.log_softmax(0), torch.tensor([0.5, 0.3, 0.2]).log()
    kl = (policy.exp() * (policy - reference)).sum()
    expectation = (policy.detach().exp() * kl_estimate(policy, reference, kind)).sum()
    gradients = (torch.autograd.grad(x, logits, retain_graph=True) for x in (expectation, kl))
    torch.testing.assert_close(*gradients)


def test_off_policy_masking_drops_only_bad_sequences_that_drifted():
    logprobs = torch.tensor([-2.0, -1.05, -2.0])
    batch = LossBatch(logprobs, -torch.ones(3), torch.tensor([-1.0, -1, 1]), torch.arange(3))
    terms, _ = optioned(off_policy_mask_threshold=0.1).evaluate(batch)
    assert terms.tolist() == pytest.approx([0, exp(-0.05), -exp(-1)])


def test_a_regulariser_follows_the_losss_divisor_and_turns_skipping_off():
    loss = optioned(api.gspo_loss_fn, kl_loss_coef=1)
    kl = (sum(K3[:2]) / 2 + sum(K3[2:]) / 3) / 2
    assert value_and_gradient(loss)[0] == pytest.approx((-2 * G1 + G2) / 2 + kl, abs=1e-5)
    assert optioned().skip_zero_advantages and not loss.skip_zero_advantages


def test_ppo_takes_the_originals_kl_keywords():
    plain = value_and_gradient(api.ppo_loss_fn)[0]
    with_kl = api.ppo_loss_fn.bind(use_kl_loss=True, kl_loss_coef=2)
    assert value_and_gradient(with_kl)[0] == pytest.approx(plain + 2 * sum(K3) / 5, abs=1e-5)


def test_dpos_accuracy_counts_pairs_and_not_tokens():
    logprobs, ids = torch.tensor([1.0, 0, 0, 0, 0, 1]), torch.tensor([0, 1, 2, 2, 2, 3])
    batch = LossBatch(logprobs, logprobs, logprobs, ids, {"ref_logprobs": torch.zeros(6)})
    assert api.dpo_loss_fn.evaluate(batch)[1]["accuracy"].tolist() == [True, False]
