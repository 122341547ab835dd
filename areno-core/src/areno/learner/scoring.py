"""This module scores rows with a model, without gradients. The replicas divide the rows."""

from collections.abc import Sequence

import torch

from areno.learner.learner import Learner
from areno.learner.limits import catching_oom
from areno.learner.passes import Passes
from areno.learner.targets import Targets
from areno.learner.zero import own_rows
from areno.nn.model import Model


@torch.inference_mode()
def score(model: Model, rows: Sequence[Targets], actor: Learner) -> list[list[float]]:
    """Returns a list for each row, with the model's output at each target and 0 elsewhere."""
    places = {id(row): place for place, row in enumerate(rows)}
    dp = actor.mesh.dp

    def own_share() -> dict[int, list[float]]:
        found: dict[int, list[float]] = {}
        passes = Passes(model, actor.limits)
        for part, prefix in passes.micro_batches(own_rows([r for r in rows if r.indices], dp)):
            with catching_oom(part, len(part) > 1):
                batch = passes.forward(part, prefix)
                values = (batch.logprobs if model.score is None else batch.values).cpu()
            each = values.split([len(row.indices) for row in part])
            found |= {places[id(row)]: own.tolist() for row, own in zip(part, each, strict=True)}
        return found

    with dp.sync_errors(), model.residency.in_passes(trains=False):
        found = actor.retry_on_oom(own_share)
    found = {place: own for theirs in dp.objects(found) for place, own in theirs.items()}
    scores = [
        [0.0] * max(len(row.sequence.tokens), max(row.indices, default=0) + 1) for row in rows
    ]
    for row, own in zip(rows, scores, strict=True):
        for index, value in zip(row.indices, found.get(places[id(row)], ()), strict=True):
            own[index] = value
    return scores
