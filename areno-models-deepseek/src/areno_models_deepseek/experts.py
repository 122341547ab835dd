"""DeepSeek-V3's MoE has a grouped sigmoid router and a shared expert. Other families use both."""

import torch
from torch import Tensor

from areno.plugin import SPARSE_WEIGHT_NAMES, Router, activate, linear

_SHARED = "model.layers.{}.mlp.shared_experts"
WEIGHT_NAMES = {
    **SPARSE_WEIGHT_NAMES,
    "layers.{}.mlp.shared.gate_up": (f"{_SHARED}.gate_proj", f"{_SHARED}.up_proj"),
    "layers.{}.mlp.shared.down": f"{_SHARED}.down_proj",
}
ROUTER_BIAS_NAME = {
    "layers.{}.mlp.routed.router.expert_bias": "model.layers.{}.mlp.gate.e_score_correction_bias"
}


class GroupedRouter(Router):
    """A `GroupedRouter` keeps the best groups of experts, then picks the top-k within them."""

    is_batch_invariant = True
    expert_bias: Tensor

    def __init__(
        self,
        hidden_size: int,
        experts: int,
        top_k: int,
        groups: int,
        top_groups: int,
        renormalise: bool,
        gain: float,
    ) -> None:
        super().__init__(hidden_size, experts, top_k, renormalise)
        self.register_buffer("expert_bias", torch.empty(experts))
        self._groups, self._top_groups, self._gain = groups, top_groups, gain

    def scores(self, x: Tensor) -> Tensor:
        return activate(linear(x, self.weight).float(), "sigmoid")

    def choose(self, scores: Tensor) -> Tensor:
        """Returns the chosen experts [tokens, top_k].

        `expert_bias` affects the choice, but not the mixing weights. A group is ranked by the sum
        of its two best scores.
        """
        biased = (scores + self.expert_bias).unflatten(1, (self._groups, -1))
        best = biased.topk(2).values.sum(-1).topk(self._top_groups).indices
        is_out = biased.new_ones(biased.shape[:2], dtype=torch.bool).scatter(1, best, False)
        return super().choose(biased.masked_fill(is_out[..., None], -torch.inf).flatten(1))

    def weigh(self, scores: Tensor, chosen: Tensor) -> Tensor:
        return super().weigh(scores, chosen) * self._gain
