"""A worker holds one rank's shard of each model, and the executor and learners that use them."""

import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any, TypeVar

import numpy
import torch

from areno.base.config import ArenoConfig, ModelRole, OptimizerConfig, ScorerConfig
from areno.batch.sequences import TopTokens, TrainSequence
from areno.checkpoint.build import load_model
from areno.checkpoint.export import are_finite, export_model
from areno.checkpoint.source import Source
from areno.checkpoint.weights import fill_weights
from areno.distributed.group import Group, Mesh
from areno.distributed.launcher import parallel_part
from areno.engine.engine import Engine
from areno.engine.executor import Executor, ForwardPass
from areno.engine.pages import PagePool
from areno.engine.request import Decode
from areno.engine.sampler import SamplerOutput
from areno.engine.scheduler import Scheduler
from areno.engine.states import StatePool
from areno.engine.windows import WindowPool
from areno.hardware.device import Placement
from areno.hardware.gpu_memory import release_memory, use_expandable_segments
from areno.hardware.memory import trim_heap
from areno.learner.learner import Learner, LossFn
from areno.learner.optimizer import AdamW
from areno.learner.scoring import score, score_top
from areno.learner.targets import Targets
from areno.learner.training_state import load_state, save_state
from areno.learner.zero import Zero1
from areno.nn.adapter_sets import AdapterSet, swap_adapters
from areno.nn.model import Model
from areno.nn.weight_sharding import SHARDS, all_rows, held_rows
from areno.trainer.drafting import add_drafter
from areno.trainer.memory_plan import MemoryPlan
from areno.trainer.role_sources import RoleSource, shares_base
from areno.trainer.roles import (
    LoadedRole,
    actor_skeleton,
    build_role,
    choose_trained,
    on_actors_base,
    role_optimizer,
)

STATE_FOLDER = "resume"
_PROBE_TOKENS = 8
_HOPELESS_LOSS = 200  # nats a token. A uniform guess has about 12


