"""The driver runs on rank 0. It owns the engine, and sends every other call to the workers."""

import logging
import random
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import cached_property, partial
from pathlib import Path
from typing import TypeVar

import torch

from areno.base.config import ArenoConfig, ModelRole, ScorerConfig
from areno.base.errors import ArenoError
from areno.batch.sequences import RolloutSequence, TopTokens, TrainSequence
from areno.chat.chat import Chat, decode_with
from areno.checkpoint.chat import chat_of, customise_chat
from areno.checkpoint.source import Source
from areno.checkpoint.vocabulary import add_new_tokens
from areno.data.rows import errors_at
from areno.distributed.launcher import (
    Launcher,
    check_parallelism,
    parallel_part,
    run_worker_if_launched,
)
from areno.distributed.worker_group import WorkerGroup
from areno.engine.engine import Engine
from areno.engine.request import Decode
from areno.engine.service import EngineService
from areno.hardware.device import Placement, device_warning
from areno.learner.learner import LossFn
from areno.learner.metrics import combine
from areno.learner.microbatch import split_updates
from areno.learner.targets import Targets
from areno.lora.adopt import adopt_adapter, score_count
from areno.plugins.registry import installed
from areno.trainer.drafting import named_drafter
from areno.trainer.memory_advice import with_remedies
from areno.trainer.memory_plan import bytes_for_a_rank, plan_memory
from areno.trainer.proximal import ProximalLogprobs, with_proximal
from areno.trainer.role_sources import RoleSource, frozen_weights, head_of, role_source
from areno.trainer.roles import check_role, plan_worker
from areno.trainer.temperatures import Temperatures, at_temperature, mismatch_warning
from areno.trainer.worker import Worker

T = TypeVar("T")


