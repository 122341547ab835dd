"""Scores rows with a model, without gradients. The replicas divide the rows."""

from collections.abc import Callable, Sequence
from itertools import islice
from typing import TypeVar

import torch
from torch import Tensor

from areno.batch.sequences import TopTokens
from areno.learner.forward import outputs_at, tempered_chunks
from areno.learner.learner import Learner
from areno.learner.limits import catching_oom
from areno.learner.passes import Passes
from areno.learner.targets import Targets
from areno.learner.zero import own_rows
from areno.nn.model import Model

T = TypeVar("T")


def score(model: Model, rows: Sequence[Targets], actor: Learner) -> list[list[float]]:
    """Returns a list for each row, with the model's output at each target and 0 elsewhere."""

    def outputs(part: Sequence[Targets], hidden: Tensor) -> list[float]:
        batch = outputs_at(model, part, hidden, entropy=False)
        return (batch.logprobs if model.score is None else batch.values).tolist()

    return _at_every_target(model, rows, actor, outputs, 0.0)


def score_top(
    model: Model, rows: Sequence[Targets], actor: Learner, count: int
) -> list[list[TopTokens]]:
    """Returns a list for each row, with the model's `count` likeliest tokens at each target."""

    def outputs(part: Sequence[Targets], hidden: Tensor) -> list[TopTokens]:
        found: list[TopTokens] = []
        draws = [draw for row in part for draw in row.draws]
        for own, temperature in tempered_chunks(model, hidden, draws):
            logits = model.whole_logits(model.logits(hidden[own])) / temperature
            # A teacher may have spare rows in its vocabulary that the actor lacks.
            known = logits.log_softmax(1)[:, : actor.model.config.vocab_size]
            logprobs, ids = known.topk(min(count, known.shape[1]))
            found += zip(ids.tolist(), logprobs.tolist(), strict=True)
        return found

    return _at_every_target(model, rows, actor, outputs, ([], []))


@torch.inference_mode()
def _at_every_target(
    model: Model,
    rows: Sequence[Targets],
    actor: Learner,
    outputs: Callable[[Sequence[Targets], Tensor], list[T]],
    blank: T,
) -> list[list[T]]:
    places = {id(row): place for place, row in enumerate(rows)}
    dp = actor.mesh.dp

    def own_share() -> dict[int, list[T]]:
        found: dict[int, list[T]] = {}
        passes = Passes(model, actor.limits)
        for part, prefix in passes.micro_batches(own_rows([r for r in rows if r.indices], dp)):
            with catching_oom(part, len(part) > 1):
                values = iter(outputs(part, passes.hidden_at(part, prefix)))
            found |= {places[id(row)]: [*islice(values, len(row.indices))] for row in part}
        return found

    with dp.sync_errors(), model.weight_sharding.in_passes(trains=False):
        found = actor.retry_on_oom(own_share)
    found = {place: own for theirs in dp.objects(found) for place, own in theirs.items()}
    scores = [
        [blank] * max(len(row.sequence.tokens), max(row.indices, default=0) + 1) for row in rows
    ]
    for row, own in zip(rows, scores, strict=True):
        for index, value in zip(row.indices, found.get(places[id(row)], ()), strict=True):
            own[index] = value
    return scores
