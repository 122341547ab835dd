"""Stand-ins for the layers of `transformers`, with the same names and calls.

Products and attention take the placement's dtype. The model's own code between them computes in
that dtype too on a GPU, and in fp32 on a CPU.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from copy import copy
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.func import functional_call
from torch.overrides import TorchFunctionMode

from areno.internal import ExpertBank, IntegerMatrix, Matrix, kernels_for, using_products
from areno.plugin import Cache, Forest, Linear, Mixer, RMSNorm, attend
from areno_models_transformers.invariance import OurKernels
from areno_models_transformers.trace import AttentionCall


@dataclass(frozen=True)
class Pass:
    """A `Pass` holds what the layers need, and `transformers` would not hand on to them."""

    forest: Forest
    cache: Cache | None
    dtype: torch.dtype
    recompute: bool = False
    offload: bool = False
    own_dtype: torch.dtype = torch.float32  # of the activations that the model's own code gets
    is_exact: bool = False  # products then round nothing, whatever the matrices' dtype

    @contextmanager
    def entered(self) -> Iterator[None]:
        is_outermost = CURRENT.get(None) is not self  # a recomputed layer runs outside the trunk
        can_be_invariant = kernels_for(self.forest.tokens.device.type).is_batch_invariant
        kernels = OurKernels() if is_outermost and can_be_invariant else nullcontext()
        before = CURRENT.set(self)
        try:
            with using_products(self.forest.products), kernels:
                yield
        finally:
            CURRENT.reset(before)


CURRENT: ContextVar[Pass] = ContextVar("current_pass")


def unrounded(matrix: Matrix) -> Matrix:
    """Returns `matrix` for products with fp32 activations, which it leaves as they are."""
    if isinstance(matrix, Tensor):
        return matrix.detach().float()
    if matrix.device.type != "cpu" or isinstance(matrix, IntegerMatrix):
        return matrix.dequantized().float()
    vars(same := copy(matrix)).update(rounds_inputs=False, rounds_outputs=False)
    return same


class HostedLinear(Linear):
    gathers_outputs = splits_inputs = False  # tensor parallelism may set these

    def __init__(self, original: Any, is_transposed: bool) -> None:
        self.out_features, self.in_features = original.weight.shape[:: -1 if is_transposed else 1]
        super().__init__(self.in_features, self.out_features, bias=original.bias is not None)
        self.is_transposed = is_transposed

    def forward(self, x: Tensor) -> Tensor:
        current = CURRENT.get()
        rows = x.reshape(-1, x.shape[-1]).to(current.dtype)
        if self.splits_inputs:
            rows = self.cuts["weight"][0].of(self.tp.fan_out(rows))
        y = super().forward(rows)
        if self.gathers_outputs:
            (own,) = self.cuts["weight"]
            y = self.tp.fan_in(F.pad(y, (own.start, own.whole - own.start - own.size)))
        return y.view(*x.shape[:-1], y.shape[1]).to(current.own_dtype)


class _Replay(TorchFunctionMode):
    """Inside a `_Replay`, a router's top-k gives the tokens at `places` the `experts` instead."""

    def __init__(self, count: int, places: Tensor, experts: Tensor) -> None:
        super().__init__()
        self._count, self._places, self._experts = count, places, experts

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        is_choice = func in (torch.topk, Tensor.topk) and args[0].shape[1:] == (self._count,)
        if not is_choice or result.indices.shape[1] != self._experts.shape[1]:
            return result
        chosen = result.indices.index_copy(0, self._places, self._experts)
        return type(result)((args[0].gather(1, chosen), chosen))


class HostedExperts(Mixer, ExpertBank):
    """The model's own router chooses. As `Experts` is, this is a `Mixer` only to cache routes."""

    can_replay = shares_tokens = True
    cached_dtype = torch.float32

    def __init__(self, original: Any, top_k: int, router: nn.Module | None) -> None:
        self.is_transposed = original.is_transposed
        count, size, inner = (
            original.down_proj.mT if self.is_transposed else original.down_proj
        ).shape
        gate = original._apply_gate if original.has_gate else original.act_fn
        super().__init__(
            count, size, inner, lambda x: gate(x), original.has_gate, original.has_bias
        )
        self.num_experts, self.top_k, self.cached_shapes = count, top_k, ((top_k,),)
        # A router may score more experts than have weights, and the load of those is not counted.
        matrices = (p for p in router.parameters() if p.ndim == 2) if router else ()
        self.reports_routing = any(count in matrix.shape for matrix in matrices)
        self._logits: list[Tensor] = []
        # A router that is balanced by a bias, as DeepSeek-V3's is, scores with a sigmoid.
        self._is_sigmoid = hasattr(router, "e_score_correction_bias")
        if router is not None:
            router.register_forward_hook(self._note_logits)

    def _note_logits(self, router: nn.Module, inputs: Any, outputs: Any) -> None:
        every = outputs if isinstance(outputs, tuple) else [outputs]
        self._logits = [x for x in every if x.shape[-1] == self.count and x.is_floating_point()][:1]

    def replaying(self, block: Callable[..., Any], *inputs: Any, **named: Any) -> Any:
        """Runs the `block` that holds the router, with the routes that the sampler took."""
        if not (routes := CURRENT.get().forest.routes):
            return block(*inputs, **named)
        with _Replay(self.count, routes[0], routes[1][:, self.columns]):
            return block(*inputs, **named)

    def forward(self, *inputs: Tensor, **named: Tensor) -> Tensor:  # type: ignore[override]
        (x, chosen, weights), current = (*inputs, *named.values()), CURRENT.get()
        if current.cache is not None:
            current.cache.write(self, current.forest, chosen.float())
        if current.forest.routing is not None and self.reports_routing:
            logits = self._logits.pop().view(-1, self.count).float()
            scores = logits.sigmoid() if self._is_sigmoid else logits.softmax(1)
            current.forest.note_routing(self, scores, chosen)
        return self.mix(x.to(current.dtype), chosen.long(), weights.float()).to(current.own_dtype)

    def matrix(self, name: str) -> Matrix:
        return unrounded(getattr(self, name)) if CURRENT.get().is_exact else getattr(self, name)


