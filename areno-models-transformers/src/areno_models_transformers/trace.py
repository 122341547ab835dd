"""Traces how a model is built, by running it on a few tokens with no weights."""

import re
from collections import Counter
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from areno.plugin import ArenoError
from areno_models_transformers.invariance import OurKernels, is_invariant
from areno_models_transformers.recurrent import is_recurrent, without_mixing
from areno_models_transformers.skeleton import (
    MASKED,
    UNMASKED,
    attending,
    hollow_out,
    instantiate,
    path_of,
    use_attention,
)

_TOKENS = 7
_KNOWN_TENSORS = "s_aux", "position_ids"
_SMALL, _HUGE = 1e-2, 1e7  # products that show the logits' scale, and their cap


@dataclass(frozen=True)
class AttentionCall:
    owner: str
    heads: int
    kv_heads: int
    dim: int
    window: int | None


@dataclass(frozen=True)
class Trace:
    """The strings are paths in the model of `transformers`."""

    trunk: str  # the text model, from token ids to hidden states
    layers: str
    embedding: str
    head: str
    projections: dict[str, bool]  # those that ran, and whether each is stored as [in, out]
    experts: dict[str, int]  # how many experts each layer sends a token to
    calls: list[AttentionCall]
    context_len: int
    logit_scale: float
    logit_cap: float | None
    can_replay: bool
    is_batch_invariant: bool


def is_projection(module: nn.Module) -> bool:
    """A subclass that is not called a linear layer, such as a router, does more than project."""
    is_linear = isinstance(module, nn.Linear) and type(module).__name__.endswith("Linear")
    return isinstance(module, Conv1D) or (
        is_linear and {*module.state_dict()} <= {"weight", "bias"}
    )


def is_experts(module: nn.Module) -> bool:
    """Returns whether the module takes tokens, experts and weights, and adds nothing of its own."""
    names = {name.removesuffix("_bias") for name in module.state_dict()}
    is_plain = names in ({"gate_up_proj", "down_proj"}, {"up_proj", "down_proj"})
    return is_plain and not getattr(module, "has_post_expert_norm", False)


def without_matmuls(config: dict[str, Any]) -> Any:
    """Returns a model that runs at once, since its matrix products only make zeros."""
    model = instantiate(config)
    hollow_out(model, torch.device("cpu"))
    for module in model.modules():
        if is_projection(module):
            vars(module)["forward"] = partial(_zeros, len(_as_stored(module)))
        elif is_recurrent(module):
            without_mixing(module)
        elif hasattr(module, "has_gate") and is_experts(module):
            vars(module)["forward"] = lambda *inputs, **named: 0 * [*inputs, *named.values()][0]
    return model


def _as_stored(projection: Any) -> Tensor:
    return projection.weight.T if isinstance(projection, Conv1D) else projection.weight


def _zeros(size: int, x: Tensor) -> Tensor:
    return x.new_zeros(*x.shape[:-1], size)


def no_attention(_: nn.Module, q: Tensor, k: Tensor, v: Tensor, *__: Any, **___: Any) -> Tensor:
    return q.new_zeros(len(q), q.shape[2], q.shape[1], v.shape[3])


@torch.no_grad()
def trace_model(config: dict[str, Any]) -> Trace:
    model = without_matmuls(config)
    text = model.config.get_text_config(decoder=True)
    others = set(getattr(text, "layer_types", None) or ()) & {"linear_attention", "conv", "hybrid"}
    if others and not any(map(is_recurrent, model.modules())):
        raise ArenoError(f"Its {others.pop()} layers mix tokens outside attention.")
    if not (head := model.get_output_embeddings()) or type(head) is not nn.Linear:
        raise ArenoError("Its head is not one matrix.")
    context_len, calls, runs, top_ks = _context_len(text), [], Counter[nn.Module](), {}

    def note_call(
        module: nn.Module, q: Tensor, k: Tensor, v: Tensor, mask: Any, **options: Any
    ) -> Tensor:
        for name in options.keys() - _KNOWN_TENSORS:
            if any(map(torch.is_tensor, tree_leaves(options[name]))):
                raise ArenoError(f"Its attention also takes {name}.")
        if not q.shape[::2] == k.shape[::2] == v.shape[::2] == (1, _TOKENS):
            raise ArenoError("Its attention does not have one query and one key for each token.")
        sizes = q.shape[1], k.shape[1], max(q.shape[3], v.shape[3])
        calls.append(AttentionCall(path_of(model, module), *sizes, _window(mask, context_len)))
        return no_attention(module, q, k, v)

    def note_run(module: nn.Module, inputs: Any, named: Any) -> None:
        runs[module] += 1
        if hasattr(module, "has_gate") and is_experts(module):
            top_ks[path_of(model, module)] = [*inputs, *named.values()][1].shape[-1]

    for module in model.modules():
        module.register_forward_pre_hook(note_run, with_kwargs=True)
    products = torch.tensor([_SMALL, *[_HUGE] * (_TOKENS - 1)])[None, :, None]
    vars(head)["forward"] = lambda _: products.repeat(1, 1, head.out_features)
    use_attention(model, MASKED)
    with attending(note_call):
        logits = model(input_ids=torch.ones(1, _TOKENS, dtype=torch.int64), use_cache=False).logits
    trunk, layers = _trunk_and_layers(model, calls)
    _refuse_other_mixing(model.get_submodule(layers), runs)
    projections = {
        path: isinstance(module, Conv1D)
        for path, module in model.get_submodule(trunk).named_modules(prefix=trunk)
        if is_projection(module) and runs[module]
    }
    paths = trunk, layers, path_of(model, model.get_input_embeddings()), path_of(model, head)
    scale, cap = _scale_and_cap(logits, head.out_features)
    watch = _watch(model.get_submodule(trunk), model.get_submodule(layers))
    abilities = not watch.uses_host, watch.is_invariant and not watch.uses_host
    return Trace(*paths, projections, top_ks, calls, context_len, scale, cap, *abilities)


