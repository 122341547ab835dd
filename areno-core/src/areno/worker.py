"""One rank: the single copy of the weights, with the engine and the learner that share it."""

from collections import deque
from collections.abc import Generator, Sequence
from functools import partial
from pathlib import Path

from areno.checkpoint.export import export_model
from areno.checkpoint.lora import attach_lora
from areno.checkpoint.source import Source
from areno.checkpoint.weights import fill_weights, load_model
from areno.config import ArenoConfig, ModelRole
from areno.engine.engine import Engine, TokenEvent
from areno.engine.pages import PagePool
from areno.engine.request import Decode
from areno.engine.scheduler import Scheduler
from areno.engine.service import Service
from areno.errors import ArenoError
from areno.learner.learner import Learner, LossFn
from areno.learner.optimizer import AdamW
from areno.learner.readouts import Readouts
from areno.learner.scoring import score, update_values
from areno.learner.tally import combine
from areno.memory import available_bytes
from areno.nn.decoder import Decoder
from areno.roles import Role, build_role, check_role, role_optimizer, shares_base
from areno.sequences import Draw, RolloutSequence, SamplingParams, TrainSequence
from areno.sizing import Sizes, plan_sizes
from areno.training_state import load_state, save_state

# Long prompts are prefilled in chunks, so that running requests keep moving.
_MAX_BATCH_TOKENS = 512
STATE_FOLDER = "resume"

Updates = Sequence[Sequence[TrainSequence]]


def plan_worker(source: Source, config: ArenoConfig, available: int) -> Sizes:
    """Checks the model and its adapter, and sizes them, without reading the weights."""
    model = source.skeleton()
    if config.lora:
        attach_lora(model, source, config.lora, config.seed)
    return plan_sizes(model, config, available)


