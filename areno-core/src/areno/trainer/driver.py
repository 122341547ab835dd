"""The model, however many ranks hold it: the engine, and the calls that they share."""

import logging
import random
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch

from areno.base.config import ArenoConfig, ModelRole
from areno.base.device import Placement, free_bytes
from areno.base.errors import ArenoError
from areno.base.memory import available_bytes
from areno.base.signals import uninterrupted
from areno.batch.sequences import Draw, TrainSequence
from areno.checkpoint.build import build_skeleton
from areno.checkpoint.source import Source
from areno.distributed.launcher import launched_size, ranks_on_this_machine
from areno.distributed.mesh import Mesh
from areno.distributed.worker_group import DistributedWorkerGroup, WorkerGroup
from areno.engine.engine import Engine
from areno.engine.executor import ForwardPass
from areno.engine.pages import PagePool
from areno.engine.request import Decode
from areno.engine.sampler import SamplerOutput, TopLogprobs
from areno.engine.scheduler import Scheduler
from areno.engine.service import EngineService
from areno.engine.states import StatePool
from areno.engine.windows import WindowPool
from areno.learner.learner import LossFn
from areno.learner.metrics import combine
from areno.learner.targets import Targets
from areno.trainer.memory_plan import MemoryPlan, plan_memory
from areno.trainer.roles import check_role, choose_trained
from areno.trainer.worker import Worker

Updates = Sequence[Sequence[TrainSequence]]


def bytes_for_a_rank(config: ArenoConfig) -> int:
    placement, ranks = Placement.of(config.runtime), ranks_on_this_machine(config.world_size)
    if not placement.on_gpu:
        return available_bytes() // ranks
    if ranks > (gpus := torch.get_device_module(placement.device).device_count()):
        raise ArenoError(
            f"{ranks} ranks need a GPU each, and this machine has {gpus}. Lower --world-size, or "
            "give --device cpu."
        )
    return free_bytes(placement.device)


def plan_worker(source: Source, config: ArenoConfig, available: int) -> MemoryPlan:
    """Checks the model, its adapter and the layout, and sizes a rank. It reads no weights."""
    model = build_skeleton(source, Mesh.planned(config).tp, Placement.of(config.runtime))
    choose_trained(model, source, config)
    return plan_memory(model, config, available)


class _Samplers:
    def __init__(self, team: WorkerGroup[Worker]) -> None:
        self._workers = team

    def run(self, passes: Sequence[ForwardPass], wanted: int) -> list[SamplerOutput]:
        return [pick for own in self._workers.samplers("generate", passes, wanted) for pick in own]

    def prompt_logprobs(self, prompt: Sequence[int], count: int) -> list[TopLogprobs]:
        return self._workers.samplers("prompt_odds", prompt, count)[0]

    def drop_cache(self) -> None:
        """The other ranks drop theirs when they next train. No plan reads what is in them."""
        self._workers.local.executor.drop_cache()


