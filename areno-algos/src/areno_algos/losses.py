"""The stock losses.

The policy losses are decoupled (Hilton et al. 2021). A ratio is taken against the proximal policy:
the trainer's own log-probs from before it first trained on the row. The gap between those and the
sampler's, such as rounding makes, only scales the advantage as an importance weight.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from areno.plugin import ArenoError, Loss, LossBatch, Terms, TrainSequence, loss
from areno_algos.options import IMPORTANCE_CAP

# Far beyond any clip range. It keeps exp() finite for a wildly off-policy token.
_MAX_LOG_RATIO = 20.0
_LEAST_REMAINDER = 1e-6  # below this, what the top tokens leave is rounding error


def ratio_of(log_ratio: Tensor) -> Tensor:
    return log_ratio.clamp(max=_MAX_LOG_RATIO).exp()


def kl_estimate(logprobs: Tensor, ref_logprobs: Tensor, kind: str) -> Tensor:
    """Returns each token's estimate of KL(policy || reference).

    `kind` names the estimator, in Schulman's spelling or in the original AReno's.
    """
    gap = logprobs - ref_logprobs
    if kind in ("k1", "kl"):
        # The gap's gradient averages to zero. This term has the gap's value and the KL's gradient.
        return gap.detach() * (logprobs - logprobs.detach()).exp()
    if kind in ("k2", "mse"):
        return gap.square() / 2
    if kind in ("k3", "low_var_kl"):
        return ratio_of(-gap) - 1 + gap
    if kind == "abs":
        return gap.abs()
    raise ArenoError(f"The KL type '{kind}' is none of k1, k2, k3 and abs.")


def importance_weights(batch: LossBatch) -> Tensor:
    return ratio_of(batch.proximal_logprobs - batch.rollout_logprobs)


def _weighted_advantages(batch: LossBatch) -> Tensor:
    return batch.advantages * importance_weights(batch).clamp(max=IMPORTANCE_CAP)


def _clipped(log_ratio: Tensor, batch: LossBatch, low: float, high: float) -> Terms:
    ratio, advantages = ratio_of(log_ratio), _weighted_advantages(batch)
    free, clipped = -advantages * ratio, -advantages * ratio.clamp(1 - low, 1 + high)
    return torch.maximum(free, clipped), {"ratio_mean": ratio, "clip_frac": clipped > free}


def _log_ratio(batch: LossBatch) -> Tensor:
    return batch.logprobs - batch.proximal_logprobs


def _sequence_log_ratio(batch: LossBatch) -> Tensor:
    """Returns, for each token, the mean log-ratio of its sequence.

    The gradient is that of the token's own log-prob.
    """
    own_gradient = batch.logprobs - batch.logprobs.detach()
    return batch.sequence_mean(_log_ratio(batch)).detach() + own_gradient


@loss(divisor="tokens", skip_zero_advantages=True)
def grpo(batch: LossBatch, clip_eps: float = 0.2) -> Terms:
    """Computes the GRPO loss (Shao et al. 2024) without its KL term, as a mean over tokens.

    A term is -min(r A, clip(r, 1 - eps, 1 + eps) A), where r is the token's probability ratio.
    """
    return _clipped(_log_ratio(batch), batch, clip_eps, clip_eps)


@loss(divisor="sequences", skip_zero_advantages=True)
def gspo(batch: LossBatch, clip_eps: float = 3e-4) -> Terms:
    """Computes the GSPO loss (Zheng et al. 2025), as a mean over the update's sequences.

    A term is -min(s A, clip(s, 1 - eps, 1 + eps) A), where s is the geometric mean of the token
    ratios. This is the paper's GSPO-token form. It has the same value and gradient when a
    sequence has one advantage, and is also right when each token has its own.
    """
    terms, metrics = _clipped(_sequence_log_ratio(batch), batch, clip_eps, clip_eps)
    return terms / batch.lengths, metrics


@loss(divisor="tokens", skip_zero_advantages=True)
def dapo(batch: LossBatch, clip_low: float = 0.2, clip_high: float = 0.28) -> Terms:
    """Computes the DAPO loss (Yu et al. 2025).

    This is GRPO's token mean, with more room for a token's probability to rise than to fall.
    """
    return _clipped(_log_ratio(batch), batch, clip_low, clip_high)


@loss(divisor="sequences", skip_zero_advantages=True)
def dr_grpo(batch: LossBatch, max_new_tokens: int, clip_eps: float = 0.2) -> Terms:
    """Computes the Dr. GRPO loss (Liu et al. 2025).

    Each sequence's sum is divided by the constant `max_new_tokens`, and not by its own length.
    """
    terms, metrics = _clipped(_log_ratio(batch), batch, clip_eps, clip_eps)
    return terms / max_new_tokens, metrics


@loss(divisor="sequences", skip_zero_advantages=True)
def rloo(batch: LossBatch, clip_eps: float = 0.2) -> Terms:
    """Computes the RLOO loss (Ahmadian et al. 2024), in which the whole response is one action.

    On-policy, the gradient is REINFORCE's, -A grad log p(response). Off-policy, the response's
    ratio is clipped.
    """
    log_ratio = _sequence_log_ratio(batch) * batch.lengths
    terms, metrics = _clipped(log_ratio, batch, clip_eps, clip_eps)
    return terms / batch.lengths, metrics


@loss(divisor="tokens", skip_zero_advantages=True)
def cispo(batch: LossBatch, clip_high: float = 4.0) -> Terms:
    """Computes the CISPO loss (MiniMax 2025), a token mean of -stopgrad(min(r, 1 + high)) A log p.

    The loss clips the weight and not the update, so no token loses its gradient.
    """
    ratio = ratio_of(_log_ratio(batch)).detach()
    terms = -ratio.clamp(max=1 + clip_high) * _weighted_advantages(batch) * batch.logprobs
    return terms, {"ratio_mean": ratio, "clip_frac": ratio > 1 + clip_high}


@loss(divisor="tokens")
def ppo(
    batch: LossBatch,
    clip_eps: float = 0.2,
    clip_ratio_c: float = 3.0,
    use_kl_loss: bool = False,
    kl_loss_coef: float = 0.001,
    kl_loss_type: str = "low_var_kl",
) -> Terms:
    """Computes PPO's clipped objective as a token mean, with the dual clip of Ye et al. 2020.

    Where the advantage A is negative, a term is at most -c A, with c = `clip_ratio_c`.
    """
    terms, metrics = _clipped(_log_ratio(batch), batch, clip_eps, clip_eps)
    dual = terms.minimum(-clip_ratio_c * _weighted_advantages(batch))
    terms = terms.where(batch.advantages >= 0, dual)
    if not use_kl_loss:
        return terms, metrics
    kl = kl_estimate(batch.logprobs, batch.ref_logprobs, kl_loss_type)
    return terms + kl_loss_coef * kl, {**metrics, "kl": kl, "policy_loss": terms}


@loss(divisor="tokens")
def clipped_value(batch: LossBatch, clip: float = 0.5, coef: float = 0.5) -> Terms:
    """Computes PPO's critic loss, a token mean of coef * max((V - R)^2, (V' - R)^2).

    R is the return, and V' is the value V kept within `clip` of its old value.
    """
    values, old, returns = batch.values, batch.old_values, batch.returns
    free = (values - returns).square()
    clipped = (values.clamp(old - clip, old + clip) - returns).square()
    metrics = {"value_mean": values, "value_clip_frac": clipped > free}
    return coef * torch.maximum(free, clipped), metrics


@loss(divisor="tokens", skip_zero_advantages=True)
def distill(batch: LossBatch) -> Terms:
    """Computes the distillation loss, a token mean of -r A, where r is the probability ratio.

    With A = log teacher - log student at the sampled token, the loss's value and gradient
    estimate those of each position's KL(student || teacher).
    """
    ratio = ratio_of(_log_ratio(batch))
    return -ratio * _weighted_advantages(batch), {"ratio_mean": ratio}


@loss(divisor="tokens")
def distill_top(batch: LossBatch) -> Terms:
    """Computes KL(teacher || student) at each position, as a token mean.

    Its outcomes are the teacher's top tokens, and one more that stands for all the others.
    """
    student, teacher = map(_with_remainder, batch.top_logprobs)
    kl = (teacher.exp() * (teacher - student)).sum(1)
    return kl, {"teacher_top_mass": 1 - teacher[:, -1].exp()}


def _with_remainder(logprobs: Tensor) -> Tensor:
    left = (-logprobs.double().logsumexp(1, keepdim=True).expm1()).clamp(min=_LEAST_REMAINDER)
    return torch.cat([logprobs, left.log().float()], dim=1)


@loss(divisor="tokens")
def sft(batch: LossBatch) -> Terms:
    """Computes the cross-entropy, as a mean over the update's trained tokens."""
    return -batch.logprobs, {}


