"""LoRA adapters. Training never merges them, so the base weights never change and the sampler sees
each update at once."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from areno import ops
from areno.distributed.group import Cut, Group
from areno.nn.weight_sharding import SHARDS, all_rows


class Adapter(nn.Module):
    """An `Adapter` holds tensors that the base model's checkpoint has no name for."""


class LowRank(Adapter):
    """A `LowRank` adds `scale * up @ down` to a matrix, or to each of a stack of experts."""

    is_batch_invariant = True

    def __init__(self, shape: Sequence[int], rank: int, scale: float) -> None:
        super().__init__()
        *experts, out_size, in_size = shape
        self.rank, self.scale = rank, scale
        self.down = nn.Parameter(torch.zeros(*experts, rank, in_size))
        self.up = nn.Parameter(torch.zeros(*experts, out_size, rank))

    def added_to(self, weight: Tensor) -> Tensor:
        return (weight + self.scale * self.up @ self.down).to(self.up.dtype)

    def add_by_expert(self, y: Tensor, x: Tensor, ends: Tensor, tokens: Tensor) -> Tensor:
        """`tokens` says which token each row is for."""
        inner = ops.grouped_linear(x, self.down, ends) * self.scale
        return y + ops.grouped_linear(inner, self.up, ends)

    def adapt_embeddings(self, x: Tensor, tokens: Tensor) -> Tensor:
        return x + ops.linear(self.down.index_select(1, tokens).T * self.scale, self.up)

    def adapt_logits(self, logits: Tensor, x: Tensor, tp: Group, own: Cut) -> Tensor:
        up = tp.fan_out(self.up)[own.start : own.start + own.size]
        return logits + ops.head_logits(ops.linear(x, tp.fan_out(self.down)) * self.scale, up, None)


class TiedLowRank(LowRank):
    """The adapter of a tied head: the embeddings' adapter transposed, sharing its parameters."""

    _embeddings: LowRank

    def __init__(self, embeddings: LowRank, scale: float) -> None:
        Adapter.__init__(self)
        self.rank, self.scale = embeddings.rank, scale
        vars(self)["_embeddings"] = embeddings  # plain assignment would make it a submodule

    @property
    def down(self) -> Tensor:  # type: ignore[override]
        return self._embeddings.up.T.contiguous()

    @property
    def up(self) -> Tensor:  # type: ignore[override]
        return self._embeddings.down.T.contiguous()


class TokenRows(Adapter):
    """`TokenRows` stand in for some tokens' rows of the embeddings, of the head, or of both."""

    slots: Tensor

    def __init__(self, tokens: Sequence[int], rows: Tensor, vocab_size: int) -> None:
        super().__init__()
        self.tokens, self.rows = [*tokens], nn.Parameter(rows)
        slots = torch.full([vocab_size], -1)
        slots[self.tokens] = torch.arange(len(tokens))
        self.register_buffer("slots", slots, persistent=False)

    def added_to(self, weight: Tensor) -> Tensor:
        return weight.index_copy(0, torch.tensor(self.tokens), self.rows.to(weight.dtype))

    def adapt_embeddings(self, x: Tensor, tokens: Tensor) -> Tensor:
        slots = self.slots.index_select(0, tokens)
        return torch.where(slots[:, None] < 0, x, ops.embedding(self.rows, slots.clamp(min=0)))

    def adapt_logits(self, logits: Tensor, x: Tensor, tp: Group, own: Cut) -> Tensor:
        slots = self.slots[own.start : own.start + own.size]
        trained = ops.head_logits(x, tp.fan_out(self.rows), None)
        return torch.where(slots < 0, logits, trained.index_select(1, slots.clamp(min=0)))


class Adapters(nn.ModuleDict):
    """`Adapters` holds one module's adapters. A `Linear`'s are keyed by the first fused part that
    each covers, and any other module's by the name of the matrix."""

    is_batch_invariant = True

    def add_to(self, y: Tensor, x: Tensor, out_sizes: tuple[int, ...]) -> Tensor:
        return ops.add_low_rank(y, x, self.terms(out_sizes))

    def terms(self, out_sizes: tuple[int, ...]) -> list[ops.LowRankTerm]:
        terms = []
        for index, adapter in self.items():
            assert isinstance(adapter, LowRank)
            first = sum(out_sizes[: int(index)])
            terms.append(ops.LowRankTerm(first, adapter.down, adapter.up, adapter.scale))
        return sorted(terms, key=lambda term: term.first)


def active(adapters: Adapters | None, key: str) -> Any:
    """Returns the adapter under `key`, or None if there is none."""
    return adapters[key] if adapters and key in adapters else None


class Original(Adapter):
    """An `Original` puts a trainable copy in a parameter's place, and keeps the base's values."""

    def __init__(self, owner: nn.Module, leaf: str, dtype: torch.dtype) -> None:
        super().__init__()
        self._place, self.aside = (owner, leaf), owner.get_parameter(leaf)
        copy = nn.Parameter(all_rows(self.aside).to(dtype, copy=True))
        vars(copy).update({key: value for key, value in vars(self.aside).items() if key != SHARDS})
        setattr(owner, leaf, copy)

    def swap(self) -> None:
        owner, leaf = self._place
        aside, self.aside = self.aside, owner.get_parameter(leaf)
        setattr(owner, leaf, aside)
