"""Compares a loaded model with an untouched one of `transformers`, on a few tokens.

Both compute in fp32. The untouched one borrows the loaded weights a layer at a time, so the check
needs the memory of one more layer, and covers quantized and sharded models as they are.
"""

import random
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from areno.internal import Model, PrefixCache, merge
from areno.plugin import ArenoError, Cache, Forest
from areno_models_transformers.layers import reroute_embedding
from areno_models_transformers.skeleton import (
    assign,
    hollow_out,
    instantiate,
    stored_leaves,
    use_attention,
)
from areno_models_transformers.trace import Trace

Run = Callable[[Forest, Cache | None], Tensor]
_TOLERANCE = 1e-3
_LOGITS, _LENGTH, _SHARED = 1024, 6, 3
# Rounding may send a token to another expert in one trial. A real fault shows in all.
_TRIALS = 3


@torch.no_grad()
def check_against_transformers(
    model: Model, run: Run, config: dict[str, Any], trace: Trace
) -> None:
    weight, bias = _first_rows_of_head(model)
    theirs = _borrowing(model, config, trace, weight, bias)
    for seed in range(_TRIALS):
        draw = partial(random.Random(seed).choices, range(len(weight) // 2, len(weight)))
        first = draw(k=_LENGTH)
        rows = [first, first[:_SHARED] + draw(k=_LENGTH - _SHARED), draw(k=_LENGTH)]
        try:
            expected = theirs(
                input_ids=torch.tensor(rows).to(weight.device), use_cache=False
            ).logits
            hidden = _our_passes(run, rows)
        except (RuntimeError, TypeError, ValueError, AttributeError, IndexError) as error:
            if isinstance(error, torch.OutOfMemoryError):
                raise
            raise ArenoError(f"The transformers fallback cannot run it: {error}") from error
        wanted = expected[0], expected[1], expected[2], expected[0, -1:]
        errors = {
            name: _error(model.finish_logits(F.linear(model.scaled(own), weight), bias), right)
            for (name, own), right in zip(hidden.items(), wanted, strict=True)
        }
        if all(error < _TOLERANCE for error in errors.values()):
            return
    wrong = ", and ".join(f"{name} by {e:.1%}" for name, e in errors.items() if not e < _TOLERANCE)
    raise ArenoError(
        f"The transformers fallback would be wrong: its logits differ from those of transformers "
        f"for {wrong}. The model may mix tokens outside attention, or count positions in its own "
        "way. It needs a plugin."
    )


def _our_passes(run: Run, rows: list[list[int]]) -> dict[str, Tensor]:
    forest, paths = merge(rows)
    hidden = run(forest, None)
    names = "a sequence", "one that shares its prefix", "one beside them"
    found = {name: hidden[path.to(hidden.device)] for name, path in zip(names, paths, strict=True)}
    run(merge([rows[0][:-1]])[0], past := PrefixCache({}, is_continued=True))
    last = merge(rows[:1])[0].after(_LENGTH - 1)
    return found | {"a cached step": run(last, PrefixCache(past.results))}


def _error(ours: Tensor, theirs: Tensor) -> float:
    """Returns the worst token's error, as a share of how much its logits vary."""
    spread = (theirs - theirs.mean(1, keepdim=True)).norm(dim=1).clamp(min=1e-12)
    return float(((ours - theirs).norm(dim=1) / spread).max())


def _first_rows_of_head(model: Model) -> tuple[Tensor, Tensor | None]:
    def from_first_rank(own: Tensor) -> Tensor:
        count = min(_LOGITS, model.config.vocab_size // model.tp.size)
        return model.tp.sum_(own[:count].float() * (not model.tp.rank))

    bias = model.head.bias if model.head else None
    return from_first_rank(model.head_weight), None if bias is None else from_first_rank(bias)


def _borrowing(
    model: Model, config: dict[str, Any], trace: Trace, weight: Tensor, bias: Tensor | None
) -> Any:
    theirs = instantiate(config)
    hollow_out(theirs, weight.device)
    reroute_embedding(theirs.get_submodule(trace.embedding), model.look_up)
    vars(theirs.get_submodule(trace.head))["forward"] = partial(F.linear, weight=weight, bias=bias)
    trunk, layers = theirs.get_submodule(trace.trunk), theirs.get_submodule(trace.layers)
    use_attention(trunk, "eager")
    ours = {
        module: model.get_submodule(path)
        for path, module in trunk.named_modules(prefix="trunk")
        if stored_leaves(module)
    }

    def borrow(*modules: nn.Module) -> None:
        for module in modules:
            for leaf in stored_leaves(module):
                assign(module, leaf, _whole(model, ours[module], leaf))

    borrow(*(module for module in ours if module not in {*layers.modules()}))
    for layer in layers.children():
        layer.register_forward_pre_hook(lambda own, _: borrow(*own.modules()))
        layer.register_forward_hook(lambda own, *_: hollow_out(own, weight.device))
    return theirs


def _whole(model: Model, owner: nn.Module, leaf: str) -> Tensor:
    """Returns one of our tensors as `transformers` keeps it."""
    stored, cuts = getattr(owner, leaf), vars(owner).get("cuts", {}).get(leaf, [None])
    own = stored.detach() if isinstance(stored, Tensor) else stored.dequantized()
    whole = model.tp.joined(own.float() if own.is_floating_point() else own, cuts[0])
    return whole.mT if getattr(owner, "is_transposed", False) and "bias" not in leaf else whole
