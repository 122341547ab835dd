"""The learner turns rows and a loss into updates of the model's weights."""

import gc
import logging
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import copy
from typing import Any, TypeVar

import torch
from torch import Tensor

from areno.base.errors import ArenoError
from areno.batch.sequences import TrainSequence
from areno.distributed.group import Mesh
from areno.hardware.device import explain_oom
from areno.hardware.gpu_memory import release_memory
from areno.learner.balance import ExpertLoad
from areno.learner.data_pack import data_pack
from areno.learner.limits import MicroBatchLimits, MicroBatchTooLarge, catching_oom
from areno.learner.loss import Loss, declared
from areno.learner.metrics import UpdateMetrics
from areno.learner.optimizer import AdamW, NonFiniteGradient
from areno.learner.passes import Passes
from areno.learner.targets import Targets
from areno.learner.zero import own_rows
from areno.nn.activation_cache import ActivationCache
from areno.nn.experts import routed_layers
from areno.nn.model import Model
from areno.plugins.usercode import user_traceback

LossFn = Callable[..., Any]

T = TypeVar("T")
_LOG = logging.getLogger("areno")


class Learner:
    def __init__(
        self, model: Model, optimizer: AdamW, limits: MicroBatchLimits, is_actor: bool = True
    ) -> None:
        self.model = model
        self._is_actor = is_actor  # only the actor has sampled the rows
        self.optimizer = optimizer
        self.limits = limits
        self.mesh = optimizer.zero.mesh
        self.activation_cache = ActivationCache(model)  # the actor's is filled by its rollouts
        self.router_aux_loss_coef = 0.0
        self._load: ExpertLoad | None = None
        self._outputs: list[tuple[Sequence[Targets], Tensor]] = []  # of the latest update

    def update(
        self, rows: Sequence[TrainSequence], loss_fn: LossFn, mini_bs: int | None
    ) -> dict[str, float]:
        scale_before = copy(self.optimizer.loss_scale)
        try:
            while True:
                with torch.enable_grad():
                    metrics = self.accumulate(rows, loss_fn, mini_bs)
                try:
                    return metrics | self.optimizer.step()
                except NonFiniteGradient:
                    # An fp16 update that overflows starts again at a lower scale, so none is lost.
                    scale = self.optimizer.loss_scale
                    if not (scale and math.isfinite(metrics["loss"]) and scale.lower()):
                        self.optimizer.loss_scale = scale_before  # it was not the cause
                        raise
                    self.optimizer.zero_gradients()
        except BaseException:
            self.optimizer.discard_gradients()  # or half of this update would join the next
            raise
        finally:
            self.activation_cache.clear()

    def first_logprobs(self, rows: Sequence[TrainSequence]) -> dict[int, list[float]]:
        """Returns the log-probs from before the update on `rows`, by the index of each sampled row
        that had no proximal ones."""
        wanted = {id(r): i for i, r in enumerate(rows) if r.logprobs and not r.proximal_logprobs}
        outputs, self._outputs, found = self._outputs, [], {}
        if not (wanted and self._is_actor):
            return {}
        for part, logprobs in outputs:
            values = iter(logprobs.tolist())
            for row in part:
                at = dict(zip(row.indices, values, strict=False))
                if (index := wanted.get(id(row.sequence))) is not None:
                    found[index] = [at.get(i, 0.0) for i in range(len(row.sequence.tokens))]
        return {index: own for each in self.mesh.dp.objects(found) for index, own in each.items()}

    def retry_on_oom(self, work: Callable[[], T]) -> T:
        """Calls `work`, and retries with smaller micro-batches while one runs out of memory."""
        while True:
            try:
                return work()
            except MicroBatchTooLarge as fault:
                is_shared = self.mesh.trains_in_lockstep  # the others cannot start again
                if is_shared or not (smaller := fault.remedy(self.limits)):
                    with explain_oom(fault.advice(self.limits), is_shared):
                        raise torch.OutOfMemoryError from fault
                change = "halving it" if fault.is_divisible else "keeping fewer activations"
                _LOG.warning("A micro-batch of %d tokens did not fit: %s.", fault.tokens, change)
            self.limits = smaller
            self.optimizer.zero_gradients()
            gc.collect()  # the error's frames hold the activations, in a cycle
            release_memory(self.model.placement.device)

    def accumulate(
        self, rows: Sequence[TrainSequence], loss_fn: LossFn, mini_bs: int | None
    ) -> dict[str, float]:
        """Accumulates one update's gradient."""
        dp, has_experts = self.mesh.dp, self._is_actor and routed_layers(self.model)
        self._load = load = ExpertLoad(self.model) if has_experts else None
        if load and self.router_aux_loss_coef:
            with dp.sync_errors(), self.model.weight_sharding.in_passes(trains=False):
                self.retry_on_oom(lambda: self._count_experts(rows, load, bool(declared(loss_fn))))
            load.fix_shares(dp)
        with dp.sync_errors(), self.model.weight_sharding.in_passes(trains=True):
            if loss := declared(loss_fn):
                totals = self.retry_on_oom(lambda: self._declared(rows, loss, mini_bs))
            else:
                size = mini_bs or len(rows)
                totals = self.retry_on_oom(lambda: self._plain(rows, loss_fn, size))
        return totals.summary(dp) | (load.summary(dp) if load else {})

    @torch.no_grad()
    def _count_experts(
        self, sequences: Sequence[TrainSequence], load: ExpertLoad, is_declared: bool
    ) -> None:
        every = (
            Targets.of(
                row, row.trained_indices() if is_declared else range(1, len(row.tokens)), True
            )
            for row in sequences
        )
        rows = own_rows([row for row in every if row.indices], self.mesh.dp)
        load.restart()
        passes = Passes(self.model, self.limits, load)
        for part, prefix in passes.micro_batches(rows):
            with catching_oom(part, len(part) > 1):
                passes.hidden_at(part, prefix)

    def _declared(
        self, sequences: Sequence[TrainSequence], loss: Loss, mini_bs: int | None
    ) -> UpdateMetrics:
        every = (Targets.of(row, row.trained_indices(), self._is_actor) for row in sequences)
        rows = [row for row in every if row.indices]
        if loss.unit_rows > 1 and (len(rows) < len(sequences) or len(rows) % loss.unit_rows):
            raise ArenoError("This loss needs whole pairs of rows, each with a token to train.")
        divisor = loss.count(len(rows), sum(len(row.indices) for row in rows))
        if loss.skip_zero_advantages and loss.unit_rows == 1:
            if not all(row.sequence.advantages for row in rows):
                raise ArenoError("This loss needs `advantages` on every TrainSequence.")
            if not self.router_aux_loss_coef:  # that loss reads every row
                rows = [row for row in rows if any(row.sequence.advantages[i] for i in row.indices)]

        rows, totals = own_rows(rows, self.mesh.dp, loss.unit_rows), UpdateMetrics()
        with self._passes(rows, totals) as passes:
            for part, prefix in passes.micro_batches(rows, mini_bs, loss.unit_rows):
                with catching_oom(part, len(part) > loss.unit_rows):
                    batch = passes.forward(part, prefix, loss.needs_entropy)
                    if self._is_actor and any(row.sequence.logprobs for row in part):
                        totals.note_gaps(batch.logprobs - batch.rollout_logprobs)
                        self._outputs.append((part, batch.logprobs.detach()))
                    terms, metrics = self._call_loss(loss.evaluate, batch)
                    if not terms.requires_grad:
                        output = "logprobs" if self.model.score is None else "values"
                        raise ArenoError(
                            f"The loss has no gradient. Compute it from `batch.{output}`."
                        )
                    self._backward(terms.sum() / divisor, passes, metrics, totals)
        return totals

    def _plain(
        self, sequences: Sequence[TrainSequence], loss_fn: LossFn, mini_bs: int
    ) -> UpdateMetrics:
        """Runs an undeclared loss on every row, `mini_bs` at a time, and averages the results."""
        if self.model.score is not None:
            raise ArenoError("A value head needs a loss declared with areno.plugin.loss.")
        if any(row.restarts for row in sequences):
            raise ArenoError("A row with restarts needs a loss declared with areno.plugin.loss.")
        rows = [Targets.of(row, range(1, len(row.tokens)), self._is_actor) for row in sequences]
        parts = [rows[start : start + mini_bs] for start in range(0, len(rows), mini_bs)]
        totals = UpdateMetrics()
        own = self.mesh.dp.share(parts, lambda part: sum(len(row.indices) for row in part))
        sampled = [
            Targets.of(row.sequence, row.sequence.trained_indices(), self._is_actor)
            for part in own
            for row in part
        ]
        with self._passes(sampled, totals) as passes:
            for part in own:
                with catching_oom(part, is_divisible=False):  # a split would change a plain loss
                    value, metrics = self._plain_value(passes, part, loss_fn, totals)
                    self._backward(value / len(parts), passes, metrics, totals)
        return totals

    def _plain_value(
        self, passes: Passes, rows: Sequence[Targets], loss_fn: LossFn, totals: UpdateMetrics
    ) -> tuple[Tensor, dict[str, Any]]:
        logprobs = passes.forward(rows).logprobs
        pack = data_pack(rows, logprobs)
        if self._is_actor and any(row.sequence.logprobs for row in rows):
            totals.note_gaps((logprobs - pack["packed_logprobs"]) * pack["packed_response_mask"])
            self._outputs.append((rows, logprobs.detach()))
        result = self._call_loss(loss_fn, pack, logprobs)
        value, metrics = result if isinstance(result, tuple) else (result, {})
        if not (isinstance(value, Tensor) and value.numel() == 1 and value.requires_grad):
            raise ArenoError(
                "loss_fn must return a scalar tensor computed from `logprobs`, "
                "or (that tensor, a dict of metrics)."
            )
        return value, metrics

    def _backward(
        self, loss: Tensor, passes: Passes, metrics: Mapping[str, Any], totals: UpdateMetrics
    ) -> None:
        scale, coef = self.optimizer.loss_scale, self.router_aux_loss_coef
        whole = loss + coef * passes.balancing_loss if coef else loss
        with self.model.weight_sharding.backward_pass():
            (whole * scale.value if scale else whole).backward()
        totals.add(loss, metrics)

    @contextmanager
    def _passes(self, rows: Sequence[Targets], totals: UpdateMetrics) -> Iterator[Passes]:
        passes, self._outputs = Passes(self.model, self.limits, self._load), []
        if self._load:
            self._load.restart()
        # An older row replays experts that the current weights may not choose, and those made the
        # cached activations.
        draws = (draw for row in rows for draw in row.sequence.draws)
        replays_older = any(d.routes and d.weight_version != self.optimizer.steps for d in draws)
        fresh = None if replays_older else passes.check_and_reuse(self.activation_cache, rows)
        if fresh:
            totals.note_gaps(fresh.logprobs - fresh.rollout_logprobs)
        yield passes
        totals.computed_tokens, totals.reused_tokens = passes.computed_tokens, passes.reused_tokens

    def _call_loss(self, loss: LossFn, *arguments: Any) -> Any:
        """Calls `loss`. With several ranks, an error in the loss becomes an `ArenoError`, on which
        every rank can stop the update and stay alive."""
        try:
            return loss(*arguments)
        except Exception as error:
            if isinstance(error, ArenoError | torch.OutOfMemoryError) or self.mesh == Mesh():
                raise
            raise ArenoError(f"The loss failed:\n{user_traceback(error)}") from None