class Worker:
    """The driver calls a method on every rank of a process group, with the same arguments."""

    def __init__(self, mesh: Mesh) -> None:
        self.mesh = mesh
        self.roles: dict[str, LoadedRole] = {}
        self.learners: dict[str, Learner] = {}
        self.replica: Any = None  # areno-distributed sets it on the leader of each other replica
        self._role_sources: dict[str, tuple[ModelRole, RoleSource]] = {}
        self._has_trained = False  # since it last generated

    def load(
        self, source: Source, config: ArenoConfig, plan: MemoryPlan, base: Model | None = None
    ) -> None:
        """Loads the actor, unless its frozen weights are those of `base`."""
        self._source, self._config = source, config
        is_frozen = bool(config.lora) or not config.trains
        placement = Placement.of(config.runtime)
        use_expandable_segments(placement.device)
        as_scorer = isinstance(config, ScorerConfig)
        self.model = base or load_model(
            source, self.mesh.tp, placement, is_frozen, self.mesh, as_scorer
        )
        self.model.share_tokens(self.mesh.cp)
        self._lora = choose_trained(self.model, source, config)
        self.executor = Executor(self.model, config.runtime.eager_decode)
        self.roles["actor"] = LoadedRole(self.model)
        self.learners["actor"] = self._learner(self.model, config.optimizer, plan)
        self.learners["actor"].activation_cache = self.executor.kept
        self.learners["actor"].router_aux_loss_coef = config.router_aux_loss_coef
        self.executor.kept.resize(plan.kept_tokens)

    def new_engine(
        self,
        on_own_replica: Callable[..., SamplerOutput],
        build: Callable[..., Engine] = Engine,
        *,
        plan: MemoryPlan,
        eos_ids: frozenset[int],
        decode: Decode | None,
    ) -> Engine:
        """Builds the engine of the replica that this worker leads."""
        executors, config = _ReplicaExecutors(self, on_own_replica), self._config
        engine = build(self.model, executors, new_scheduler(plan, config), eos_ids, decode)
        add_drafter(configured(engine, plan, config), self._source, config)
        return engine

    def adopt_plan(self, plan: MemoryPlan) -> None:
        if self.replica:
            self.replica.engine.drop_cache()
            self.replica.engine.scheduler.pool.capacity = plan.cache_pages
        self.executor.drop_cache()
        self.executor.kept.resize(plan.kept_tokens)
        self.learners["actor"].limits = plan.limits

    def add_role(self, role: ModelRole, source: RoleSource, plan: MemoryPlan) -> None:
        if not self.mesh.trains:
            return
        if shares_base(role, source, self._source, self._config):
            self.roles[role.name] = on_actors_base(self.model, self._source, source.adapter)
            return
        model = build_role(role, source, self._config, self.mesh, load=True)
        self.roles[role.name], self._role_sources[role.name] = LoadedRole(model), (role, source)
        if role.trainable:
            optimizer = role_optimizer(role, self._config.optimizer)
            self.learners[role.name] = self._learner(model, optimizer, plan)

    def drop_role(self, name: str) -> None:
        self.roles.pop(name, None)
        self.learners.pop(name, None)

    def generate(self, passes: Sequence[ForwardPass], wanted: int) -> SamplerOutput:
        if self._has_trained:  # a step that trained only a critic has left its activations unused
            self.executor.kept.clear()
            self._has_trained = False
            if self.model.weight_format:  # memory then matters more than the page faults
                trim_heap()
        return self.executor.run(passes, wanted)

    def score(self, name: str, rows: Sequence[Targets]) -> list[list[float]]:
        role = self.roles[name]
        for row in rows:
            role.model.check_row(row.sequence)
        if self.model.placement.on_gpu:
            self.executor.drop_cache()
        with role.active():
            rows = [replace(row, replays=name == "actor") for row in rows]
            scores = score(role.model, rows, self.learners["actor"])
        return [] if self.mesh.process_group.rank else scores

    def score_top(self, name: str, rows: Sequence[Targets], count: int) -> list[list[TopTokens]]:
        if self.model.placement.on_gpu:
            self.executor.drop_cache()
        with (role := self.roles[name]).active():
            found = score_top(role.model, rows, self.learners["actor"], count)
        return [] if self.mesh.process_group.rank else found

    def train(
        self,
        name: str,
        rows: Sequence[TrainSequence],
        loss_fn: LossFn,
        mini_bs: int | None,
        seed: int | None,
    ) -> tuple[dict[str, float], dict[int, list[float]]]:
        """Returns the update's metrics, and `Learner.first_logprobs`."""
        self.executor.drop_cache()
        self.model.weight_sharding.release()
        learner, self._has_trained = self.learners[name], True
        for row in rows if learner.model is not self.model else ():  # the driver checks the actor's
            learner.model.check_row(row)
        if seed is not None:  # a random loss must get the same numbers on a replica's ranks
            seed_everything(seed + self.mesh.dp.rank)
        return learner.update(rows, loss_fn, mini_bs), learner.first_logprobs(rows)

    def trained_weights(self) -> Iterator[torch.Tensor]:
        """Yields the actor's trained weights. Under FSDP, each is gathered when it is reached."""
        return map(all_rows, self.learners["actor"].optimizer.parameters)

    def save(self, folder: Path) -> None:
        if self.mesh.copies.rank and not self.mesh.fsdp:
            return
        if self._lora:
            self._lora.save(folder)
        else:
            export_model(self.model, self._source, folder)

    def divergence(self) -> str | None:
        """Returns why the trained weights are of no use, or None if they are sound."""
        optimizers = (learner.optimizer for learner in self.learners.values())
        trained = (held_rows(p)[0] for optimizer in optimizers for p in optimizer.parameters)
        if not all(self.mesh.process_group.objects(are_finite(trained))):
            return "its weights are not finite"
        # Weights can blow up and stay finite. No working model is this sure against any token.
        probe = TrainSequence(tokens=[*range(min(_PROBE_TOKENS, self.model.config.vocab_size))])
        if self.model.placement.on_gpu:
            self.executor.drop_cache()
        (scores,) = score(
            self.model, [Targets.of(probe, probe.trained_indices())], self.learners["actor"]
        )
        has_overflowed = len({*scores[1:]}) == 1  # a norm then gives zeros, and so does the head
        is_sound = fmean(scores) > -_HOPELESS_LOSS and not has_overflowed
        return None if is_sound else "its outputs have blown up"

    def save_state(self, folder: Path) -> None:
        save_state(self.learners, self.mesh.process_group, folder / STATE_FOLDER)

    def restore(self, folder: Path) -> dict[str, int]:
        """Loads what `save` and `save_state` wrote, and returns each role's count of updates."""
        self.executor.kept.clear()
        self.model.weight_sharding.release()
        with self.mesh.process_group.sync_errors():
            if self._lora:
                self._lora.load(folder)
            else:
                fill_weights(self.model, Source(folder, model_impl=self._source.model_impl))
        if self.mesh.trains:
            load_state(
                self.learners, self.mesh.process_group, folder / STATE_FOLDER, self._skeleton
            )
        return self.updates

    def _skeleton(self, name: str, tp: Group) -> Model:
        if name == "actor":
            return actor_skeleton(self._source, self._config, Mesh(tp))
        return build_role(*self._role_sources[name], self._config, Mesh(tp), load=False)

    @property
    def updates(self) -> dict[str, int]:
        return {name: learner.optimizer.steps for name, learner in self.learners.items()}

    def give_up_base(self) -> Model:
        """Returns the actor with no adapter. `free` then leaves its weights alone."""
        swap_adapters(self.roles.pop("actor").model, AdapterSet())
        return self.model

    def free(self) -> None:
        """Frees the tensors at once, because a traceback may keep this worker alive for long."""
        self.executor.close()
        for learner in self.learners.values():
            learner.optimizer.discard_gradients()
            learner.optimizer.forget_state()
        for model in {role.model for role in self.roles.values()}:  # LoRA's roles share one
            model.unused_tensors.clear()
            model.weight_sharding.close()
            for parameter in model.parameters():
                vars(parameter).pop(SHARDS, None)
                parameter.data = parameter.new_empty(0)
        self.roles.clear()  # some hold an adapter that is off the model
        release_memory(self.model.placement.device)

    def _learner(self, model: Model, config: OptimizerConfig, plan: MemoryPlan) -> Learner:
        zero = Zero1() if self.mesh == Mesh() else parallel_part("zero")(model, self.mesh)
        optimizer = AdamW(model.parameters(), config, zero)
        will_train = self._config.trains and self.mesh.trains and plan.training_fits
        if will_train and model.placement.on_gpu:  # later, it would land among freed activations
            optimizer.allocate()
        return Learner(model, optimizer, plan.limits, is_actor=model is self.model)


