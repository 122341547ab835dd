"""Lets a matrix product keep the inputs of a cheap op in place of that op's output.

The cheap op keeps those inputs anyway, so norms and activations then take no memory of their
own: a third of a layer's total, for one more pass over them.
"""

from collections.abc import Callable

from torch import Tensor

Recipe = tuple[Callable[..., Tensor], tuple[Tensor, ...]]


def with_recipe(output: Tensor, rebuild: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    output.__dict__["_recipe"] = rebuild, inputs
    return output


def recipe_of(x: Tensor) -> Recipe:
    """How to get `x` back later. One that was edited in place must be kept as it is."""
    recipe = x.__dict__.get("_recipe") if x._version == 0 else None
    return recipe or (lambda kept: kept, (x,))
