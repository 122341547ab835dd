"""Puts AReno's layers into a model of `transformers`, and runs it on a forest."""

from collections import defaultdict
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.autograd.graph import save_on_cpu

from areno.internal import ExpertBank, Model, matrices_of, merge, recomputed
from areno.plugin import ArenoError, Cache, DecoderConfig, Forest, Group, Linear, linear
from areno_models_transformers.layers import (
    CURRENT,
    HostedAttention,
    HostedExperts,
    HostedLinear,
    Pass,
    reroute_embedding,
    same_norm,
    unrounded,
    widen_inputs,
)
from areno_models_transformers.parallel import ShardedProjections, follow_plan, plan_of
from areno_models_transformers.recurrent import host, is_recurrent
from areno_models_transformers.self_check import check_against_transformers
from areno_models_transformers.skeleton import UNMASKED, attending, instantiate, use_attention
from areno_models_transformers.trace import Trace, fix_rotary_angles
from areno_models_transformers.vision import HostedVision, has_towers

_TRIAL_TOKENS = 8


class HostedModel(Model):
    def __init__(self, config: dict[str, Any], trace: Trace) -> None:
        hf = instantiate(config)
        trunk, embedding, head = map(hf.get_submodule, (trace.trunk, trace.embedding, trace.head))
        is_tied = head.weight is embedding.weight
        if head.weight.shape != embedding.weight.shape or (is_tied and head.bias is not None):
            raise ArenoError("Its head does not match its embeddings.")
        (vocab_size, size), cap = head.weight.shape, trace.logit_cap
        sizes = DecoderConfig(vocab_size, size, 0, trace.context_len, is_tied, logit_cap=cap)
        _swap_layers(hf, trace)
        super().__init__(sizes, hf.get_submodule(trace.layers))
        if head.bias is not None:
            self.head = Linear(sizes.hidden_size, sizes.vocab_size, bias=True)
        self.logit_scale, self._config, self._trace = trace.logit_scale, config, trace
        reroute_embedding(embedding, self.look_up)
        self._host_attention(hf, trunk)
        for module in self.layers.modules():
            vars(module)["is_batch_invariant"] = trace.is_batch_invariant
        self.vision = HostedVision(hf, trace) if has_towers(hf, trace) else None
        self.trunk = trunk
        self._own_dtype = torch.float32
        embedding.register_forward_hook(self._finish_embedding)

    def _host_attention(self, hf: Any, trunk: Any) -> None:
        fix_rotary_angles(trunk)
        use_attention(trunk, UNMASKED)
        by_owner = defaultdict(list)
        for index, layer in enumerate(self.layers):
            own = [
                c
                for c in self._trace.calls
                if f"{c.owner}.".startswith(f"{self._trace.layers}.{index}.")
            ]
            mixers = [*map(HostedAttention, own)]
            layer.add_module("mixers", nn.ModuleList(mixers))
            vars(layer)["forward"] = partial(self._run_layer, layer.forward, mixers)
            for call, mixer in zip(own, mixers, strict=True):
                by_owner[hf.get_submodule(call.owner)].append(mixer)
        follow_plan(trunk, plan_of(trunk.config), by_owner)

    def split(self, tp: Group) -> None:
        if not any(
            isinstance(each, ShardedProjections | ExpertBank) for each in self.layers.modules()
        ):
            raise ArenoError("Its config has no plan for tensor parallelism. Drop --tp-size.")
        super().split(tp)

    def matrices(self) -> list[nn.Parameter]:
        return matrices_of(self)

    @property
    def can_replay(self) -> bool:
        return self._trace.can_replay

    def allocate(self) -> Self:
        constants = [
            (module, name, buffer)
            for module in self.modules()
            for name, buffer in module.named_buffers(recurse=False)
            if not buffer.is_meta
        ]
        self.to_empty(device=self.placement.device)
        for module, name, buffer in constants:
            module.get_buffer(name).copy_(buffer)
        return self

    def verify(self) -> None:
        self.weight_sharding.gather()
        check_against_transformers(self, self._exactly, self._config, self._trace)
        if self.placement.on_gpu:
            self._narrow_activations()
        self.weight_sharding.release()

    @torch.no_grad()
    def _narrow_activations(self) -> None:
        """Gives the model's own code 16-bit activations, unless it then fails or overflows."""
        widen_inputs(self.trunk)
        self._own_dtype = self.placement.activation_dtype
        try:
            works = bool(self(merge([[*range(_TRIAL_TOKENS)]])[0]).isfinite().all())
        except torch.OutOfMemoryError:
            raise
        except RuntimeError:  # its code multiplies the activations by an fp32 matrix of its own
            works = False
        if not works:
            self._own_dtype = torch.float32

    def forward(
        self,
        forest: Forest,
        cache: Cache | None = None,
        *,
        recompute: bool = False,
        offload: bool = False,
    ) -> Tensor:
        placed, dtype = forest.on(self.placement), self.placement.activation_dtype
        return self._run(Pass(placed, cache, dtype, recompute, offload, self._own_dtype))

    def _exactly(self, forest: Forest, cache: Cache | None) -> Tensor:
        """Runs the model in fp32, however its matrices are stored."""
        forest = replace(forest, products=lambda _, x, weight: linear(x, unrounded(weight)))
        placed = forest.on(replace(self.placement, attn_backend="native"))  # flash has no fp32
        return self._run(Pass(placed, cache, torch.float32, is_exact=True))

    def _run(self, current: Pass) -> Tensor:
        ids, positions = current.forest.tokens[None], current.forest.positions[None]
        with current.entered():
            hidden = self.trunk(input_ids=ids, position_ids=positions, use_cache=False)[0]
        return hidden[0].to(current.dtype)

    def _run_layer(
        self, forward: Callable[..., Any], mixers: Any, *inputs: Any, **options: Any
    ) -> Any:
        current, whole_images = CURRENT.get(), bool(getattr(self.vision, "is_bidirectional", False))
        if inputs:  # adding an fp32 table or vector widens the residual stream
            inputs = inputs[0].to(current.own_dtype), *inputs[1:]

        def run(*inputs: Any) -> Any:
            waiting = iter(mixers)

            def attend(_: Any, q: Tensor, k: Tensor, v: Tensor, mask: None, **given: Any) -> Tensor:
                return next(waiting).mix(q, k, v, whole_images, **given)

            with current.entered(), attending(attend):
                return forward(*inputs, **options)

        if not current.recompute:
            return run(*inputs)
        with save_on_cpu() if current.offload else nullcontext():
            return recomputed(run, *inputs)

    def _finish_embedding(self, embedding: nn.Module, inputs: Any, x: Tensor) -> Tensor:
        """Puts in the images' embeddings, and casts to the dtype of the model's own code."""
        if isinstance(self.vision, HostedVision):
            if self.vision.is_encoding:
                return x
            x = self.vision.fill_in(x[0], CURRENT.get().forest)[None]
        return x.to(CURRENT.get().own_dtype)


def _swap_layers(hf: nn.Module, trace: Trace) -> None:
    for path, is_transposed in trace.projections.items():
        hf.set_submodule(path, HostedLinear(hf.get_submodule(path), is_transposed))
    for path, top_k in trace.experts.items():
        beside = dict((block := hf.get_submodule(path.rpartition(".")[0])).named_children())
        router = beside.get("router", beside.get("gate"))
        hf.set_submodule(path, experts := HostedExperts(hf.get_submodule(path), top_k, router))
        vars(block)["forward"] = partial(experts.replaying, block.forward)
    for layer in [*filter(is_recurrent, hf.get_submodule(trace.layers).modules())]:
        with torch.device("meta"):
            host(layer, CURRENT.get)
    trunk = hf.get_submodule(trace.trunk)
    for path, module in [*trunk.named_modules()]:
        if norm := same_norm(module):
            trunk.set_submodule(path, norm)
