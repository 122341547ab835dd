"""A layer of Mamba-2 (Dao and Gu, 2024), as Nemotron-H has it."""

from typing import Any

import torch
from torch import Tensor, nn

from areno.plugin import (
    Cache,
    CausalConvolution,
    Forest,
    Group,
    Linear,
    Mamba2Scan,
    RMSNorm,
    activate,
    require_silu,
    shrink,
)


class Mamba2(Mamba2Scan):
    is_batch_invariant = True

    def __init__(self, hf: Any) -> None:
        heads, self._groups = hf.mamba_num_heads, hf.n_groups
        super().__init__(heads, hf.ssm_state_size, hf.mamba_head_dim)
        require_silu(hf.mamba_hidden_act)
        inner, state = heads * hf.mamba_head_dim, self._groups * hf.ssm_state_size
        # The fused outputs are the gate, x, B, C and each head's time step.
        self.in_proj = Linear(hf.hidden_size, inner, inner, state, state, heads, bias=hf.use_bias)
        self.conv1d = CausalConvolution((inner, state, state), hf.conv_kernel, hf.use_conv_bias)
        self.dt_bias, self.A_log, self.D = (nn.Parameter(torch.empty(heads)) for _ in range(3))
        self.norm = nn.Module()
        self.norm.weight = nn.Parameter(torch.empty(inner))
        self._group_norm = RMSNorm(inner // self._groups, hf.layer_norm_epsilon, weighted=False)
        self.out_proj = Linear(inner, hf.hidden_size, bias=hf.use_bias)
        self.time_step_limit = [*map(float, hf.time_step_limit)]

    def can_split(self, ranks: int) -> bool:
        return not self._groups % ranks

    def split(self, tp: Group) -> None:
        super().split(tp)
        self.in_proj.split_outputs(tp, *map(tp.cut, self.in_proj.out_sizes))
        heads = tp.cut(len(self.D))
        for leaf in ("dt_bias", "A_log", "D"):
            shrink(self, leaf, heads)
        shrink(self.norm, "weight", tp.cut(self.out_proj.weight.shape[1]))
        self.out_proj.split_inputs(tp)
        self._groups //= tp.size

    def forward(self, x: Tensor, forest: Forest, cache: Cache | None) -> Tensor:
        (inner, *sizes, heads), tokens = self.in_proj.out_sizes, len(x)
        gate, mixed, step = self.in_proj(x).split([inner, sum(sizes), heads], 1)
        parts = activate(self.conv1d(mixed, forest, cache), "silu").split(sizes, 1)
        gated = self.select(self, (*parts, step), forest, cache) * activate(gate, "silu")
        normed = self._group_norm(gated.view(tokens, self._groups, -1)).flatten(1)
        return self.out_proj((normed * self.norm.get_parameter("weight")).to(x.dtype))
