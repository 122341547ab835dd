"""A soft clip, and an entropy bonus for the better samples only.

areno run examples/recipes/own_ideas.toml
"""

from areno.plugin import loss


@loss(divisor="tokens", needs_entropy=True)
def soft_clip(batch, sharpness=1.0, bonus=0.0):
    ratio = (batch.logprobs - batch.rollout_logprobs).exp()
    # Its slope is 1 on-policy, and fades as the ratio leaves 1.
    gate = 4 / sharpness * (sharpness * (ratio - 1)).sigmoid()
    terms = -gate * batch.advantages - bonus * batch.entropy * (batch.advantages > 0)
    return terms, {"entropy": batch.entropy}
