"""Mixture-of-experts layers. Training replays the sampler's routing."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.func import functional_call

from areno import ops
from areno.batch.forest import Forest
from areno.distributed.group import ALONE, Group
from areno.nn.cache import Cache, Mixer
from areno.nn.layers import Gate
from areno.nn.lora import Adapters, active
from areno.nn.sharding import Splittable, shrink
from areno.ops.quantized import Matrix


class Router(nn.Module):
    """A `Router` picks the top-k experts of a softmax. A family may override its three steps."""

    is_batch_invariant = True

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


class ExpertBank(Splittable):
    """An `ExpertBank` holds one layer's experts, and runs each token through the chosen ones."""

    down_proj: Any
    reports_routing = True  # through `Forest.routing`

    def __init__(
        self, count: int, size: int, inner_size: int, gate: Gate, is_gated: bool, bias: bool = False
    ) -> None:
        """Unless the experts are gated, `gate` is a plain activation."""
        super().__init__()
        self.count, self._gate, self._has_bias = count, gate, bias
        self.matrix_names = "gate_up_proj" if is_gated else "up_proj", "down_proj"
        shapes = (inner_size * (1 + is_gated), size), (size, inner_size)
        for name, shape in zip(self.matrix_names, shapes, strict=True):
            setattr(self, name, nn.Parameter(torch.empty(count, *shape)))
            if bias:
                setattr(self, f"{name}_bias", nn.Parameter(torch.empty(count, shape[0])))
        self.top_k = 1  # how many experts a token goes to
        self.columns = slice(0)  # this layer's columns of a token's route; `Model` sets them
        self.adapters: Adapters | None = None
        self._tp, self._first = ALONE, 0

    def can_split(self, ranks: int) -> bool:
        return ranks <= self.count

    def split(self, tp: Group) -> None:
        """Shards the layer by expert: each rank keeps some of the experts, whole."""
        cut = tp.cut(self.count)
        for leaf in dict(self.named_parameters(recurse=False)):
            shrink(self, leaf, cut)
        self._tp, self._first = tp, cut.start

    def mix(self, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        """Returns the sum of the `chosen` [tokens, top_k] experts' outputs, by their `weights`."""
        x, weights = self._tp.fan_out(x), self._tp.fan_out(weights)
        # Sort the (token, choice) pairs by expert. Pairs for other ranks' experts come last.
        count, own = len(self.down_proj), chosen.flatten() - self._first
        experts, pairs = own.masked_fill(own < 0, count).sort(stable=True)
        ends = torch.searchsorted(experts, torch.arange(count, device=x.device), right=True)
        rows = ends, experts, (tokens := pairs // chosen.shape[1])
        inner = self._project(x.index_select(0, tokens), self.matrix_names[0], *rows)
        outputs = self._project(self._gate(inner), "down_proj", *rows)
        # Sum choice by choice, so that a token's result is bitwise independent of its batch.
        each = torch.empty_like(outputs).index_copy_(0, pairs, outputs)
        first, *others = (each.view(*chosen.shape, -1) * weights[..., None]).unbind(1)
        return self._tp.fan_in(sum(others, first).to(x.dtype))

    def matrix(self, name: str) -> Matrix:
        return getattr(self, name)

    def _project(
        self, x: Tensor, name: str, ends: Tensor, experts: Tensor, tokens: Tensor
    ) -> Tensor:
        y = ops.grouped_linear(x, self.matrix(name), ends)
        if self._has_bias:
            biases = F.pad(getattr(self, f"{name}_bias").to(y.dtype), (0, 0, 0, 1))
            y = y + biases.index_select(0, experts.clamp(max=len(ends)))
        adapter = active(self.adapters, name)
        return adapter.add_by_expert(y, x, ends, tokens) if adapter else y


def routed_layers(model: nn.Module) -> list[ExpertBank]:
    return [m for m in model.modules() if isinstance(m, ExpertBank) and m.reports_routing]


class Experts(Mixer, ExpertBank):
    """`Experts` is a routed MLP. It mixes no tokens, and is a `Mixer` only to cache routes."""

    can_replay = shares_tokens = is_batch_invariant = True
    cached_dtype = torch.float32  # bf16 could not count past 256 experts

    def __init__(
        self,
        router: Router,
        inner_size: int,
        gate: Gate = ops.swiglu,
        *,
        is_gated: bool = True,
        size: int | None = None,
    ) -> None:
        """`size` is the experts' input and output, where that is not the router's input."""
        count, hidden_size = router.weight.shape
        super().__init__(count, size or hidden_size, inner_size, gate, is_gated)
        self.router, self.top_k = router, router.top_k
        self.cached_shapes = ((router.top_k,),)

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
        forest.note_routing(self, scores, chosen)
        return self.mix(x, chosen, self.router.weigh(scores, chosen))

    def _scores(self, x: Tensor) -> Tensor:
        if not (adapter := active(self.adapters, "router")):
            return self.router.scores(x)
        # A family's router reads its weight in its own way, so the sum stands in for the weight.
        return functional_call(self.router, {"weight": adapter.added_to(self.router.weight)}, x)
