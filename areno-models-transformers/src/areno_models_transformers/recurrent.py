"""Hosts the Mamba-2 and short-convolution layers of `transformers`.

Such a layer mixes tokens only in two functions of its module. So its own code runs with those two
names bound to our mixers.
"""

import inspect
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any

from torch import Tensor, nn

from areno.plugin import CausalConvolution, Mamba2Scan, activate

_CONVOLVE, _SCAN = "causal_conv1d_forward", "mamba2_scan_forward"


def is_recurrent(module: nn.Module) -> bool:
    """Returns whether `module` is a layer whose mixing we can take over."""
    code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
    names = code.co_names if code else ()
    is_known = _SCAN in names or type(module).__name__.endswith("ShortConv")
    convolutions = [each for each in module.children() if isinstance(each, nn.Conv1d)]
    are_plain = all(c.groups == len(c.weight) and c.dilation == (1,) for c in convolutions)
    return _CONVOLVE in names and is_known and are_plain


def without_mixing(layer: nn.Module) -> None:
    """Lets a weightless `layer` run, for a trace."""
    _rebind(layer, lambda _, x, *others, **options: x, lambda _, x, *others, **options: x)


def host(layer: Any, current: Callable[[], Any]) -> None:
    """Gives `layer` our mixers. `current` returns the pass, with its forest and its cache."""
    for name, old in [*layer.named_children()]:
        if isinstance(old, nn.Conv1d):
            ours = _Convolution([len(old.weight)], old.kernel_size[0], old.bias is not None)
            layer.add_module(name, ours)
    if hasattr(layer, "A_log"):
        layer.scan = _Scan(layer.num_heads, layer.ssm_state_size, layer.head_dim)

    def convolve(own: nn.Module, x: Tensor, *_: Any, activation: Any = None, **__: Any) -> Tensor:
        y = own(x[0].T, current().forest, current().cache)
        return (activate(y, activation.replace("swish", "silu")) if activation else y).T[None]

    def scan(own: Any, *inputs: Any, **_: Any) -> Tensor:
        rows = [each[0] for each in inputs[:4]]  # x, B, C and the time steps
        return own.scan.select(own, rows, current().forest, current().cache)[None].to(rows[0].dtype)

    _rebind(layer, convolve, scan)


def _rebind(layer: nn.Module, convolve: Callable[..., Tensor], scan: Callable[..., Tensor]) -> None:
    theirs = inspect.unwrap(type(layer).forward)
    names = theirs.__globals__ | {_CONVOLVE: convolve, _SCAN: scan}
    forward = FunctionType(theirs.__code__, names, None, theirs.__defaults__, theirs.__closure__)
    vars(layer)["forward"] = MethodType(forward, layer)


class _Whole:
    """Every rank has all of such a mixer, as it has all of the projections around it."""

    def can_split(self, ranks: int) -> bool:
        return True

    def split(self, tp: Any) -> None:
        pass


class _Convolution(_Whole, CausalConvolution):
    pass


class _Scan(_Whole, Mamba2Scan):
    pass
