"""Shards projections as the config's `base_model_tp_plan` says."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn

from areno.plugin import Group, Splittable, shrink
from areno_models_transformers.layers import HostedAttention, HostedLinear

_BY_OUTPUTS = "colwise", "colwise_gather_output"
_BY_INPUTS = "rowwise", "rowwise_split_input"
_REPLICATED = "replicated_with_grad_allreduce"

# These configs have no plan for their layers, whose projections are the usual ones.
_UNPLANNED = ("falcon_h1",)
_USUAL_PLAN = {
    **{f"layers.*.self_attn.{name}_proj": "colwise" for name in "qkv"},
    **{f"layers.*.feed_forward.{name}_proj": "colwise" for name in ("gate", "up")},
    "layers.*.self_attn.o_proj": "rowwise",
    "layers.*.feed_forward.down_proj": "rowwise",
}


def plan_of(config: Any) -> Mapping[str, str]:
    return _USUAL_PLAN if config.model_type in _UNPLANNED else config.base_model_tp_plan or {}


class ShardedProjections(Splittable):
    """A `ShardedProjections` splits the projections of one attention or MLP together."""

    def __init__(self, styles: Mapping[nn.Module, str], mixers: Sequence[HostedAttention]) -> None:
        super().__init__()
        self._styles = dict(styles)
        self._mixers = [*mixers] if "colwise" in styles.values() else []

    def can_split(self, ranks: int) -> bool:
        counts = [n for mixer in self._mixers for n in (mixer.call.heads, mixer.call.kv_heads)]
        for module, style in self._styles.items():
            if isinstance(module, HostedLinear):
                counts.append(module.out_features if style in _BY_OUTPUTS else module.in_features)
        return not any(count % ranks for count in counts)

    def split(self, tp: Group) -> None:
        for module, style in self._styles.items():
            if not isinstance(module, HostedLinear):
                for leaf, parameter in [*module.named_parameters()]:
                    shrink(module, leaf, tp.everywhere(len(parameter)))
            elif style in _BY_OUTPUTS:
                module.split_outputs(tp, tp.cut(module.out_features))
                module.gathers_outputs = style != "colwise"
            else:
                module.split_inputs(tp)
                module.splits_inputs = style != "rowwise"
        for mixer in self._mixers:
            mixer.cached_shapes = ((mixer.call.kv_heads // tp.size, mixer.call.dim),) * 2


def follow_plan(
    trunk: nn.Module, plan: Mapping[str, str], mixers: Mapping[nn.Module, list[HostedAttention]]
) -> None:
    """Gives a `ShardedProjections` to each module that the plan covers. The others stay whole.

    A parameter that the plan leaves out might lie between two shards, and get half its gradient.
    """
    planned: dict[nn.Module, dict[nn.Module, str]] = defaultdict(dict)
    for path, module in trunk.named_modules():
        style = plan.get(re.sub(r"(?<=\.)\d+(?=\.)", "*", path))
        is_linear = isinstance(module, HostedLinear)
        if style in ((*_BY_OUTPUTS, *_BY_INPUTS) if is_linear else (_REPLICATED,)):
            assert style is not None
            planned[trunk.get_submodule(path.rpartition(".")[0])][module] = style
    for parent, styles in planned.items():
        covered = {each for module in styles for each in module.parameters(recurse=False)}
        kinds = {*styles.values()}
        is_closed = {"colwise", "rowwise"} <= kinds and covered == {*parent.parameters()}
        if is_closed or not kinds & {"colwise", "rowwise", _REPLICATED}:
            parent.add_module("sharding", ShardedProjections(styles, mixers.get(parent, ())))
