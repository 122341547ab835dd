"""The KL penalty, entropy bonus and off-policy corrections, which wrap any policy loss."""

import torch
from torch import Tensor

from areno.plugin import Loss, LossBatch, Terms, loss
from areno_algos.losses import importance_weights, kl_estimate
from areno_algos.options import PolicyConfig


def with_options(base: Loss, config: PolicyConfig) -> Loss:
    def terms(batch: LossBatch) -> Terms:
        metrics: dict[str, Tensor] = {}
        # The inner loss, stock or not, gets the proximal policy's log-probs as the rollout's.
        # The importance weight then corrects for the policy that really sampled the batch.
        around = batch.proximal_logprobs if config.decoupled else batch.rollout_logprobs
        inner, weight = batch.with_rollout_logprobs(around), torch.ones_like(batch.advantages)
        if config.decoupled:
            weight = importance_weights(batch)
            cap = config.importance_cap
            if config.importance_sampling == "truncate":
                weight = weight.clamp(max=cap)
            elif config.importance_sampling == "mask":
                weight = weight * ((1 / cap <= weight) & (weight <= cap))
            metrics["importance_weight"] = weight
        if config.off_policy_mask_threshold is not None:
            # As in DeepSeek-V3.2, a sequence that has already become unlikely is not punished.
            drift = batch.sequence_mean(batch.rollout_logprobs - batch.logprobs.detach())
            masked = (batch.advantages < 0) & (drift > config.off_policy_mask_threshold)
            weight, metrics["off_policy_masked_frac"] = weight * ~masked, masked

        total, own_metrics = base.evaluate(inner)
        total = total * weight
        # The regularisers are averaged as the loss is: over all tokens, or within each sequence.
        share = 1 if base.divisor == "tokens" else 1 / batch.lengths
        if config.kl_coef:
            metrics["kl"] = kl_estimate(batch.logprobs, batch.ref_logprobs, config.kl_loss_type)
            total = total + config.kl_coef * share * metrics["kl"]
        if config.entropy_coef:
            metrics["entropy"] = batch.entropy
            total = total - config.entropy_coef * share * batch.entropy
        return total, {**own_metrics, **metrics}

    regularised = bool(config.kl_coef or config.entropy_coef)
    return loss(
        divisor=base.divisor,
        skip_zero_advantages=base.skip_zero_advantages and not regularised,
        needs_entropy=base.needs_entropy or bool(config.entropy_coef),
        needs_ref=base.needs_ref or bool(config.kl_coef),
    )(terms)
