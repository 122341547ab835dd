"""Policy losses. Ratios are against the log-probs that the sampler recorded."""

import torch
from torch import Tensor

from areno.plugin import LossBatch, Terms, loss

# Far beyond any clip range; it keeps exp() finite for a wildly off-policy token.
_MAX_LOG_RATIO = 20.0


def _clipped_surrogate(log_ratio: Tensor, advantages: Tensor, clip_eps: float) -> Terms:
    ratio = log_ratio.clamp(max=_MAX_LOG_RATIO).exp()
    free, clipped = -advantages * ratio, -advantages * ratio.clamp(1 - clip_eps, 1 + clip_eps)
    return torch.maximum(free, clipped), {"ratio_mean": ratio, "clip_frac": clipped > free}


@loss(divisor="tokens", skip_zero_advantages=True)
def grpo(batch: LossBatch, clip_eps: float = 0.2) -> Terms:
    """GRPO (Shao et al. 2024) without its KL term, as a mean over the update's tokens:

    -min(r A, clip(r, 1 - eps, 1 + eps) A), where r is the token's probability ratio.
    """
    return _clipped_surrogate(batch.logprobs - batch.rollout_logprobs, batch.advantages, clip_eps)


@loss(divisor="sequences", skip_zero_advantages=True)
def gspo(batch: LossBatch, clip_eps: float = 3e-4) -> Terms:
    """GSPO (Zheng et al. 2025), as a mean over the update's sequences:

    -min(s A, clip(s, 1 - eps, 1 + eps) A), where s is the geometric mean of the token ratios.

    This is the paper's GSPO-token form: the same value and gradient when a sequence has one
    advantage, and right when its tokens have their own.
    """
    log_s = batch.sequence_mean(batch.logprobs - batch.rollout_logprobs).detach()
    own_gradient = batch.logprobs - batch.logprobs.detach()
    terms, metrics = _clipped_surrogate(log_s + own_gradient, batch.advantages, clip_eps)
    return terms / batch.lengths, metrics