def _context_len(text: Any) -> int:
    if not (length := getattr(text, "max_position_embeddings", None)):
        length = getattr(text, "max_target_positions", None) or 1 << 15
    rope = getattr(text, "rope_parameters", None) or {}
    for each in (rope, *rope.values()):
        # Beyond this, LongRoPE's angles for a token change as later ones arrive.
        if isinstance(each, dict) and each.get("rope_type") == "longrope":
            length = min(length, each["original_max_position_embeddings"])
    return length


def _window(mask: Any, context_len: int) -> int | None:
    """Returns the mask's sliding window. A few tokens would not show it, so its rule is asked."""
    if not (rule := getattr(mask, "rule", None)):
        raise ArenoError("It makes its own attention mask.")
    keys = torch.arange(min(context_len, 1 << 20))
    queries = keys[[0, 1, len(keys) // 3, len(keys) // 2, -2, -1]]
    seen, back = rule(queries, keys), queries[:, None] - keys
    window = int(seen[-1].sum())
    if not torch.equal(seen, (back >= 0) & (back < window)):
        is_causal = not seen[back < 0].any()
        raise ArenoError(f"Its attention is {'in chunks' if is_causal else 'not causal'}.")
    return window if window < len(keys) else None


def _trunk_and_layers(model: nn.Module, calls: list[AttentionCall]) -> tuple[str, str]:
    if not calls:
        raise ArenoError("It has no attention that can be replaced.")
    stacks = {re.split(r"\.\d+(?:\.|$)", call.owner)[0] for call in calls}
    layers = stacks.pop()
    above = (layers.rsplit(".", depth)[0] for depth in range(1, layers.count(".") + 1))
    trunk = next((p for p in above if isinstance(model.get_submodule(p), PreTrainedModel)), None)
    if stacks or not trunk or not isinstance(model.get_submodule(layers), nn.ModuleList):
        raise ArenoError("Its attention is not in one stack of layers.")
    return trunk, layers


def _refuse_other_mixing(layers: nn.Module, runs: Counter[nn.Module]) -> None:
    hosted = {each for layer in filter(is_recurrent, layers.modules()) for each in layer.children()}
    if any(isinstance(each, nn.Conv1d) and each not in hosted for each in layers.modules()):
        raise ArenoError("Its convolutions mix tokens outside attention.")
    if any(runs[layer] > 1 for layer in layers.children()):
        raise ArenoError("It runs a layer more than once.")


def _scale_and_cap(logits: Tensor, vocab_size: int) -> tuple[float, float | None]:
    if logits.shape != (1, _TOKENS, vocab_size) or not (logits == logits[..., :1]).all():
        raise ArenoError("It treats some tokens' logits differently from the others'.")
    small, huge = logits[0, :2, 0].tolist()
    scale = 1.0 if abs(small / _SMALL - 1) < 1e-5 else small / _SMALL
    return scale, huge if huge < scale * _HUGE / 2 else None


class _Watch(TorchDispatchMode):
    """A `_Watch` notes the calls that a few tokens' results would not give away."""

    uses_host = False  # no graph can hold a read or a write by the host
    counts_tokens = False  # a token's place in the forest is not its position
    is_invariant = True

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        by_value = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & {*op.tags}
        name, result = op.overloadpacket.__name__, op(*args, **(kwargs or {}))
        self.uses_host |= name == "lift_fresh" or (bool(by_value) and name != "index")
        self.counts_tokens |= name == "arange" and len(result) == _TOKENS
        self.is_invariant &= is_invariant(op, args)
        return result


def _watch(trunk: nn.Module, layers: nn.Module) -> _Watch:
    watch, projected = _Watch(), set[nn.Module]()  # type: ignore[no-untyped-call]

    def note_projection(module: nn.Module, inputs: Any) -> None:
        """The activation cache has one row for each token and projection."""
        watch.is_invariant &= module not in projected and inputs[0].shape[:-1].numel() == _TOKENS
        projected.add(module)

    def attend(module: nn.Module, q: Tensor, k: Tensor, v: Tensor, mask: Any, **_: Any) -> Tensor:
        if mask is not None:
            raise ArenoError("It makes its own attention mask.")
        if watch.counts_tokens:
            raise ArenoError("Its layers count positions in their own way.")
        return no_attention(module, q, k, v)

    fix_rotary_angles(trunk)
    use_attention(trunk, UNMASKED)
    for layer in layers.children():
        layer.register_forward_pre_hook(lambda *_: setattr(watch, "counts_tokens", False))
    for module in filter(is_projection, layers.modules()):
        module.register_forward_pre_hook(note_projection)
    ids = torch.ones(1, _TOKENS, dtype=torch.int64)
    with attending(attend), watch, OurKernels(around=_disable_current_modes):
        trunk(input_ids=ids, position_ids=ids, use_cache=False)
    return watch


def fix_rotary_angles(trunk: nn.Module) -> None:
    """Stops RoPE from asking for the longest position, which changes nothing within the context."""
    for module in trunk.modules():
        if vars(module).get("rope_type") in ("dynamic", "longrope"):
            vars(module)["rope_type"] = "default"
