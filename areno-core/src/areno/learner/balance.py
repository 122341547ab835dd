"""The experts' load, and the auxiliary loss that balances it.

The loss is the Switch Transformer's (Fedus et al., 2021): in each layer, the number of experts
times the sum, over experts, of an expert's share of the choices and its mean probability. It is
averaged over layers. The shares are those of the whole update's trained tokens, which a first
pass counts, so that the gradient depends on neither micro-batches nor ranks.
"""

from collections.abc import Mapping
from itertools import accumulate

import torch
from torch import Tensor, nn

from areno.distributed.group import Group
from areno.nn.experts import routed_layers
from areno.nn.model import Model


class ExpertLoad:
    def __init__(self, model: Model) -> None:
        self._layers = routed_layers(model)
        self._sizes = [layer.count for layer in self._layers]
        self._counts = torch.zeros(sum(self._sizes), device=model.placement.device).long()
        self._loss = torch.zeros((), device=model.placement.device)
        self._weights: list[Tensor] = []  # of each expert's probability in one token's loss

    def restart(self) -> None:
        self._counts.zero_()
        self._loss.zero_()

    def fix_shares(self, dp: Group) -> None:
        """Takes what every replica has counted as the update's shares."""
        for layer, counts in zip(self._layers, self._totals(dp), strict=True):
            choices = counts.sum().clamp(min=1)
            tokens = choices / layer.top_k
            self._weights.append(layer.count * counts / choices / tokens / len(self._layers))

    def columns(self, routing: Mapping[nn.Module, tuple[Tensor, Tensor]]) -> Tensor:
        """Returns for each token of a pass its term of the loss, and then the experts it chose."""
        scores, chosen = zip(*(routing[layer] for layer in self._layers), strict=True)
        terms = scores[0].new_zeros(len(scores[0]), dtype=torch.float32)
        for own, weights in zip(scores, self._weights, strict=False):
            terms = terms + (own * weights).sum(1) / own.sum(1)
        firsts = accumulate(self._sizes, initial=0)
        numbered = (own + first for own, first in zip(chosen, firsts, strict=False))
        return torch.cat([terms[:, None], *numbered], dim=1)

    def count(self, columns: Tensor) -> Tensor:
        """Counts the trained tokens' `columns`, and returns their part of the loss."""
        experts, loss = columns[:, 1:].detach().flatten().long(), columns[:, 0].sum()
        self._counts.index_add_(0, experts, torch.ones_like(experts))
        self._loss += loss.detach()
        return loss

    def summary(self, dp: Group) -> dict[str, float]:
        if not (totals := self._totals(dp))[0].any():
            return {}
        busiest = torch.stack([counts.max() / counts.mean() for counts in totals])
        found = {
            "expert_load_max": float(busiest.mean()),
            "experts_unused": float((torch.cat(totals) == 0).float().mean()),
        }
        return found | ({"router_aux_loss": float(dp.sum_(self._loss))} if self._weights else {})

    def _totals(self, dp: Group) -> list[Tensor]:
        return [*dp.sum_(self._counts.clone()).float().split_with_sizes(self._sizes)]