@loss(divisor="tokens")
def weighted_sft(batch: LossBatch) -> Terms:
    """Computes that cross-entropy, with each token's term scaled by its entry in `advantages`."""
    return -batch.advantages * batch.logprobs, {}


@loss(divisor="pairs", needs_ref=True)
def dpo(batch: LossBatch, beta: float = 0.1, label_smoothing: float = 0.0) -> Terms:
    """Computes the DPO loss (Rafailov et al. 2023), as a mean over pairs.

    The rows alternate between chosen and rejected. A pair's loss is
    -(1 - s) log sigmoid(m) - s log sigmoid(-m). Here s is the share of labels thought wrong, and
    m is beta times the chosen row's log-ratio to the reference minus the rejected row's.
    """
    chosen, rejected = batch.sequence_sums(batch.logprobs - batch.ref_logprobs).view(-1, 2).T
    margin = beta * (chosen - rejected)
    return _pair_terms(batch, _smoothed_sigmoid(margin, label_smoothing), margin)


@loss(divisor="pairs", needs_ref=True)
def ipo(batch: LossBatch, beta: float = 0.1) -> Terms:
    """Computes the IPO loss (Azar et al. 2023), (m - 1 / (2 beta))^2, as a mean over pairs.

    Here m is the chosen row's mean log-ratio to the reference minus the rejected row's.
    """
    chosen, rejected = _means_of_sides(batch, batch.logprobs - batch.ref_logprobs)
    return _pair_terms(batch, (chosen - rejected - 1 / (2 * beta)).square(), chosen - rejected)


