"""Reading a model without a policy loss: scores, and fitting a critic's values."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch

from areno.errors import ArenoError
from areno.learner.learner import Learner, Limits
from areno.learner.readouts import Readouts, column, read
from areno.learner.sharing import own_rows
from areno.learner.tally import Tally
from areno.nn.decoder import Decoder
from areno.parallel.group import Group
from areno.sequences import Draw, TrainSequence


@torch.inference_mode()
def score(model: Decoder, rows: Sequence[Readouts], limits: Limits, dp: Group) -> list[list[float]]:
    """For each row, a list aligned with its tokens, which is 0 away from its readouts."""
    places = {id(row): place for place, row in enumerate(rows)}
    found: dict[int, list[float]] = {}
    for part in limits.micro_batches(own_rows([row for row in rows if row.indices], dp)):
        values = read(model, part, math.inf).values.split([len(row.indices) for row in part])
        found |= {places[id(row)]: own.tolist() for row, own in zip(part, values, strict=True)}
    found = {place: own for theirs in dp.objects(found) for place, own in theirs.items()}
    scores = [
        [0.0] * max(len(row.sequence.tokens), max(row.indices, default=0) + 1) for row in rows
    ]
    for row, own in zip(rows, scores, strict=True):
        for index, value in zip(row.indices, found.get(places[id(row)], ()), strict=True):
            own[index] = value
    return scores


def update_values(
    critic: Learner,
    sequences: Sequence[TrainSequence],
    mini_bs: int | None,
    clip: float,
    coef: float,
) -> dict[str, float]:
    """One update on the token mean of coef * max((V - R)^2, (V clipped to its old value - R)^2)."""
    if not all(sequence.returns for sequence in sequences):
        raise ArenoError("Training a critic needs `returns` on every TrainSequence.")
    every = (
        replace(Readouts.of(row, row.trained_indices(), Draw()), replays=False) for row in sequences
    )
    rows, tally = [row for row in every if row.indices], Tally()
    tokens = sum(len(row.indices) for row in rows)
    with critic.updating():
        for part in critic.limits.micro_batches(own_rows(rows, critic.mesh.dp), mini_bs):
            values = critic.forward(part, tally).values
            old, returns = column(part, "values", fallback=values), column(part, "returns")
            free = (values - returns).square()
            clipped = (values.clamp(old - clip, old + clip) - returns).square()
            metrics = {"value_mean": values, "value_clip_frac": clipped > free}
            tally.backward(coef * torch.maximum(free, clipped).sum() / tokens, metrics)
        tally.join(critic.mesh.dp)
        return tally.summary() | critic.optimizer.step()