class Driver:
    def __init__(self, source: Source, config: ArenoConfig, decode: Decode | None) -> None:
        alone = config.world_size == 1 and launched_size() in (None, 1)
        if config.seed is None and not alone:  # every rank must start its adapters alike
            config = config.model_copy(update={"seed": random.SystemRandom().getrandbits(63)})
        self.source, self.config = source, config
        if config.runtime.attn_backend == "flash" and not Placement.of(config.runtime).on_gpu:
            logging.getLogger("areno").warning("Attention runs without flash-attn: it needs a GPU.")
        self._available = bytes_for_a_rank(config)
        self.plan = plan_worker(source, config, self._available)
        self._workers = WorkerGroup(Worker) if alone else DistributedWorkerGroup(config, Worker)
        self.local = self._workers.local
        try:
            self._workers.everyone("load", source, config, self.plan.limits)
        except BaseException:
            self._workers.close()
            raise

        schedulers = [self._scheduler() for _ in config.samplers[:: config.tp_size]]
        self.engine = Engine(
            self.local.model, _Samplers(self._workers), schedulers, source.eos_ids, decode
        )
        self.engine.max_running_seqs = self.plan.max_running_seqs
        self.engine.max_running = config.max_running_prompts
        self.service = EngineService(self.engine, lambda: self.lost)
        # What rank 0 does while other ranks train.
        self.while_waiting: Callable[[], None] | None = None
        self._updates_elsewhere: Counter[str] = Counter()

    @property
    def lost(self) -> str | None:
        """Why the ranks can no longer work together."""
        return self._workers.lost

    @property
    def updates(self) -> Counter[str]:
        """By role."""
        return Counter(self.local.updates if self.local.mesh.trains else self._updates_elsewhere)

    def add_role(self, role: ModelRole, source: Source) -> None:
        # The role's memory comes out of the cache's and the activations'.
        available = self._available - check_role(role, source, self.source, self.config)
        self.plan = plan_memory(self.local.model, self.config, available)
        self._available = available
        with self.service.lock:
            self.engine.drop_cache()
            for scheduler in self.engine.schedulers:
                scheduler.pool.capacity = self.plan.cache_pages
            self._workers.everyone("add_role", role, source, self.plan.limits)

    def drop_role(self, name: str) -> None:
        self._ask_trainers("drop_role", name)

    def score(self, name: str, rows: Sequence[Targets], scalar: bool) -> list[list[float]]:
        """A role's number at each readout: a log-prob, or what its scalar head gives."""
        with self.service.lock:
            if self.local.mesh.trains and self.local.model.placement.on_gpu:
                self.engine.drop_cache()  # it has all the memory there
            return self._ask_trainers("score", name, rows, scalar)

    def train(
        self, updates: Updates, loss_fn: LossFn, mini_bs: int | None, default: Draw
    ) -> dict[str, float]:
        """One optimizer step for each list of rows."""
        self._check(updates)
        seeds = (
            int(torch.randint(1 << 62, ())) if self.config.world_size > 1 else None for _ in updates
        )
        pairs = zip(updates, seeds, strict=True)
        return combine(
            [
                self._update("actor", "train", rows, loss_fn, mini_bs, default, seed)
                for rows, seed in pairs
            ]
        )

    def train_values(
        self, name: str, updates: Updates, mini_bs: int | None, clip: float, coef: float
    ) -> dict[str, float]:
        self._check(updates)
        return combine(
            [
                self._update(name, "train_values", rows, name, mini_bs, clip, coef)
                for rows in updates
            ]
        )

    def save(self, folder: Path) -> None:
        with self.service.lock:
            self._workers.samplers("save", folder)

    def save_state(self, folder: Path) -> None:
        # No rollout meanwhile: this may be the save after one has failed.
        with self.service.lock:
            self._workers.trainers(
                "save_state", folder.resolve() if self.config.world_size > 1 else folder
            )

    def restore(self, folder: Path) -> None:
        self._updates_elsewhere = Counter(self._workers.everyone("restore", folder.resolve())[-1])
        self.engine.drop_cache()
        self.engine.weight_version = self.updates["actor"]

    def close(self) -> None:
        self.while_waiting = None
        self._workers.close()
        self.engine.drop_cache()
        self.local.free()

    def _scheduler(self) -> Scheduler:
        plan, page = self.plan, self.config.runtime.kv_block_size
        windows = WindowPool(plan.window, plan.window_pages, page) if plan.window else None
        states = StatePool(plan.state_slots) if plan.state_slots else None
        return Scheduler(PagePool(plan.cache_pages, page), 1, plan.pass_tokens, windows, states)

    def _ask_trainers(self, method: str, *arguments: Any) -> Any:
        with self.service.lock:
            return self._workers.trainers(method, *arguments, while_waiting=self.while_waiting)[0]

    def _update(self, role: str, method: str, *arguments: Any) -> dict[str, float]:
        is_here = self.local.mesh.trains
        with (
            self.service.lock,
            nullcontext() if is_here else uninterrupted(),
            self._rollout_errors_held() as while_waiting,
        ):
            if is_here:  # training takes the cache's memory
                self.engine.drop_cache()
            try:
                metrics: dict[str, float] = self._workers.trainers(
                    method, *arguments, while_waiting=while_waiting
                )[0]
                if not is_here:
                    if role == "actor":
                        self._workers.everyone("relay_weights")
                    self._updates_elsewhere[role] += 1
                return metrics
            finally:  # an interrupt may come just after the weights changed
                if self.updates["actor"] > self.engine.weight_version:
                    self.engine.publish()

    @contextmanager
    def _rollout_errors_held(self) -> Iterator[Callable[[], None]]:
        """The trainers finish their update regardless, so it must still be relayed and counted."""
        errors: list[Exception] = []

        def while_waiting() -> None:
            if errors or not self.while_waiting:
                time.sleep(0.01)
                return
            try:
                self.while_waiting()
            except Exception as error:
                errors.append(error)

        yield while_waiting
        if errors:
            raise errors[0]

    def _check(self, updates: Updates) -> None:
        self.plan.check_training_fits()
        rows = [row for rows in updates for row in rows]
        for number, row in enumerate(rows):
            try:
                row.check_alignment()  # its lists may have been edited
                self.local.model.check_row(row)
                if len(row.tokens) < 2:
                    raise ArenoError("it needs at least 2 tokens.")
            except ValueError as error:
                raise ArenoError(f"Cannot train on row {number}: {error}") from error
        if not any(row.trained_indices() for row in rows):
            raise ArenoError("No token is left to train on. Check prompt_mask and loss_mask.")