class HostedAttention(Mixer):
    shares_tokens = True
    can_replay = True

    def __init__(self, call: AttentionCall) -> None:
        super().__init__()
        self.call, self.window = call, call.window
        self.cached_shapes = ((call.kv_heads, call.dim),) * 2

    def can_split(self, ranks: int) -> bool:
        return True  # it follows its projections

    def mix(self, q: Tensor, k: Tensor, v: Tensor, whole_images: bool, **options: Any) -> Tensor:
        """Takes [1, heads, tokens, dim] and returns [1, tokens, heads, dim]."""
        current, value_dim = CURRENT.get(), v.shape[3]
        scale = options.get("scaling") or q.shape[3] ** -0.5
        q, k, v = (self._by_token(x).to(current.dtype) for x in (q, k, v))
        if current.cache is not None:
            k, v = current.cache.write(self, current.forest, k, v)
        extras = {"cap": options.get("softcap"), "sinks": options.get("s_aux")}
        mixed = attend(q, k, v, current.forest, scale, self.window, whole_images, **extras)
        return mixed[None, :, :, :value_dim].to(current.own_dtype)

    def _by_token(self, x: Tensor) -> Tensor:
        x, missing = x[0].transpose(0, 1), self.call.dim - x.shape[3]
        return F.pad(x, (0, missing)) if missing else x  # the op needs values as wide as the keys


class HostedNorm(RMSNorm):
    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.reshape(-1, x.shape[-1])).view(x.shape)


@torch.no_grad()
def same_norm(original: nn.Module) -> HostedNorm | None:
    """Returns our norm if `original` is an RMS norm that computes the same, as one kernel."""
    eps, own = (
        getattr(original, "variance_epsilon", getattr(original, "eps", None)),
        original.state_dict(),
    )
    is_norm = type(original).__name__.endswith("RMSNorm") and isinstance(eps, float)
    if not is_norm or [*own] != ["weight"] or own["weight"].ndim != 1:
        return None
    assert eps is not None
    if len(inspect.signature(original.forward).parameters) != 1:
        return None
    steps = torch.arange(len(own["weight"]), device="cpu")
    x, weight = (steps.sin() + 1) * eps**0.5, steps.cos()
    theirs = functional_call(original, {"weight": weight}, x[None, None])[0, 0]
    for offset in (0, 1):
        if torch.allclose(theirs, F.rms_norm(x, x.shape, weight + offset, eps), atol=1e-5):
            return HostedNorm(len(x), eps, offset)
    return None


def widen_inputs(trunk: nn.Module) -> None:
    """Gives fp32 inputs to the modules that keep the code of `transformers` and fp32 weights, such
    as a LayerNorm or a router. A norm's output returns to the dtype of its input."""
    for module in trunk.modules():
        has_weights = any(True for _ in module.parameters(recurse=False))
        is_theirs = type(module).__module__.startswith(("torch.", "transformers."))
        if has_weights and is_theirs and not any(True for _ in module.children()):
            is_norm = "Norm" in type(module).__name__
            vars(module)["forward"] = partial(_in_fp32, module.forward, is_norm)


def _in_fp32(forward: Callable[..., Any], is_norm: bool, *inputs: Any, **options: Any) -> Any:
    wide = (x.float() if torch.is_tensor(x) and x.is_floating_point() else x for x in inputs)
    output = forward(*wide, **options)
    return output.to(inputs[0].dtype) if is_norm and inputs and torch.is_tensor(output) else output


class _Lookup(nn.Embedding):
    look_up: Callable[[Tensor], Tensor]

    def forward(self, input: Tensor) -> Tensor:
        return self.look_up(input.flatten()).view(*input.shape, -1).float()


def reroute_embedding(embedding: nn.Module, look_up: Callable[[Tensor], Tensor]) -> None:
    """Makes the model's embedding take its rows from `look_up`. A subclass goes on scaling them."""
    kind = type(embedding)
    embedding.__class__ = (
        _Lookup if kind is nn.Embedding else type(kind.__name__, (kind, _Lookup), {})
    )
    vars(embedding)["look_up"] = look_up
    del embedding.weight
    embedding.register_buffer(
        "weight", torch.empty(0, device="cpu"), persistent=False
    )  # its dtype is read
