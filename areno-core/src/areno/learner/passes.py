"""The forward passes of an update or a score, which compute each token once.

A prefix that several micro-batches share has a pass of its own, and its backward pass follows
theirs. A token from the rollout reads its matmul outputs from the activation cache.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from areno.batch.forest import merge
from areno.distributed.launcher import parallel_part
from areno.hardware.device import upload
from areno.learner import microbatch
from areno.learner.balance import ExpertLoad
from areno.learner.forward import outputs_at
from areno.learner.limits import SEGMENT_TOKENS, MicroBatchLimits, catching_oom
from areno.learner.loss import LossBatch
from areno.learner.targets import Targets
from areno.nn.activation_cache import NOWHERE, ActivationCache
from areno.nn.cache import PrefixCache, mixers
from areno.nn.model import Model

# One row in this many is computed afresh, to check the activation cache and the sampler.
_CHECKED_EVERY = 64
# Reuse repays that check only if it spares this many times the check's tokens.
_LEAST_RETURN = 1.5


class SharedPrefix:
    """A `SharedPrefix` holds a prefix's outputs as leaves, in which later passes' gradients sum."""

    def __init__(
        self, by_token: Sequence[Tensor], cache: PrefixCache, above: Sequence[int]
    ) -> None:
        self.lengths = [*above, len(by_token[0]) - sum(above)]  # of the passes that made it
        self._outputs: list[tuple[Tensor, Tensor]] = []
        self.by_token = [*map(self._leaf, by_token)]
        self.states = {mixer: [*map(self._leaf, own)] for mixer, own in cache.results.items()}

    def backward(self, model: Model) -> None:
        """Passes the summed gradients back through the prefix."""
        summed = [(output, leaf.grad) for output, leaf in self._outputs if leaf.grad is not None]
        self._outputs, self.states = [], {}
        if summed:
            outputs, grads = zip(*summed, strict=True)
            with model.weight_sharding.backward_pass():
                torch.autograd.backward(outputs, [*map(Tensor.type_as, grads, outputs)])

    def _leaf(self, output: Tensor) -> Tensor:
        if not output.requires_grad:
            return output
        leaf = output.detach().requires_grad_()
        leaf.grad_dtype = torch.promote_types(leaf.dtype, torch.float32)
        self._outputs.append((output, leaf))
        return leaf


@dataclass
class Passes:
    model: Model
    limits: MicroBatchLimits
    load: ExpertLoad | None = None
    balancing_loss: Tensor | float = 0.0  # the latest micro-batch's part
    computed_tokens: int = 0
    reused_tokens: int = 0  # those of `computed_tokens` read from the activation cache
    _activations: ActivationCache | None = None

    def check_and_reuse(
        self, activations: ActivationCache, rows: Sequence[Targets]
    ) -> LossBatch | None:
        """Lets later passes read `activations`, if a fresh pass over some `rows` has the same bits.

        Returns the outputs of that pass, or None if too little is cached to repay it.
        """
        found = [
            {place for tokens, _ in row.contexts for place in activations.rows_of(tokens)}
            - {NOWHERE}
            for row in (rows if activations.capacity else ())
        ]
        candidates = [
            row for row, own in zip(rows, found, strict=False) if own and row.sequence.logprobs
        ]
        sample = candidates[::_CHECKED_EVERY]
        cost = sum(len(tokens) for row in sample for tokens, _ in row.contexts)
        if not sample or len(set().union(*found)) < _LEAST_RETURN * cost:
            return None
        sequences = [tokens for row in sample for tokens, _ in row.contexts]
        forest, paths = merge(sequences)
        with torch.no_grad():
            with activations.checker(_cache_rows(activations, sequences, paths)) as products:
                hidden = self.model(replace(forest, products=products))
            self._activations = activations if activations.capacity else None
            return outputs_at(self.model, sample, _at_targets(sample, hidden, paths), False)

    def micro_batches(
        self, rows: Sequence[Targets], max_rows: int | None = None, unit_rows: int = 1
    ) -> Iterator[tuple[list[Targets], SharedPrefix | None]]:
        """Yields each micro-batch with the prefix that it continues. The caller must finish a
        micro-batch's backward pass before it takes the next."""
        units = [rows[start : start + unit_rows] for start in range(0, len(rows), unit_rows)]
        contexts = [[tokens for row in unit for tokens, _ in row.contexts] for unit in units]

        def walk(
            parts: Sequence[microbatch.Part], above: SharedPrefix | None
        ) -> Iterator[tuple[list[Targets], SharedPrefix | None]]:
            for part in parts:
                if not isinstance(part, microbatch.Trunk):
                    yield [row for index in part for row in units[index]], above
                    continue
                # The prefix's activations stay in memory beside those of each micro-batch.
                held = len(merge(contexts[part.longest_unit])[0])
                with catching_oom(units[part.longest_unit], is_divisible=False):
                    cache = PrefixCache(above.states if above else {}, is_continued=True)
                    by_token, _ = self._hidden([part.tokens], above, cache, held)
                    prefix = SharedPrefix(by_token, cache, above.lengths if above else ())
                yield from walk(part.parts, prefix)
                with catching_oom(units[part.longest_unit], is_divisible=False):
                    prefix.backward(self.model)

        limits = self.limits
        longest = limits.longest_trunk, limits.longest_pass
        max_units = max_rows and -(-max_rows // unit_rows)
        return walk(microbatch.split(contexts, limits.budget, max_units, *longest), None)

    def forward(
        self, rows: Sequence[Targets], prefix: SharedPrefix | None = None, entropy: bool = False
    ) -> LossBatch:
        """Runs the rows as one forest, and returns the outputs beside the rows' own numbers."""
        return outputs_at(self.model, rows, self.hidden_at(rows, prefix), entropy)

    def hidden_at(self, rows: Sequence[Targets], prefix: SharedPrefix | None) -> Tensor:
        """Returns the hidden states at the rows' targets, and counts the experts chosen there."""
        sequences = [tokens for row in rows for tokens, _ in row.contexts]
        cache = PrefixCache(prefix.states) if prefix else None
        by_token, paths = self._hidden(sequences, prefix, cache)
        hidden, *routing = (_at_targets(rows, each, paths) for each in by_token)
        if self.load:
            self.balancing_loss = self.load.count(*routing)
        return hidden

    def _hidden(
        self,
        sequences: Sequence[list[int]],
        prefix: SharedPrefix | None,
        cache: PrefixCache | None,
        held_tokens: int = 0,
    ) -> tuple[list[Tensor], list[Tensor]]:
        """Returns the merged `sequences`' hidden states, followed by any `ExpertLoad.columns`, and
        each sequence's indices into them."""
        whole, paths = merge(sequences)
        start = len(prefix.by_token[0]) if prefix else 0
        forest = replace(whole.after(start), routing={} if self.load else None)
        self.computed_tokens += len(forest)
        reused = 0
        if self._activations:
            cache_rows = _cache_rows(self._activations, sequences, paths)[start:]
            forest = replace(forest, products=self._activations.reader(cache_rows))
            reused = int((cache_rows != NOWHERE).sum())
        self.reused_tokens += reused
        held = max(held_tokens, len(whole))
        if self.model.placement.widens and any(each.is_recurrent for each in mixers(self.model)):
            held = max(held, SEGMENT_TOKENS * len(whole.parents))  # the C++ scan saves their states
        recompute = self.limits.recomputes(held, reused == len(forest)) and torch.is_grad_enabled()
        offload = held > self.limits.offload_above
        model, cp, own = self.model, self.model.cp, forest
        if cp.size > 1:
            earlier = prefix.lengths if prefix else ()
            own = parallel_part("context")(forest, cp, earlier, model.placement)
        with model.weight_sharding.forward_pass():
            hidden = model(own, cache, recompute=recompute, offload=offload)
        by_token = [cp.join_stretches(hidden, len(forest), is_partial=True)]
        if self.load and forest.routing:
            columns = self.load.columns(forest.routing)
            by_token.append(cp.join_stretches(columns, len(forest), is_partial=False))
        if prefix:
            by_token = [torch.cat(pair) for pair in zip(prefix.by_token, by_token, strict=True)]
        return by_token, paths


def _at_targets(rows: Sequence[Targets], by_token: Tensor, paths: Sequence[Tensor]) -> Tensor:
    wanted = (own for row in rows for _, own in row.contexts)
    places = torch.cat([path[own] for own, path in zip(wanted, paths, strict=True)])
    return by_token.index_select(0, upload(places, by_token.device))


def _cache_rows(
    activations: ActivationCache, sequences: Sequence[list[int]], paths: Sequence[Tensor]
) -> Tensor:
    """Returns the cache's row for each token of the forest in which `sequences` have `paths`."""
    rows = torch.empty(1 + max(int(path[-1]) for path in paths), dtype=torch.int64)
    for tokens, path in zip(sequences, paths, strict=True):
        rows[path] = torch.tensor(activations.rows_of(tokens))
    return rows
