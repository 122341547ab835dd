"""This module implements mixture-of-experts layers. Training replays the sampler's routing."""

import torch
from torch import Tensor, nn
from torch.func import functional_call

from areno import ops
from areno.batch.forest import Forest
from areno.distributed.group import ALONE, Group
from areno.nn.cache import Cache, Mixer
from areno.nn.layers import Gate
from areno.nn.lora import Adapters, active
from areno.nn.sharding import shrink


class Router(nn.Module):
    """A `Router` picks the top-k experts of a softmax. A family may override its three steps."""

    def __init__(
        self, hidden_size: int, experts: int, top_k: int, renormalise: bool = True
    ) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(experts, hidden_size))
        self.top_k, self.renormalise = top_k, renormalise

    def scores(self, x: Tensor) -> Tensor:
        """Returns every expert's score for each token of `x`, as [tokens, experts]."""
        return ops.linear(x, self.weight).float().softmax(-1)

    def forward(self, x: Tensor) -> Tensor:
        return self.scores(x)

    def choose(self, scores: Tensor) -> Tensor:
        """Returns the indices of the experts that each token goes to, as [tokens, top_k]."""
        return scores.topk(self.top_k).indices

    def weigh(self, scores: Tensor, chosen: Tensor) -> Tensor:
        weights = scores.gather(1, chosen)
        return weights / (weights.sum(1, keepdim=True) + 1e-20) if self.renormalise else weights


class Experts(Mixer):
    """`Experts` is a routed MLP. It mixes no tokens, and is a `Mixer` only to cache routes."""

    can_replay = True
    cached_dtype = torch.float32  # bf16 could not count past 256 experts

    def __init__(self, router: Router, inner_size: int, gate: Gate = ops.swiglu) -> None:
        super().__init__()
        count, hidden_size = router.weight.shape
        self.router, self._gate = router, gate
        self.gate_up_proj = nn.Parameter(torch.empty(count, 2 * inner_size, hidden_size))
        self.down_proj = nn.Parameter(torch.empty(count, hidden_size, inner_size))
        self.cached_shapes = ((router.top_k,),)
        self.columns = slice(0)  # this layer's columns of a token's route; `Decoder` sets them
        self.adapters: Adapters | None = None
        self._tp, self._first = ALONE, 0

    def can_split(self, ranks: int) -> bool:
        return ranks <= len(self.down_proj)

    def split(self, tp: Group) -> None:
        """Shards the layer by expert: each rank keeps some of the experts, whole."""
        cut = tp.cut(len(self.down_proj))
        shrink(self, "gate_up_proj", cut)
        shrink(self, "down_proj", cut)
        self._tp, self._first = tp, cut.start

    def forward(
        self, x: Tensor, forest: Forest, cache: Cache | None, routed_by: Tensor | None = None
    ) -> Tensor:
        scores = self._scores(x if routed_by is None else routed_by)
        chosen = self.router.choose(scores.detach())
        if forest.routes:
            places, routes = forest.routes
            chosen[places] = routes[:, self.columns]
        if cache is not None:
            cache.write(self, forest, chosen.float())
        x, weights = self._tp.fan_out(x), self._tp.fan_out(self.router.weigh(scores, chosen))

        # Sort the (token, choice) pairs by expert. Pairs for other ranks' experts come last.
        count, own = len(self.down_proj), chosen.flatten() - self._first
        experts, pairs = own.masked_fill(own < 0, count).sort(stable=True)
        ends = torch.searchsorted(experts, torch.arange(count, device=x.device), right=True)
        inputs = x.index_select(0, pairs // chosen.shape[1])
        inner = self._project(inputs, "gate_up_proj", ends)
        outputs = self._project(self._gate(inner), "down_proj", ends)
        # Sum choice by choice, so that a token's result is bitwise independent of its batch.
        each = torch.empty_like(outputs).index_copy_(0, pairs, outputs)
        first, *others = (each.view(*chosen.shape, -1) * weights[..., None]).unbind(1)
        return self._tp.fan_in(sum(others, first).to(x.dtype))

    def _scores(self, x: Tensor) -> Tensor:
        if not (adapter := active(self.adapters, "router")):
            return self.router.scores(x)
        # A family's router reads its weight in its own way, so the sum stands in for the weight.
        return functional_call(self.router, {"weight": adapter.added_to(self.router.weight)}, x)

    def _project(self, x: Tensor, matrix: str, ends: Tensor) -> Tensor:
        y, adapter = (
            ops.grouped_linear(x, getattr(self, matrix), ends),
            active(self.adapters, matrix),
        )
        return adapter.add_by_expert(y, x, ends) if adapter else y


class SparseMLP(Mixer):
    """A `SparseMLP` adds to routed experts an optional shared one, scaled by a sigmoid `gate`."""

    can_replay = True

    def __init__(
        self, routed: Experts, shared: nn.Module | None = None, gate: nn.Module | None = None
    ) -> None:
        super().__init__()
        self.routed, self.shared, self.gate = routed, shared, gate

    def can_split(self, ranks: int) -> bool:
        return True

    def forward(self, x: Tensor, forest: Forest, cache: Cache | None) -> Tensor:
        routed = self.routed(x, forest, cache)
        if self.shared is None:
            return routed
        return routed + (self.shared(x) * self.gate(x).sigmoid() if self.gate else self.shared(x))
