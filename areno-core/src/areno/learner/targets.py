"""Targets are the tokens of a row at which a loss or a score reads the model's output."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from areno.batch.sequences import Draw, TrainSequence
from areno.batch.tokens import with_route
from areno.hardware.device import upload


@dataclass(frozen=True)
class Targets:
    """`Targets` selects tokens of a sequence, in order, each with its sampling distribution."""

    sequence: TrainSequence
    indices: Sequence[int]
    draws: list[Draw]
    replays: bool = True  # replay the sampler's expert routes, which suit only its own model

    @classmethod
    def of(cls, sequence: TrainSequence, indices: Sequence[int], replays: bool = True) -> "Targets":
        default = Draw()
        recorded = dict(zip(sequence.response_indices(), sequence.draws, strict=False))
        return cls(sequence, indices, [recorded.get(index, default) for index in indices], replays)

    @cached_property
    def contexts(self) -> list[tuple[list[int], list[int]]]:
        """Returns each context's tokens, and the positions in it that predict the targets."""
        contexts, tokens = [], self._routed() if self.replays else self.sequence.tokens
        for start, end in self.sequence.spans:
            own = self.indices[bisect_right(self.indices, start) : bisect_right(self.indices, end)]
            if own:  # the last target is left out, because nothing reads its hidden state
                contexts.append((tokens[start : own[-1]], [i - start - 1 for i in own]))
        return contexts

    def _routed(self) -> list[int]:
        sequence = self.sequence
        routes: dict[int, bytes] = {}
        if not any(draw.routes for draw in sequence.draws):
            return sequence.tokens
        # The draws are read backwards, so that a token keeps the route that it first took.
        for index, draw in reversed(
            [*zip(sequence.response_indices(), sequence.draws, strict=True)]
        ):
            routes.update(enumerate(draw.routes, index - len(draw.routes)))
        return [
            with_route(t, routes[i]) if i in routes else t for i, t in enumerate(sequence.tokens)
        ]


def column(
    rows: Sequence[Targets], name: str, device: torch.device, fallback: Tensor | None = None
) -> Tensor:
    """Returns the rows' list `name` at their targets. A row without it takes `fallback` or 0."""
    lists = [(getattr(row.sequence, name), row.indices) for row in rows]
    values = [own[index] if own else 0.0 for own, indices in lists for index in indices]
    found = upload(values, device, torch.float32)
    if fallback is None or all(own for own, _ in lists):
        return found
    is_given = upload([bool(own) for own, indices in lists for _ in indices], device)
    return torch.where(is_given, found, fallback.detach())


def sequence_ids(rows: Sequence[Targets], device: torch.device) -> Tensor:
    return upload(torch.repeat_interleave(torch.tensor([len(r.indices) for r in rows])), device)
