"""Tensor parallelism: shards a model, and lists the shards that a rank holds."""

from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor, nn

from areno.base.errors import ArenoError
from areno.distributed.group import Cut, Group


class Splittable(nn.Module):
    """A mixer or an MLP that can be sharded for tensor parallelism."""

    def can_split(self, ranks: int) -> bool:
        return ranks == 1

    def split(self, tp: Group) -> None:
        """Shrinks the module, while it is still on the meta device, to this rank's shard."""


def shrink(module: nn.Module, leaf: str, *cuts: Cut) -> None:
    """Shrinks the parameter `leaf` to this rank's shard, given one cut per part fused on dim 0."""
    old = module.get_parameter(leaf)
    shape = list(old.shape)
    shape[cuts[0].dim] = sum(cut.size for cut in cuts)
    setattr(module, leaf, nn.Parameter(old.new_zeros(shape), old.requires_grad))
    vars(module).setdefault("cuts", {})[leaf] = cuts


@dataclass(frozen=True)
class ParameterShard:
    """This rank's share of a parameter, or of one part of a fused one."""

    path: str  # the path of the module that owns the parameter
    leaf: str
    part: int
    parameter: Tensor
    rows: slice
    cut: Cut | None  # None if every rank has the whole parameter and its whole gradient

    def of(self, like_parameter: Tensor) -> Tensor:
        return like_parameter[self.rows]

    @property
    def whole_shape(self) -> list[int]:
        own = [self.rows.stop - self.rows.start, *self.parameter.shape[1:]]
        return [self.cut.whole if self.cut and self.cut.dim == d else n for d, n in enumerate(own)]

    def within(self, held: Tensor, first_row: int) -> tuple[Tensor, list[int]]:
        """Returns this shard's part of `held`, which has the parameter's rows from `first_row` on,
        and where that part starts in the whole tensor."""
        start = max(self.rows.start, first_row)
        offsets = [start - self.rows.start, *[0] * (held.ndim - 1)]
        if self.cut:
            offsets[self.cut.dim] += self.cut.start
        return held[start - first_row : max(start, self.rows.stop) - first_row], offsets


def parameter_shards(model: nn.Module) -> Iterator[ParameterShard]:
    for path, module in model.named_modules():
        stored = [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]
        for leaf, parameter in stored:
            if leaf in module._non_persistent_buffers_set:
                continue
            if not parameter.ndim:
                parameter = parameter.view(1)
            cuts, start = vars(module).get("cuts", {}).get(leaf), 0
            sizes = vars(module).get("out_sizes", [len(parameter)])
            if cuts and len(cuts) > 1:
                sizes = [cut.size for cut in cuts]
            for part, size in enumerate(sizes):
                yield ParameterShard(
                    path, leaf, part, parameter, slice(start, start + size), cuts and cuts[part]
                )
                start += size


def split_layers(layers: nn.ModuleList, tp: Group) -> None:
    # Anything else in a layer, such as a norm, is replicated on every rank.
    parts = [module for module in layers.modules() if isinstance(module, Splittable)]
    if not all(part.can_split(tp.size) for part in parts):
        sizes = (size for size in range(1, 257) if all(part.can_split(size) for part in parts))
        raise ArenoError(
            f"--tp-size {tp.size} does not divide the heads. It can be "
            f"{', '.join(map(str, sizes))}."
        )
    for part in parts:
        part.split(tp)
