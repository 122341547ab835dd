"""One baseline for the whole batch, with most of the credit on a response's last tokens.

areno run examples/recipes/own_ideas.toml
"""

from statistics import fmean


def fading(samples, decay=0.95):
    baseline = fmean(sample.reward for sample in samples)
    advantages = []
    for sample in samples:
        left = reversed(range(len(sample.response.resp_tokens)))
        advantages.append([(sample.reward - baseline) * decay**steps for steps in left])
    return advantages