class _ReplicaExecutors:
    """A replica's engine runs its passes through this, on each rank of the replica."""

    def __init__(self, leader: Worker, on_own_replica: Callable[..., SamplerOutput]) -> None:
        self._leader, self._on_own_replica = leader, on_own_replica

    def run(self, passes: Sequence[ForwardPass], wanted: int) -> SamplerOutput:
        return self._on_own_replica(Worker.generate, passes, wanted)

    def drop_cache(self) -> None:
        """Drops the leader's cache. The other ranks drop theirs when they next train."""
        self._leader.executor.drop_cache()


def seed_everything(seed: int) -> None:
    random.seed(seed)
    numpy.random.seed(seed % 2**32)
    torch.manual_seed(seed)


E = TypeVar("E", bound=Engine)


def new_scheduler(plan: MemoryPlan, config: ArenoConfig) -> Scheduler:
    page = config.runtime.kv_block_size
    windows = WindowPool(plan.window, plan.window_pages, page) if plan.window else None
    states = StatePool(plan.state_slots) if plan.state_slots else None
    return Scheduler(PagePool(plan.cache_pages, page), 1, plan.pass_tokens, windows, states)


def configured(engine: E, plan: MemoryPlan, config: ArenoConfig) -> E:
    engine.max_running_seqs = plan.max_running_seqs
    engine.max_running = config.max_running_prompts
    engine.records_routes &= config.trains
    if config.trains and engine.model.placement.on_gpu:  # every update unmaps the cache
        engine.mapped_pages = 0
    return engine
