"""Log-probs and entropies when tensor parallelism divides the vocabulary."""

import torch
from torch import Tensor

from areno.internal import Model


def logprobs_across_ranks(model: Model, logits: Tensor, targets: Tensor) -> Tensor:
    """Returns log-probs and entropies, [2, rows]. Ranks exchange three sums a row, not logits."""
    own = model.vocabulary
    top = model.tp.stack(logits.detach().amax(1)).amax(0)
    # The floor makes a dropped token's 0 * -inf a plain 0.
    shifted = (logits - top[:, None]).clamp(min=-1e4)
    columns = (targets - own.start).clamp(0, own.size - 1)
    target = shifted.gather(1, columns[:, None])[:, 0] * (columns + own.start == targets)
    weights = shifted.exp()
    sums = torch.stack([target, weights.sum(1), torch.linalg.vecdot(weights, shifted)])
    target, total, moment = model.tp.fan_in(sums)
    return torch.stack([target - total.log(), total.log() - moment / total])
