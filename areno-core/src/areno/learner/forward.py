"""Log-probs, entropies and values: the model's head, run only at a micro-batch's targets."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy
import torch
from torch import Tensor

from areno import ops
from areno.batch.sequences import Draw
from areno.batch.tokens import ids_of
from areno.distributed.launcher import parallel_part
from areno.hardware.device import upload
from areno.learner.loss import LossBatch
from areno.learner.targets import Targets, column, sequence_ids
from areno.nn.model import Model, recomputed

# Logits exist for this many (row, token) pairs at a time: 128 MiB.
LOGITS_PER_CHUNK = 1 << 25


def outputs_at(model: Model, rows: Sequence[Targets], hidden: Tensor, entropy: bool) -> LossBatch:
    """Returns the outputs for the targets' `hidden` states, beside the rows' own numbers."""
    device = model.placement.device
    optional = {
        name: column(rows, name, device)
        for name in ("ref_logprobs", "returns")
        if all(getattr(row.sequence, name) for row in rows)
    }
    whole = partial(model.cp.join_stretches, count=len(hidden), is_partial=False)
    own = model.cp.stretch(len(hidden)).tolist()
    if model.cp.size > 1:  # each rank runs the head on a stretch of the targets
        hidden = hidden.index_select(0, upload(own, device))
    if model.score is None:
        tokens = ids_of([row.sequence.tokens[i] for row in rows for i in row.indices])
        draws = [draw for row in rows for draw in row.draws]
        if model.cp.size > 1:
            tokens, draws = [tokens[i] for i in own], [draws[i] for i in own]
        found = _logprobs(model, hidden, upload(tokens, device), draws, entropy)
        logprobs, *entropies = map(whole, found)
        if entropy:
            optional["entropy"] = entropies[0]
        if all(row.sequence.top_tokens for row in rows):
            tops, given = zip(
                *(row.sequence.top_tokens[i] for row in rows for i in row.indices), strict=True
            )
            own_ids = upload([tops[i] for i in own], device)
            optional["top_logprobs"] = whole(_logprobs_of(model, hidden, own_ids, draws))
            optional["given_top_logprobs"] = upload(given, device, torch.float32)
    else:
        values = optional["values"] = whole(model.score(hidden.float())[:, 0])
        optional["old_values"] = column(rows, "values", device, fallback=values)
        logprobs = torch.zeros_like(values)
    if any(row.sequence.proximal_logprobs for row in rows):
        optional["proximal_logprobs"] = column(rows, "proximal_logprobs", device, logprobs)
    sampled = column(rows, "logprobs", device, fallback=logprobs)
    advantages, ids = column(rows, "advantages", device), sequence_ids(rows, device)
    return LossBatch(logprobs, sampled, advantages, ids, optional, len(rows))


def _logprobs(
    model: Model, hidden: Tensor, targets: Tensor, draws: Sequence[Draw], entropy: bool
) -> Sequence[Tensor]:
    """Returns the targets' log-probs, followed by their entropies if `entropy` is set."""
    device = hidden.device
    is_whole = model.tp.size == 1 and all(draw.kept is None for draw in draws)
    if is_whole and model.has_plain_head and ops.head_logprobs.kernel_for(hidden):
        settings = model.config.logit_cap, _temperatures(draws, device), targets
        return ops.head_logprobs(model.scaled(hidden), model.head_weight, *settings)[: 1 + entropy]
    # Unless the head is frozen, the last chunk's logits wait for the backward pass, and the others
    # are computed again. The chunks are counted from the end, so that the one kept is a full one.
    is_frozen = model.tp.size == 1 and model.has_plain_head and not model.head_weight.requires_grad
    size = max(1, LOGITS_PER_CHUNK // model.config.vocab_size)
    chunks = []
    for end in reversed(range(len(draws), 0, -size)):
        part = slice(max(0, end - size), end)
        inputs = model, hidden[part], targets[part], draws[part], entropy
        if is_frozen and hidden.requires_grad and torch.is_grad_enabled() and not entropy:
            chunks.append(_score_with_gradient(*inputs[:-1]))
        elif end == len(draws) or not torch.is_grad_enabled():
            chunks.append(_score(*inputs))
        else:
            chunks.append(recomputed(_score, *inputs))
    return torch.cat(chunks, dim=1).unbind()


def tempered_chunks(
    model: Model, hidden: Tensor, draws: Sequence[Draw]
) -> Iterator[tuple[slice, Tensor]]:
    """Yields slices of `hidden` whose logits fit in memory, with their temperatures [rows, 1]."""
    size = max(1, LOGITS_PER_CHUNK // model.config.vocab_size)
    for part in (slice(start, start + size) for start in range(0, len(draws), size)):
        yield part, _temperatures(draws[part], hidden.device)[:, None]


def _logprobs_of(model: Model, hidden: Tensor, ids: Tensor, draws: Sequence[Draw]) -> Tensor:
    """Returns the log-probs of `ids` [rows, k]."""

    def of_chunk(hidden: Tensor, ids: Tensor, temperature: Tensor) -> Tensor:
        logits, own, tp = model.logits(hidden) / temperature, model.vocabulary, model.tp
        top = logits.detach().amax(1, keepdim=True)
        shifted = logits - (tp.stack(top).amax(0) if tp.size > 1 else top)
        columns = (ids - own.start).clamp(0, own.size - 1)
        chosen = shifted.gather(1, columns) * (columns + own.start == ids)
        return tp.fan_in(chosen) - tp.fan_in(shifted.exp().sum(1, keepdim=True)).log()

    chunks = tempered_chunks(model, hidden, draws)
    return torch.cat([recomputed(of_chunk, hidden[part], ids[part], each) for part, each in chunks])


def _temperatures(draws: Sequence[Draw], device: torch.device) -> Tensor:
    return upload([draw.temperature for draw in draws], device, torch.float32)


def _score(
    model: Model, hidden: Tensor, targets: Tensor, draws: Sequence[Draw], entropy: bool
) -> Tensor:
    """Returns log-probs as [1, rows]. With `entropy`, it returns [2, rows], entropies second."""
    logits = model.logits(hidden)
    if any(draw.kept is not None for draw in draws):
        logits = logits.masked_fill(
            model.vocabulary.of(_dropped(model.whole_logits(logits), targets, draws)), -torch.inf
        )
    temperature = _temperatures(draws, logits.device)
    if model.tp.size > 1:
        across_ranks = parallel_part("logprobs")
        return across_ranks(model, logits / temperature[:, None], targets)[: 1 + entropy]
    lines = [ops.token_logprobs(logits, temperature, targets)]
    if entropy:
        lines.append(ops.entropy(logits, temperature))
    return torch.stack(lines)


def _score_with_gradient(
    model: Model, hidden: Tensor, targets: Tensor, draws: Sequence[Draw]
) -> Tensor:
    """As `_score`, but keeps each log-prob's gradient in place of its logits. Under a frozen head,
    the backward pass need only scale that."""
    alone = hidden.detach().requires_grad_()
    logprobs = _score(model, alone, targets, draws, entropy=False)
    (gradient,) = torch.autograd.grad(logprobs.sum(), alone)
    zero_with_that_gradient = ((hidden - hidden.detach()) * gradient).sum(1)
    return logprobs.detach() + zero_with_that_gradient


def _dropped(logits: Tensor, targets: Tensor, draws: Sequence[Draw]) -> Tensor:
    """Returns a [rows, vocab] mask of the tokens that the sampler could not have drawn."""
    device, vocab = logits.device, logits.shape[1]
    dropped = upload([draw.kept is not None for draw in draws], device)[:, None].repeat(1, vocab)
    counts, masks, listed = {}, {}, []  # `listed` holds indices into the flattened mask
    for row, draw in enumerate(draws):
        if isinstance(kept := draw.kept, bytes):
            masks[row] = numpy.unpackbits(numpy.frombuffer(kept, numpy.uint8), count=vocab) == 0
        elif isinstance(kept, int):
            counts[row] = kept
        elif kept:
            listed += [row * vocab + token for token in kept]
    if masks:
        dropped[upload([*masks], device)] = upload(numpy.stack([*masks.values()]), device)
    if counts:
        rows, goals = upload([*counts], device), upload([*counts.values()], device, torch.float32)
        dropped[rows] = ~ops.top_mask(logits.index_select(0, rows), goals)
    dropped.view(-1).index_fill_(0, upload(listed, device, torch.int64), False)
    # After an update the top tokens may have changed, but the sampled one was surely kept.
    return dropped.scatter_(1, targets[:, None], False)