class Driver:
    """A driver stands for a model, however many ranks hold it. `start` loads the weights."""

    def __init__(self, model: str | Path | Source, config: ArenoConfig) -> None:
        check_parallelism(config.world_size)
        self.config, self._model = config, model
        if config.optimizer.adam_8bit:  # say now if it is missing, and not at the first update
            installed().load("optimizer_states", "8bit")
        self.roles: dict[str, ModelRole] = {}
        self._available = 0  # bytes for a rank
        self.temperatures = Temperatures()
        self._proximal = ProximalLogprobs()
        self._role_sources: dict[str, RoleSource] = {}
        self._role_bytes: dict[str, int] = {}
        # Rank 0 calls this again and again while other ranks train.
        self.while_waiting: Callable[[], None] | None = None
        self._running: tuple[WorkerGroup[Worker], EngineService] | None = None

    @cached_property
    def source(self) -> Source:
        source = self._model
        if not isinstance(source, Source):
            source = Source(source, model_impl=self.config.runtime.model_impl)
        if self.config.lora and (adapter := self.config.lora.adapter_path):
            adopt_adapter(source, adapter.expanduser())
            if score_count(adapter.expanduser()) and not isinstance(self.config, ScorerConfig):
                raise ArenoError(f"{adapter} is a reward model, and cannot generate text.")
        if self.config.add_tokens:
            add_new_tokens(source, self.config.add_tokens)
        if isinstance(self.config, ScorerConfig):
            source.make_scorer()
        return source

    @cached_property
    def chat(self) -> Chat:
        customise_chat(
            self.source, adapter=self.config.lora.adapter_path if self.config.lora else None
        )
        return chat_of(self.source)

    @property
    def service(self) -> EngineService:
        return self._started()[1]

    @property
    def engine(self) -> Engine:
        return self.service.engine

    @property
    def workers(self) -> WorkerGroup[Worker]:
        return self._started()[0]

    @property
    def local(self) -> Worker:
        return self.workers.local

    @property
    def updates(self) -> Counter[str]:
        """Counts the updates that each role has taken."""
        return Counter(self.local.updates if self.local.mesh.trains else self._updates_elsewhere)

    def start(self, after: "Driver | None" = None) -> None:
        """Starts the workers and loads the actor. A second call does nothing.

        `after` only generated, on one rank, and is closed. Its weights are kept if they are ours.
        """
        if self._running:
            return
        run_worker_if_launched()
        source, config = self.source, self.config
        decode = partial(decode_with, self.chat.tokenizer) if source.has_tokenizer else None
        alone = config.world_size == 1 and Launcher.world_size() in (None, 1)
        if config.seed is None and not alone:  # every rank must start its adapters alike
            config = config.model_copy(update={"seed": random.SystemRandom().getrandbits(63)})
        if warning := device_warning(config.runtime.device):
            logging.getLogger("areno").warning(warning)
        if config.runtime.attn_backend == "flash" and not Placement.of(config.runtime).on_gpu:
            logging.getLogger("areno").warning("Attention runs without flash-attn: it needs a GPU.")
        if config.fsdp and not config.shards_weights:
            logging.getLogger("areno").warning("--fsdp shards nothing: only one copy trains.")
        base, drafter = None, named_drafter(source, config)
        if after:
            if frozen_weights(source, config) == frozen_weights(after.source, after.config):
                base, self._available = after.local.give_up_base(), after._available
            after.close()
        if base is None:
            self._available = bytes_for_a_rank(config) - (drafter.nbytes if drafter else 0)
        with self._remedies():
            self.memory = plan_worker(source, config, self._available)
        workers = WorkerGroup(Worker) if alone else parallel_part("workers")(config, Worker)
        try:
            workers.on_all(Worker.load, source, config, self.memory, base)
            service = self._open_engine(workers, decode)
        except BaseException:
            workers.close()
            raise
        self._updates_elsewhere: Counter[str] = Counter()
        self._running = workers, service

    def close(self) -> None:
        """Ends the workers and frees the models. The driver can be started again."""
        if self._running:
            self.workers.close(free_graphs=lambda worker: worker.executor.close())
            self.engine.drop_cache()
            self.local.free()
        self._running = self.while_waiting = None
        self.roles.clear()
        self._role_bytes.clear()
        self._role_sources.clear()

    def ensure_role(self, role: ModelRole, source: RoleSource | None = None) -> None:
        """Loads a role, unless it is loaded. The actor is the driver's own model."""
        if self.roles.get(role.name, role) != role:
            raise ArenoError(f"The role '{role.name}' has another name, or is loaded differently.")
        if role.name in self.roles:
            return
        actor = self.source
        source = source or role_source(role, actor, self.config)
        if role.name != "actor":
            self._load_role(role, source)
        elif source.base is not actor or head_of(role) != "lm":
            raise ArenoError(f"The actor is this Trainer's model, {actor.name}.")
        elif role.optimizer_lr not in (None, self.config.optimizer.lr):
            raise ArenoError("Set the actor's learning rate in ArenoConfig.optimizer.")
        self.roles[role.name] = role

    def drop_role(self, name: str) -> None:
        if name != "actor" and name in self.roles:
            del self.roles[name], self._role_sources[name]
            with self.service.lock:
                self.workers.on_trainers(self.while_waiting, Worker.drop_role, name)
                self._plan_beside({k: size for k, size in self._role_bytes.items() if k != name})

    def gives_logprobs(self, name: str) -> bool:
        """Returns whether a role gives log-probs, and not values or rewards."""
        return head_of(self._role(name)) == "lm"

    def score(self, name: str, rows: Sequence[Sequence[int] | TrainSequence]) -> list[list[float]]:
        """Returns a role's output for each token of a list, or each trained token of a row."""
        sequences = [*map(self._with_temperature, rows)]
        scores = self._score(
            Worker.score, name, [Targets.of(row, row.trained_indices()) for row in sequences]
        )
        for row, own in zip(sequences, scores, strict=True) if self.gives_logprobs(name) else ():
            self.temperatures.note_scores(row, own)
        return scores

    def score_top(
        self, name: str, rows: Sequence[TrainSequence], count: int
    ) -> list[list[TopTokens]]:
        if count < 1 or not self.gives_logprobs(name):
            raise ArenoError("Top tokens need a count of at least 1, and a language model.")
        tempered = map(self._with_temperature, rows)
        targets = [Targets.of(row, row.trained_indices(), name == "actor") for row in tempered]
        return self._score(Worker.score_top, name, targets, count)

    def note_rollouts(self, prompt: Sequence[int], responses: Sequence[RolloutSequence]) -> None:
        for response in responses:
            self.temperatures.note_rollout(prompt, response)

    def score_last(self, name: str, rows: Sequence[Sequence[int]]) -> list[float]:
        """Returns the number that a role gives after each row's last token that is not padding.

        `transformers` reads it there, so the model was trained so, even if it pads with its EOS.
        """
        if not all(map(len, rows)):
            raise ArenoError("A row with no tokens has no reward.")
        if (source := self._role_sources[self._role(name).name]).classifier:
            with self.service.lock:
                if self.local.model.placement.on_gpu:
                    self.engine.drop_cache()
                return [*map(source.classifier.score, rows)]
        pad_id = source.base.pad_id
        ends = [max((i for i, t in enumerate(row) if t != pad_id), default=0) + 1 for row in rows]
        targets = [
            Targets(TrainSequence(tokens=[*row[:end]]), [end], [])
            for row, end in zip(rows, ends, strict=True)
        ]
        return [scores[-1] for scores in self._score(Worker.score, name, targets)]

    def train(
        self,
        name: str,
        rows: Sequence[TrainSequence],
        loss_fn: LossFn,
        mini_bs: int | None,
        accumulation_steps: int | None,
        is_async: bool = False,
    ) -> dict[str, float]:
        """Updates a role once, or once for every `mini_bs * accumulation_steps` rows.

        With `is_async`, rows from older weights are clipped around the present ones.
        """
        split_updates(rows, mini_bs, accumulation_steps)  # this checks the arguments
        if not callable(loss_fn):
            raise ArenoError(f"loss_fn is {loss_fn!r}. Give a function, such as a <name>_loss_fn.")
        if not self._role(name).trainable:
            raise ArenoError(f"The role '{name}' is not trainable. Load it with trainable=True.")
        self._check_rows(rows)
        version = self.engine.weight_version
        ready = [*map(self._with_temperature, rows)]
        if name == "actor":
            first = split_updates(rows, mini_bs, accumulation_steps)[0]
            proximal = self._proximal_logprobs(rows, len(first), is_async)
            ready = [*map(with_proximal, ready, proximal)]
        updates = split_updates(ready, mini_bs, accumulation_steps)
        metrics = combine([self._update(name, update, loss_fn, mini_bs) for update in updates])
        if name == "actor":
            is_exact = self.local.model.placement.activation_dtype == torch.float32
            gap = metrics.get("logprob_gap_max", 0)
            if warning := mismatch_warning(rows, self.temperatures, version, gap, is_exact):
                warnings.warn(warning, stacklevel=3)
        return metrics

    def save(self, folder: Path) -> None:
        with self.service.lock:
            self.workers.on_samplers(Worker.save, folder)

    def divergence(self) -> str | None:
        with self.service.lock:
            if self.local.mesh.trains and self.local.model.placement.on_gpu:
                self.engine.drop_cache()
            return self.workers.on_trainers(None, Worker.divergence)[0]

    def save_state(self, folder: Path) -> None:
        folder = folder.resolve() if self.config.world_size > 1 else folder
        with self.service.lock:  # no rollout runs meanwhile: this save may follow one that failed
            self.workers.on_trainers(None, Worker.save_state, folder)

    def restore(self, folder: Path) -> None:
        self._updates_elsewhere = Counter(self.workers.on_all(Worker.restore, folder.resolve())[-1])
        self.engine.drop_cache()
        self._proximal = ProximalLogprobs()
        self.engine.weight_version = self.updates["actor"]

    def _started(self) -> tuple[WorkerGroup[Worker], EngineService]:
        if self._running is None:
            raise ArenoError("This Trainer is not open. Call init(), or use `with Trainer(...)`.")
        return self._running

    def _open_engine(self, workers: WorkerGroup[Worker], decode: Decode | None) -> EngineService:
        eos_ids, replicas = self.source.eos_ids, self.config.sampling_replicas
        new_engine = partial(Worker.new_engine, plan=self.memory, eos_ids=eos_ids, decode=decode)
        if replicas == 1:
            engine = new_engine(workers.local, workers.on_own_replica)
        else:
            open_router = parallel_part("router")
            engine = open_router(workers, replicas, new_engine, self._check_sampling_fits)
        service = EngineService(engine, lambda: workers.lost)
        workers.on_arrival = service.wake
        return service

    def _check_sampling_fits(self) -> None:
        with self._remedies(samples=True):
            self.memory.check_sampling_fits()

    def _role(self, name: str) -> ModelRole:
        self._started()
        if name == "actor":
            return ModelRole(name, self.source.name, trainable=True)
        if name not in self.roles:
            raise ArenoError(f"There is no role '{name}'. Add it with ensure_roles.")
        return self.roles[name]

    def _load_role(self, role: ModelRole, source: RoleSource) -> None:
        with self.service.lock:
            size = check_role(role, source, self.source, self.config)
            with self._remedies((role, source)):
                self._plan_beside(self._role_bytes | {role.name: size})
            self._role_sources[role.name] = source
            if source.classifier:
                source.classifier.load(self.local.model.placement)
            else:
                self.workers.on_all(Worker.add_role, role, source, self.memory)

    def _plan_beside(self, role_bytes: dict[str, int]) -> None:
        """Plans the memory anew. The roles' comes out of the cache's and the activations'."""
        available = self._available - sum(role_bytes.values())
        self.memory = plan_memory(self.local.model, self.config, available)
        self._role_bytes = role_bytes
        self.engine.drop_cache()
        self.engine.scheduler.pool.capacity = self.memory.cache_pages
        self.workers.on_all(Worker.adopt_plan, self.memory)

    def _remedies(
        self, *new: tuple[ModelRole, RoleSource], samples: bool = False
    ) -> AbstractContextManager[None]:
        roles = [(self.roles[name], self._role_sources[name]) for name in self._role_bytes]
        return with_remedies(self.source, self.config, [*roles, *new], self._available, samples)

    def _with_temperature(self, row: Sequence[int] | TrainSequence) -> TrainSequence:
        if not isinstance(row, TrainSequence):
            row = TrainSequence(tokens=[*row])
            return at_temperature(row, self.temperatures.of_tokens(row.tokens).temperature)
        row.check_alignment()
        return row if row.draws else at_temperature(row, self.temperatures.of_row(row).temperature)

    def _proximal_logprobs(
        self, rows: Sequence[TrainSequence], in_first_update: int, is_async: bool
    ) -> list[list[float]]:
        """Returns what each row is clipped around. It is empty where that is the training pass's
        own output, which makes the ratio exactly 1."""
        found: list[list[float]] = [[] for _ in rows]
        later = []  # rows that meet the present weights only after an update
        for index, row in enumerate(rows):
            if row.proximal_logprobs or not row.logprobs:
                continue
            origin = row.draws[0] if row.draws else self.temperatures.of_row(row)
            if origin.weight_version != self.engine.weight_version:
                is_known_stale = origin.weight_version is not None and not is_async
                found[index] = self._proximal.recall(row) or row.logprobs * is_known_stale
            if not found[index] and index >= in_first_update:
                later.append(index)
        scores = self.score("actor", [rows[index] for index in later]) if later else []
        for index, logprobs in zip(later, scores, strict=True):
            found[index] = logprobs
            self._proximal.remember(rows[index], logprobs)
        return found

    def _score(self, method: Callable[..., T], name: str, *arguments: object) -> T:
        if self._role(name).name != "actor" and self._role_sources[name].classifier:
            raise ArenoError(f"The role '{name}' scores whole rows only. Use score_rewards.")
        with self.service.lock:
            if self.local.mesh.trains and self.local.model.placement.on_gpu:
                self.engine.drop_cache()  # on a GPU, the cache has all the spare memory
            return self.workers.on_trainers(self.while_waiting, method, name, *arguments)[0]

    def _update(
        self, name: str, rows: Sequence[TrainSequence], loss_fn: LossFn, mini_bs: int | None
    ) -> dict[str, float]:
        seed = int(torch.randint(1 << 62, ())) if self.config.world_size > 1 else None
        is_here = self.local.mesh.trains
        with self.service.lock, self.workers.updating(self.while_waiting) as while_waiting:
            if is_here:  # training takes the cache's memory
                self.engine.drop_cache()
            try:
                metrics, logprobs = self.workers.on_trainers(
                    while_waiting, Worker.train, name, rows, loss_fn, mini_bs, seed
                )[0]
                if not is_here:
                    if name == "actor":
                        self.workers.on_all(parallel_part("relay"))
                    self._updates_elsewhere[name] += 1
                for index, own in logprobs.items():
                    self._proximal.remember(rows[index], own)
                return metrics
            finally:  # an interrupt may come just after the weights changed
                if self.updates["actor"] > self.engine.weight_version:
                    self.engine.publish()

    def _check_rows(self, rows: Sequence[TrainSequence]) -> None:
        model = self.local.model
        with self._remedies():
            self.memory.check_training_fits()
        for number, row in enumerate(rows):
            with errors_at(f"Cannot train on row {number}"):
                row.check_alignment()  # its lists may have been edited
                model.check_row(row)
                if len(row.tokens) < 2:
                    raise ArenoError("it needs at least 2 tokens.")
        if not any(row.trained_indices() for row in rows):
            raise ArenoError("No token is left to train on. Check prompt_mask and loss_mask.")
