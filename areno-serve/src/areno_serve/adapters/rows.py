"""Gives each row of a batch its own adapter. `Model.row_adapters` says which, and 0 is none."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from areno.internal import Adapters, Model, Worker, add_low_rank_by_row
from areno.plugin import ArenoError

Rows = Callable[[], Tensor]


def mix_adapters(worker: Worker, roles: Sequence[str]) -> None:
    """Puts the adapters of `roles` on the worker's model at once, numbered from 1."""
    model: Model = worker.model
    sets = [each for name in roles if (each := worker.roles[name].adapters)]
    model.row_adapters = torch.empty(0)

    def rows() -> Tensor:
        assert model.row_adapters is not None
        return model.row_adapters

    paths = {module: path for path, module in model.named_modules()}
    for owner in {owner for each in sets for owner in each.by_owner}:
        own = [Adapters(), *(each.by_owner.get(owner, Adapters()) for each in sets)]
        users = [name for name, each in zip(roles, own[1:], strict=True) if each]
        refusal = (
            f"The {' and the '.join(users)} cannot share a batch: {paths[owner]} is adapted "
            "for all rows at once. Serve it by itself with --ckpt, or train it with other "
            "--lora-target-modules."
        )
        owner.adapters = _OfModule(own, rows, refusal)
    worker.executor.forget_graphs()


class _OfModule(Adapters):
    def __init__(self, each: Sequence[Adapters], rows: Rows, refusal: str) -> None:
        keys = {key for adapters in each for key in adapters}
        by_key = {key: {n: own[key] for n, own in enumerate(each) if key in own} for key in keys}
        super().__init__({key: _OfMatrix(own, rows, refusal) for key, own in by_key.items()})
        self._each, self._rows, self._refusal = [*each], rows, refusal

    def add_to(self, y: Tensor, x: Tensor, out_sizes: tuple[int, ...]) -> Tensor:
        if len(chosen := self._rows()) != len(x):
            raise ArenoError(self._refusal)
        return add_low_rank_by_row(y, x, [each.terms(out_sizes) for each in self._each], chosen)


class _OfMatrix(nn.Module):
    """Few adapters change embeddings, heads or experts, so each is simply applied to every row."""

    def __init__(self, numbered: dict[int, Any], rows: Rows, refusal: str) -> None:
        super().__init__()
        self._numbered, self._rows, self._refusal = numbered, rows, refusal

    def adapt_embeddings(self, x: Tensor, *others: Any) -> Tensor:
        return self._chosen(x, self._rows(), lambda each: each.adapt_embeddings(x, *others))

    def adapt_logits(self, logits: Tensor, *others: Any) -> Tensor:
        return self._chosen(logits, self._rows(), lambda each: each.adapt_logits(logits, *others))

    def add_by_expert(self, y: Tensor, x: Tensor, ends: Tensor, tokens: Tensor) -> Tensor:
        rows = self._rows().index_select(0, tokens)
        return self._chosen(y, rows, lambda each: each.add_by_expert(y, x, ends, tokens))

    def added_to(self, weight: Tensor) -> Tensor:
        raise ArenoError(self._refusal)

    def _chosen(self, plain: Tensor, rows: Tensor, adapted: Callable[[Any], Tensor]) -> Tensor:
        for number, adapter in self._numbered.items():
            plain = torch.where(rows[:, None] == number, adapted(adapter), plain)
        return plain
