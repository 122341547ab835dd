"""The tokens whose log-probs a loss reads, and computing just those."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy
import torch
from torch import Tensor

from areno import ops
from areno.base.device import upload
from areno.batch.forest import merge
from areno.batch.sequences import Draw, TrainSequence
from areno.batch.tokens import ids_of, with_route
from areno.nn.decoder import Decoder, recomputed
from areno.ops.ranking import among_largest

# Logits exist for this many (row, token) pairs at a time: 128 MiB.
LOGITS_PER_CHUNK = 1 << 25


@dataclass(frozen=True)
class Targets:
    """Some of one sequence's tokens, in order, each with the distribution to score it under."""

    sequence: TrainSequence
    indices: Sequence[int]
    draws: list[Draw]
    replays: bool = True  # the sampler's routes, which only its own model can take

    @classmethod
    def of(cls, sequence: TrainSequence, indices: Sequence[int], default: Draw) -> "Targets":
        if not (sequence.logprobs or sequence.advantages or sequence.ref_logprobs):
            default = Draw()  # supervised: it was never sampled
        recorded = dict(zip(sequence.response_indices(), sequence.draws, strict=False))
        return cls(sequence, indices, [recorded.get(index, default) for index in indices])

    @cached_property
    def contexts(self) -> list[tuple[list[int], list[int]]]:
        """The tokens to compute, and the places in them whose states predict the readouts."""
        contexts, tokens = [], self._routed() if self.replays else self.sequence.tokens
        for start, end in self.sequence.spans:
            own = self.indices[bisect_right(self.indices, start) : bisect_right(self.indices, end)]
            if own:  # nothing reads the last readout's own state
                contexts.append((tokens[start : own[-1]], [i - start - 1 for i in own]))
        return contexts

    def _routed(self) -> list[int]:
        sequence = self.sequence
        routes: dict[int, bytes] = {}
        if not any(draw.routes for draw in sequence.draws):
            return sequence.tokens
        # Backwards, so that a token keeps the route that it first took.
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
    """A per-token list of the rows, at their readouts. A row without it takes `fallback` or 0."""
    lists = [(getattr(row.sequence, name), row.indices) for row in rows]
    values = [own[index] if own else 0.0 for own, indices in lists for index in indices]
    found = upload(values, device, torch.float32)
    if fallback is None or all(own for own, _ in lists):
        return found
    is_given = upload([bool(own) for own, indices in lists for _ in indices], device)
    return torch.where(is_given, found, fallback.detach())


def sequence_ids(rows: Sequence[Targets], device: torch.device) -> Tensor:
    return upload(torch.repeat_interleave(torch.tensor([len(r.indices) for r in rows])), device)


@dataclass(frozen=True)
class Reading:
    values: Tensor  # [readouts]: log-probs, or the outputs of a scalar head
    entropy: Tensor | None
    computed_tokens: int


def read(
    model: Decoder, rows: Sequence[Targets], recompute_above: float, entropy: bool = False
) -> Reading:
    """Runs the rows as one forest."""
    contexts = [context for row in rows for context in row.contexts]
    forest, paths = merge([tokens for tokens, _ in contexts])
    places = torch.cat([path[own] for (_, own), path in zip(contexts, paths, strict=True)])
    device = model.placement.device
    hidden = model(forest, recompute=len(forest) > recompute_above)
    hidden = hidden.index_select(0, upload(places, device))
    if model.score is not None:
        return Reading(model.score(hidden.float())[:, 0], None, len(forest))
    targets = upload(ids_of([row.sequence.tokens[i] for row in rows for i in row.indices]), device)
    draws = [draw for row in rows for draw in row.draws]

    is_whole = model.tp.size == 1 and all(draw.kept is None for draw in draws)
    if is_whole and ops.head_logprobs.kernel_for(hidden):
        settings = model.config.logit_cap, _temperatures(draws, device), targets
        logprobs, entropies = ops.head_logprobs(hidden, model.head_weight, *settings)
        return Reading(logprobs, entropies if entropy else None, len(forest))
    # Only the last chunk's logits wait for the backward pass; the others are computed again.
    # The chunks are counted from the end, so that the one kept is a full one.
    size = max(1, LOGITS_PER_CHUNK // model.config.vocab_size)
    chunks = []
    for end in reversed(range(len(draws), 0, -size)):
        part = slice(max(0, end - size), end)
        inputs = model, hidden[part], targets[part], draws[part], entropy
        keep = end == len(draws) or not torch.is_grad_enabled()
        chunks.append(_score(*inputs) if keep else recomputed(_score, *inputs))
    scores = torch.cat(chunks, dim=1)
    return Reading(scores[0], scores[1] if entropy else None, len(forest))


def _temperatures(draws: Sequence[Draw], device: torch.device) -> Tensor:
    return upload([draw.temperature for draw in draws], device, torch.float32)


def _score(
    model: Decoder, hidden: Tensor, targets: Tensor, draws: Sequence[Draw], entropy: bool
) -> Tensor:
    """[1, rows] log-probs, with a second line for the entropies if they are wanted."""
    logits = model.logits(hidden)
    if any(draw.kept is not None for draw in draws):
        logits = logits.masked_fill(
            model.vocabulary.of(_dropped(model.whole_logits(logits), targets, draws)), -torch.inf
        )
    temperature = _temperatures(draws, logits.device)
    if model.tp.size > 1:
        return _across_ranks(model, logits / temperature[:, None], targets)[: 1 + entropy]
    lines = [ops.token_logprobs(logits, temperature, targets)]
    if entropy:
        lines.append(ops.entropy(logits, temperature))
    return torch.stack(lines)


def _across_ranks(model: Decoder, logits: Tensor, targets: Tensor) -> Tensor:
    """[2, rows] log-probs and entropies, from three sums a row. No rank sees another's logits."""
    own = model.vocabulary
    top = model.tp.stack(logits.detach().amax(1)).amax(0)
    # The floor makes a dropped token's 0 * -inf a plain 0.
    shifted = (logits - top[:, None]).clamp(min=-1e4)
    columns = (targets - own.start).clamp(0, own.size - 1)
    target = shifted.gather(1, columns[:, None])[:, 0] * (columns + own.start == targets)
    weights = shifted.exp()
    sums = torch.stack([target, weights.sum(1), torch.linalg.vecdot(weights, shifted)])
    target, total, moment = model.tp.fan_in(sums)
    return torch.stack([target - total.log(), total.log() - moment / total])


def _dropped(logits: Tensor, targets: Tensor, draws: Sequence[Draw]) -> Tensor:
    """[rows, vocab]: the tokens that the sampler could not have picked."""
    device, vocab = logits.device, logits.shape[1]
    dropped = upload([draw.kept is not None for draw in draws], device)[:, None].repeat(1, vocab)
    listed = []  # places in the flat mask
    for row, draw in enumerate(draws):
        if isinstance(kept := draw.kept, bytes):
            bits = numpy.unpackbits(numpy.frombuffer(kept, numpy.uint8), count=vocab)
            dropped[row] = upload(bits == 0, device)
        elif isinstance(kept, int):
            dropped[row] = ~among_largest(logits[row], kept)
        elif kept:
            listed += [row * vocab + token for token in kept]
    dropped.view(-1).index_fill_(0, upload(listed, device, torch.int64), False)
    # After an update the top tokens may have changed, but the sampled one was surely kept.
    return dropped.scatter_(1, targets[:, None], False)