class Worker:
    def __init__(self, source: Source, config: ArenoConfig, decode: Decode | None) -> None:
        self.source, self.config = source, config
        self._available = available_bytes()
        self.sizes = plan_worker(source, config, self._available)
        self.model = load_model(source)
        self.lora = config.lora and attach_lora(self.model, source, config.lora, config.seed)
        self.roles = {"actor": Role(self.model)}
        self._critics: dict[str, Learner] = {}

        pool = PagePool(self.sizes.cache_pages, config.runtime.kv_block_size)
        scheduler = Scheduler(pool, config.max_running_prompts, _MAX_BATCH_TOKENS)
        self.engine = Engine(self.model, scheduler, source.eos_ids, decode)
        self.service = Service(self.engine)
        optimizer = AdamW(self.model.parameters(), config.optimizer)
        self.learner = Learner(self.model, optimizer, self.sizes.limits)

    def add_role(self, role: ModelRole, source: Source) -> None:
        # The role's memory comes out of the cache's and the activations'.
        available = self._available - check_role(role, source, self.source, self.config)
        self.sizes, self._available = plan_sizes(self.model, self.config, available), available
        self.engine.drop_cache()
        self.engine.scheduler.pool.capacity = self.sizes.cache_pages
        self.learner.limits = self.sizes.limits

        if shares_base(role, source, self.source, self.config):
            self.roles[role.name] = Role(self.model, is_base_of_actor=True)
            return
        model = build_role(role, source, self.config, load=True)
        self.roles[role.name] = Role(model)
        if role.trainable:
            optimizer = AdamW(model.parameters(), role_optimizer(role, self.config.optimizer))
            self._critics[role.name] = Learner(model, optimizer, self.sizes.limits)

    def drop_role(self, name: str) -> None:
        self.roles.pop(name, None)
        self._critics.pop(name, None)

    def generate(
        self, requests: Sequence[tuple[Sequence[int], SamplingParams]]
    ) -> Generator[tuple[int, RolloutSequence], None, None]:
        """Each request's index and output, as it ends."""
        ended: deque[tuple[int, RolloutSequence | Exception]] = deque()

        def listen(index: int, event: TokenEvent | Exception) -> None:
            if outcome := event if isinstance(event, Exception) else event.result:
                ended.append((index, outcome))

        aborts = [self.service.submit(*each, partial(listen, i)) for i, each in enumerate(requests)]
        try:
            for _ in requests:
                while not ended:
                    self.service.pump()
                index, outcome = ended.popleft()
                if isinstance(outcome, Exception):
                    raise outcome
                yield index, outcome
        finally:
            for abort in aborts:
                abort()
            self.service.take_in()

    def score(self, name: str, rows: Sequence[Readouts], scalar: bool) -> list[list[float]]:
        """A role's number at each readout: a log-prob, or what its scalar head gives."""
        role = self._role(name)
        if scalar != (role.model.score is not None):
            kinds = ("log-probs", "values or rewards")
            raise ArenoError(f"The role '{name}' gives {kinds[not scalar]}, not {kinds[scalar]}.")
        for row in rows:
            role.model.check_row(row.sequence)
        with self.service.lock, role.active():
            return score(role.model, rows, self.learner.limits)

    def train(
        self, updates: Updates, loss_fn: LossFn, mini_bs: int | None, default: Draw
    ) -> dict[str, float]:
        """One optimizer step for each list of rows."""
        self._prepare(self.model, updates)
        reports = []
        for rows in updates:
            with self.service.lock:
                try:
                    reports.append(self.learner.update(rows, loss_fn, mini_bs, default))
                finally:  # an interrupt may come just after the weights changed
                    if self.learner.optimizer.steps > self.engine.weight_version:
                        self.engine.publish()
        return combine(reports)

    def train_values(
        self, name: str, updates: Updates, mini_bs: int | None, clip: float, coef: float
    ) -> dict[str, float]:
        self._prepare(self._role(name).model, updates)
        if name not in self._critics:
            raise ArenoError(f"The role '{name}' is not a trainable critic.")
        critic = self._critics[name]
        return combine([update_values(critic, rows, mini_bs, clip, coef) for rows in updates])

    def save(self, folder: Path) -> None:
        if self.lora:
            self.lora.save(self.source, folder)
        else:
            export_model(self.model, self.source, folder)

    def save_state(self, folder: Path) -> None:
        save_state(self.learners, folder / STATE_FOLDER)

    def restore(self, folder: Path) -> None:
        """Goes back to what `save` and `save_state` wrote."""
        if self.lora:
            self.lora.load(folder)
        else:
            fill_weights(self.model, Source(folder))
        load_state(self.learners, folder / STATE_FOLDER)
        self.engine.drop_cache()
        self.engine.weight_version = self.learner.optimizer.steps

    def close(self) -> None:
        """Frees the tensors now: a traceback may keep this object alive for long."""
        self.engine.drop_cache()
        for learner in self.learners.values():
            learner.optimizer.discard_gradients()
            vars(learner.optimizer).pop("moments", None)
        for role in self.roles.values():
            role.model.unused_tensors.clear()
            for parameter in role.model.parameters():
                parameter.data = parameter.new_empty(0)

    @property
    def learners(self) -> dict[str, Learner]:
        return {"actor": self.learner, **self._critics}

    @property
    def updates(self) -> int:
        """Of every role."""
        return sum(learner.optimizer.steps for learner in self.learners.values())

    def _role(self, name: str) -> Role:
        if name not in self.roles:
            raise ArenoError(f"There is no role '{name}'. Add it with ensure_roles.")
        return self.roles[name]

    def _prepare(self, model: Decoder, updates: Updates) -> None:
        self.sizes.check_training_fits()
        rows = [row for rows in updates for row in rows]
        for number, row in enumerate(rows):
            try:
                row.check_alignment()  # its lists may have been edited
                model.check_row(row)
                if len(row.tokens) < 2:
                    raise ArenoError("it needs at least 2 tokens.")
            except ValueError as error:
                raise ArenoError(f"Cannot train on row {number}: {error}") from error
        if not any(row.trained_indices() for row in rows):
            raise ArenoError("No token is left to train on. Check prompt_mask and loss_mask.")
        with self.service.lock:
            self.engine.drop_cache()
