"""Reading a model without a policy loss: scores, and fitting a critic's values."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch

from areno.base.errors import ArenoError
from areno.batch.sequences import Draw, TrainSequence
from areno.learner.learner import Learner
from areno.learner.limits import catching_oom
from areno.learner.metrics import UpdateMetrics
from areno.learner.targets import Targets, column, read
from areno.learner.zero import own_rows
from areno.nn.decoder import Decoder


@torch.inference_mode()
def score(model: Decoder, rows: Sequence[Targets], actor: Learner) -> list[list[float]]:
    """For each row, a list aligned with its tokens, which is 0 away from its readouts."""
    places = {id(row): place for place, row in enumerate(rows)}
    dp = actor.mesh.dp

    def own_share() -> dict[int, list[float]]:
        found: dict[int, list[float]] = {}
        for part in actor.limits.micro_batches(own_rows([r for r in rows if r.indices], dp)):
            with catching_oom(part, len(part) > 1):
                values = read(model, part, math.inf).values.cpu()
            each = values.split([len(row.indices) for row in part])
            found |= {places[id(row)]: own.tolist() for row, own in zip(part, each, strict=True)}
        return found

    with dp.sync_errors():
        found = actor.retry_on_oom(own_share)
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
        replace(Targets.of(row, row.trained_indices(), Draw()), replays=False) for row in sequences
    )
    rows = [row for row in every if row.indices]
    tokens, device = sum(len(row.indices) for row in rows), critic.model.placement.device

    def accumulate() -> UpdateMetrics:
        tally = UpdateMetrics()
        for part in critic.limits.micro_batches(own_rows(rows, critic.mesh.dp), mini_bs):
            with catching_oom(part, len(part) > 1):
                values = critic.forward(part, tally).values
                old = column(part, "values", device, values)
                returns = column(part, "returns", device)
                free = (values - returns).square()
                clipped = (values.clamp(old - clip, old + clip) - returns).square()
                metrics = {"value_mean": values, "value_clip_frac": clipped > free}
                tally.backward(coef * torch.maximum(free, clipped).sum() / tokens, metrics)
        return tally

    with critic.updating():
        with critic.mesh.dp.sync_errors():
            tally = critic.retry_on_oom(accumulate)
        tally.join(critic.mesh.dp)
        return tally.summary() | critic.optimizer.step()