@loss(divisor="pairs")
def simpo(
    batch: LossBatch, beta: float = 2.0, gamma: float = 0.5, label_smoothing: float = 0.0
) -> Terms:
    """Computes the SimPO loss (Meng et al. 2024), -log sigmoid(m - gamma), as a mean over pairs.

    Here m is beta times the chosen row's mean log-prob minus the rejected row's.
    """
    chosen, rejected = _means_of_sides(batch, batch.logprobs)
    margin = beta * (chosen - rejected)
    return _pair_terms(batch, _smoothed_sigmoid(margin - gamma, label_smoothing), margin)


@loss(divisor="pairs")
def orpo(batch: LossBatch, beta: float = 0.1) -> Terms:
    """Computes the ORPO loss (Hong et al. 2024), -c - beta log sigmoid(m), as a mean over pairs.

    Here c is the chosen row's mean log-prob, and m is the log of the two rows' odds ratio.
    """
    means = _means_of_sides(batch, batch.logprobs)
    chosen, rejected = means - (-means.expm1()).clamp(min=_LEAST_REMAINDER).log()
    return _pair_terms(batch, -means[0] - beta * F.logsigmoid(chosen - rejected), chosen - rejected)


def _means_of_sides(batch: LossBatch, values: Tensor) -> Tensor:
    """Returns [2, pairs]: each chosen row's mean of `values`, and then each rejected row's."""
    return batch.sequence_sums(values / batch.lengths).view(-1, 2).T


def _smoothed_sigmoid(margin: Tensor, smoothing: float) -> Tensor:
    return -(1 - smoothing) * F.logsigmoid(margin) - smoothing * F.logsigmoid(-margin)


def _pair_terms(batch: LossBatch, losses: Tensor, margin: Tensor) -> Terms:
    """Divides each pair's loss among its tokens."""
    terms = losses[batch.sequence_ids // 2] / (2 * batch.lengths)
    return terms, {"margin": margin, "accuracy": margin > 0}


def value_of(declared: Loss, rows: Sequence[TrainSequence], scores: list[list[float]]) -> float:
    """Returns the loss of `rows`, given the log-probs that `step.score` returned for them."""
    places = [(number, at) for number, row in enumerate(rows) for at in row.trained_indices()]
    logprobs = torch.tensor([scores[number][at] for number, at in places])
    ids, optional = torch.tensor([number for number, _ in places]), {}
    if declared.needs_ref:
        optional["ref_logprobs"] = torch.tensor([rows[n].ref_logprobs[at] for n, at in places])
    batch = LossBatch(logprobs, logprobs, torch.zeros_like(logprobs), ids, optional)
    return float(declared.evaluate(batch)[0].sum()) / declared.count(len(rows), len(logprobs))


@loss(divisor="sequences", needs_ref=True)
def kto(batch: LossBatch, beta: float = 0.1, kl: float = 0.0) -> Terms:
    """Computes the KTO loss (Ethayarajh et al. 2024), as a mean over rows.

    A row's advantage is its weight w, negated if the row is undesirable. Its loss is
    w sigmoid(-+beta (r - kl)), where r is its log-ratio to the reference.
    """
    log_ratio = batch.sequence_sums(batch.logprobs - batch.ref_logprobs)[batch.sequence_ids]
    value = (-batch.advantages.sign() * beta * (log_ratio - kl)).sigmoid()
    return batch.advantages.abs() * value / batch.lengths, {}


@loss(divisor="pairs")
def reward_model(batch: LossBatch) -> Terms:
    """Computes the Bradley-Terry loss, -log sigmoid(chosen - rejected), as a mean over pairs.

    The rows alternate between chosen and rejected, and each has one trained token.
    """
    chosen, rejected = batch.values.view(-1, 2).T
    margin = chosen - rejected
    return -F.logsigmoid(margin).repeat_interleave(2) / 2, {
        "margin": margin,
        "accuracy": margin > 0,
    }
