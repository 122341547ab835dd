"""The training loop: it loads or resumes, trains, evaluates and saves."""

import itertools
import json
import math
import random
import signal
import threading
import time
import zlib
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from areno.base.errors import ArenoError, Diverged
from areno.base.records import METRICS_FILE, SOURCE_FOLDER, Line, read_lines
from areno.base.secrets import quoted_error
from areno.base.signals import StopRequests, stops_handled_by, uninterrupted
from areno.base.status import State, read_status
from areno.base.watchdog import watched
from areno.data.dataset import BatchQueue, Position
from areno.data.examples import Example
from areno.distributed.launcher import run_worker_if_launched
from areno.lora.plan import WEIGHTS_FILE
from areno.ops.dispatch import kernels_for
from areno.rollout.pipeline import DatasetRollouts, SourceRollouts, StepRollouts
from areno.run import dry_run
from areno.run.algorithm import Algorithm, CustomLoop
from areno.run.defaults import opening_lines, total_steps
from areno.run.display import Display, Evaluation
from areno.run.logger import RunLogger
from areno.run.notices import implementation, unlearnable_stop
from areno.run.preflight import Inputs, Overrides, open_inputs
from areno.run.resuming import as_started
from areno.run.step import Step
from areno.run.storage.best_checkpoint import Ranking
from areno.run.storage.checkpoints import Progress
from areno.run.storage.folder import RunFolder
from areno.run.storage.saving import Saver, check_room
from areno.settings.run import RunConfig
from areno.trainer.trainer import Trainer, trainer_for
from areno.trainer.worker import seed_everything

_CHOOSE_ROWS = " and the same --eval-rows, --eval-share, --mix and --max-rows"


def execute(
    algorithm: Algorithm[Any], given: Overrides | None = None, may_be_killed: bool = False
) -> Path | None:
    """Carries a run out. If it `may_be_killed`, as a command may and a notebook may not, a second
    stop signal ends the process even if it is stuck."""
    if isinstance(algorithm, CustomLoop):
        algorithm.run()
        return None
    given, display = given or Overrides(), Display()
    if not algorithm.config.dry_run:
        run_worker_if_launched()
    why = algorithm._why_chosen
    opening = [f"The algorithm is {algorithm.config.algo}, since {why}."] if why else []
    if not given.trainer and (started := as_started(algorithm.config)) is not algorithm.config:
        algorithm = type(algorithm)(started)
    if given.loss_fn:
        given = replace(given, loss_fn=algorithm.adapt_loss(given.loss_fn))
    config, ranking = algorithm.config, Ranking.of(algorithm)
    with ExitStack() as stack:
        stack.enter_context(stops_handled_by(signal.default_int_handler))
        folder = None if config.dry_run else stack.enter_context(RunFolder(config, display.notice))
        answer_signals = None
        if folder and may_be_killed and threading.current_thread() is threading.main_thread():
            answer_signals = stack.enter_context(watched(folder.path))
        inputs = open_inputs(algorithm, given, display, stack)
        config, rows = algorithm.config, inputs.datasets[0].usable_rows
        if total := total_steps(config, rows):
            algorithm.check_length(total)
        opening += opening_lines(config, rows, len(inputs.held_out))
        if folder is None:
            display.say("\n".join([*opening, *dry_run.describe(config, inputs)]))
            return None
        trainer = given.trainer or trainer_for(inputs.driver)
        folder.settle(config, ranking)
        run = Run(algorithm, inputs, folder, display, trainer, given)
        if step := run.has_ended_at():
            display.say(
                f"{folder.path} ended at step {step}, and is left as it is. To train on, raise "
                "--max-steps or --epochs, and any --early-stopping-patience."
            )
            return folder.path
        for line in opening:
            display.notice(line)
        stack.enter_context(display)
        if not given.trainer:
            stack.callback(trainer.close)
        stack.callback(run.close)
        run.execute(answer_signals)
        return folder.path


def _ending(error: BaseException | None, is_stopped: bool) -> tuple[State, str]:
    """The reason is shared with the report, so it quotes no message but a divergence's."""
    if error is None:
        return "stopped early" if is_stopped else "finished", ""
    if isinstance(error, KeyboardInterrupt):
        return "interrupted", ""
    if isinstance(error, Diverged):
        return "diverged", str(error).partition(". ")[0].rstrip(".") + "."
    return "failed", type(error.__cause__ or error).__name__


class Run:
    def __init__(
        self,
        algorithm: Algorithm[Any],
        inputs: Inputs,
        folder: RunFolder,
        display: Display,
        trainer: Trainer,
        given: Overrides,
    ) -> None:
        config: RunConfig = algorithm.config
        self._algorithm, self._config, self._inputs = algorithm, config, inputs
        self._folder, self._display, self._loss = folder, display, given.loss_fn
        self._callbacks, self._is_stopped = given.callbacks, False
        self._collector, self._source = inputs.collector, inputs.collector.source
        self._driver, self._trainer = inputs.driver, trainer  # algorithms get the trainer
        self._logger = RunLogger(config, folder, display)
        self._progress = self._starting_point()
        kind = DatasetRollouts if self._source.reads_dataset else SourceRollouts
        self._rollouts = kind(self._collector, self._queue(), config.seed, self._progress.rollouts)
        self._stops = StopRequests(lambda: self._driver.updates.total() > self._settled_updates)
        self._saver = Saver(folder, self._driver, display.say)
        self._saver.last_saved = self._resumed_step = self._progress.step

    def close(self) -> None:
        self._saver.close()

    @property
    def _total_steps(self) -> int:
        """Returns the run's number of steps, which may fall as rows turn out to be too long."""
        rows = self._inputs.datasets[0]
        return total_steps(self._config, min(len(rows), rows.usable_rows))

    def has_ended_at(self) -> int | None:
        """Returns the last step, if a resumed run has nothing left to do."""
        step, status = self._progress.step, read_status(self._folder.path)
        if not step or (status and status.state not in ("finished", "stopped early")):
            return None
        metrics = [line for line, _ in read_lines(self._folder.path / METRICS_FILE)]
        has_stalled = self._folder.ranking.has_stalled(
            metrics, self._config.early_stopping_patience
        )
        is_logged = [line["step"] for line in metrics[-1:]] == [step]
        return step if is_logged and (has_stalled or self._is_complete()) else None

    def _is_complete(self) -> bool:
        is_last = self._progress.step >= (self._config.max_steps or math.inf)
        return is_last or (self._source.reads_dataset and not self._rollouts.queue)

    def _queue(self) -> BatchQueue:
        position, traded = self._progress.position, self._progress.traded
        batches = self._batches(self._config.epochs, position)
        return BatchQueue(self._inputs.datasets[0].rearranged(batches, traded), position, traded)

    def execute(self, answer_signals: Callable[[], None] | None) -> None:
        display, left = self._display, (self._total_steps or math.inf) - self._progress.step
        check_room(self._config, self._folder, self._inputs.memory.checkpoint_bytes, left)
        display.doing("loading")
        self._driver.start()
        for role in self._inputs.roles:
            self._driver.ensure_role(role)
        self._driver.while_waiting = self._collector.advance
        model = self._driver.local.model
        placement = model.placement
        base = f", over {model.weight_format.name} weights" if model.weight_format else ""
        display.say(f"Training {self._config.ckpt} with {self._config.algo}, {placement}{base}")
        display.say(implementation(self._driver.source))
        kernels = kernels_for(placement.device.type)
        if not (kernels.ops and placement.activation_dtype in kernels.dtypes):
            remedy = "its kernels take another --dtype" if kernels.ops else "see `areno check`"
            display.say(f"Running on plain PyTorch, which is slower: {remedy}.")

        if self._driver.config.lora:
            for warning in unlearnable_stop(self._driver.source, self._collector.chat, model):
                display.notice(warning)

        display.doing("preparing")
        start = time.perf_counter()
        self._seed_everything(0)
        # This runs on the starting weights even on a resume, because they may be the reference.
        self._algorithm.prepare(self._step(batch) for batch in self._every_example())
        metrics = {"time/prepare_s": time.perf_counter() - start}
        if step := self._progress.step:
            self._driver.restore(self._folder.checkpoints.path(step))
            self._algorithm.state = json.loads(json.dumps(self._progress.algorithm))
            display.say(f"Resumed after step {step}")
        self._settled_updates = self._driver.updates.total()

        with closing(self._logger), ExitStack() as stack:
            self._logger.open(step, self._progress.inputs)
            try:
                self._open_source(stack)
                stack.enter_context(stops_handled_by(self._stops.on_signal))
                self._train(metrics)
            except BaseException as error:  # the steps so far are not lost
                if answer_signals:
                    answer_signals()
                self._finish(error)
                raise
            self._finish(None)

    def _open_source(self, stack: ExitStack) -> None:
        folder = self._folder.absolute / SOURCE_FOLDER
        stack.enter_context(self._source.opened(folder, self._progress.feed))
        saved = deque([self._progress], maxlen=2)

        def on_saved(progress: Progress) -> None:
            if progress.step != saved[-1].step:  # a damaged checkpoint yields to the one before
                saved.append(progress)
                self._source.forget(saved[0].feed)

        self._saver.on_saved = on_saved

    def _starting_point(self) -> Progress:
        folder, inputs = self._folder, self._inputs
        now = {
            "--dataset-path": inputs.fingerprint,
            "--chat-template": zlib.crc32(inputs.template.encode()),
            "--ckpt": self._driver.source.weights_checksum(tails_only=True),
        }
        if (lora := self._driver.config.lora) and lora.adapter_path:  # it may be the reference
            start = lora.adapter_path.expanduser() / WEIGHTS_FILE
            now["--ckpt or --lora-adapter-path"] = self._driver.source.weights_checksum(start)
        weights = self._driver.source.weights_checksum()
        progress = folder.checkpoints.newest(self._display.notice)
        if progress is None:
            return Progress(inputs=now, weights_checksum=weights)
        if changes := folder.changes():
            self._display.notice(f"Changed since the run began: {', '.join(changes)}")
        other_weights = progress.weights_checksum not in (None, weights)
        for name, fingerprint in now.items():
            has_changed = progress.inputs.get(name, fingerprint) != fingerprint
            if has_changed or (name == "--ckpt" and other_weights):
                also = _CHOOSE_ROWS if name == "--dataset-path" else ""
                raise ArenoError(
                    f"{name} does not hold what {folder.path} was started with. Give the same "
                    f"one{also}, or start a new run from {folder.path / 'final'}."
                )
        return progress

    def _train(self, metrics: dict[str, float]) -> None:
        def ended() -> bool:
            return self._is_stopped or self._is_complete()

        before = None
        if not self._progress.step:
            if before := self._evaluate(show_answers=True):
                if self._config.rollback_threshold is not None:
                    self._try_to_save()
                self._log_metrics(0, before.metrics)
                self._call_back(0, before.metrics)
        elif not self._folder.has_logged(self._progress.step):
            self._close_step(ended())
        after = None
        while not ended():
            self._display.doing("training", self._total_steps, self._progress.step)
            step = self._take_step(metrics)
            total = self._total_steps
            total = step.number if ended() else total and max(step.number + 1, total)
            self._logger.show_step(step, total, self._progress.metrics)
            after, metrics = self._close_step(ended()), {}
        self._collector.rewards.check_mostly_scored(at_end=True)
        if before and after:
            self._display.change(before, after)

    def _take_step(self, metrics: dict[str, float]) -> Step:
        start, number = time.perf_counter(), self._progress.step + 1
        self._seed_everything(number)
        self._collector.metadata = {
            "steps_done": number - 1,
            "total_steps": self._total_steps,
        }
        examples, of_source = self._rollouts.start_step(number, self._config.max_steps)
        step, whole = self._step(examples, number), False
        step.metrics |= of_source
        try:
            self._algorithm.step(step)
            whole = True
        finally:  # a step that an error interrupted still counts if it changed any weights
            if whole or self._driver.updates.total() > self._settled_updates:
                metrics = metrics | step.metrics | {"time/step_s": time.perf_counter() - start}
                self._settle(step, metrics)
        self._stops.raise_if_any()
        return step

    @uninterrupted()
    def _settle(self, step: Step, metrics: dict[str, float]) -> None:
        self._progress = Progress(
            step=step.number,
            position=self._rollouts.queue.position,
            traded=self._rollouts.queue.traded,
            rollouts=self._rollouts.seeds_drawn,
            algorithm=json.loads(json.dumps(self._algorithm.state)),
            feed=self._source.state(),
            metrics={key: v.item() if hasattr(v, "item") else v for key, v in metrics.items()},
            inputs=self._progress.inputs,
            weights_checksum=self._progress.weights_checksum,
        )
        self._settled_updates = self._driver.updates.total()
        self._log_samples("train", step)

    def _log_samples(self, split: str, step: Step) -> None:
        summaries = (sample.summary() for sample in step.samples)
        self._folder.log_samples(self._progress.step, split, summaries)

    def _close_step(self, last: bool) -> Evaluation | None:
        config, step, metrics = self._config, self._progress.step, self._progress.metrics
        if not (is_scheduled := last or step % (config.eval_interval or math.inf) == 0):
            self._call_back(step, metrics)  # now, so that a step that they stop at is evaluated
        last = last or self._is_stopped
        due = is_scheduled or last
        may_roll_back = due and config.rollback_threshold is not None
        if step % config.save_interval == 0 and not may_roll_back:
            self._try_to_save()
        if evaluation := self._evaluate(show_answers=last) if due else None:
            metrics = {**metrics, **evaluation.metrics}
            if may_roll_back and self._roll_back(metrics):
                metrics["train/rolled_back"] = 1
            so_far = [*self._folder.metrics, {"step": step, **metrics}]
            if may_roll_back or self._folder.ranking.best_step(so_far) == step:
                self._try_to_save()
        self._log_metrics(step, metrics)
        if is_scheduled:
            self._call_back(step, metrics)
        self._saver.tidy(step)
        return evaluation

    def _log_metrics(self, step: int, metrics: Mapping[str, float]) -> None:
        self._logger.log_metrics(step, metrics)
        patience = self._config.early_stopping_patience
        if self._folder.ranking.has_stalled(self._folder.metrics, patience):
            self._display.say(f"Stopping early: {patience} evaluations have not beaten the best.")
            self._is_stopped = True

    def _call_back(self, step: int, metrics: Mapping[str, float]) -> None:
        for callback in self._callbacks:
            self._is_stopped |= callback({"step": step, **metrics}) is True

    @uninterrupted()
    def _roll_back(self, metrics: Line) -> bool:
        """Restores the best weights and their optimizer state, if the present ones are too bad."""
        checkpoints = self._folder.checkpoints
        saved = [line for line in self._folder.metrics if checkpoints.path(line["step"]).exists()]
        threshold = self._config.rollback_threshold
        if (best := self._folder.ranking.step_to_return_to(saved, metrics, threshold)) is None:
            return False
        self._rollouts.drop_ahead()
        self._driver.restore(checkpoints.path(best))
        checkpoints.discard(self._progress.step, best)  # a run that stopped here saved it unjudged
        self._settled_updates = self._driver.updates.total()
        self._display.say(
            f"The held-out result has fallen, so the weights are step {best}'s again."
        )
        return True

    def _try_to_save(self) -> None:
        if fault := self._saver.save(self._progress):  # stopping would not save the step either
            where = f"step {self._progress.step} was not saved in {self._folder.path}"
            self._display.say(f"Warning: {where}. {fault} The run goes on.")

    def _step(self, examples: list[Example], number: int = 0) -> Step:
        rollouts = self._rollouts if number else StepRollouts(self._collector)
        parts = self._trainer, self._driver, self._config, rollouts, self._inputs.datasets[0]
        return Step(examples, number, *parts, self._loss)

    def _seed_everything(self, step: int) -> None:
        """Seeds users' losses and advantages afresh at each step, so no RNG state is saved."""
        seed_everything(random.Random(f"{self._config.seed} {step}").getrandbits(32))

    def _batches(
        self, epochs: int | None, start: Position = (0, 0)
    ) -> Iterator[tuple[list[Example], Position]]:
        seed = self._config.seed if self._config.shuffle else None
        return self._inputs.datasets[0].batches(self._config.batch_size, seed, epochs, start)

    def _every_example(self) -> Iterator[list[Example]]:
        yield self._inputs.held_out
        config, (epoch, taken), count = self._config, self._progress.position, None
        if config.max_steps and not epoch:  # the steps so far may have had another batch size
            left = max(0, config.max_steps - self._progress.step)
            count = math.ceil(taken / config.batch_size) + left
        # The batches are the first epoch's even on a resume, so that they give the same bits.
        needed = self._rows_to_come()
        rows = self._inputs.datasets[0].usable_rows
        self._display.doing(
            "preparing", len(needed) or min(rows, (count or rows) * config.batch_size)
        )
        for batch, _ in itertools.islice(self._batches(epochs=1), count):
            if wanted := sum(not needed or example.index in needed for example in batch):
                yield batch
                self._display.advance(wanted)

    def _rows_to_come(self) -> set[int]:
        """Returns the rows that a resumed run has to prepare. An empty set stands for all."""
        if not (self._progress.step and self._algorithm.prepares_each_row):
            return set()
        left = (self._config.max_steps or math.inf) - self._progress.step
        two_passes = 2 * math.ceil(len(self._inputs.datasets[0]) / self._config.batch_size)
        queue = self._queue()
        return {each.index for _ in range(int(min(left, two_passes))) for each in queue.take()}

    def _evaluate(self, show_answers: bool) -> Evaluation | None:
        if not (held_out := self._inputs.held_out):
            return None
        if not self._progress.step:
            self._display.say(f"Evaluating {len(held_out)} held-out rows before training.")
        self._display.doing("evaluating", self._total_steps, self._progress.step)
        step = self._step(held_out)
        measures = self._algorithm.evaluate(step)
        if (wanted := self._algorithm.metric_for_best) and wanted not in measures:
            raise ArenoError(f"`metric_for_best` is {wanted!r}, which `evaluate` did not return.")
        if questions := self._inputs.questions:
            step.sample(questions)
        metrics = {f"eval/{name}": value for name, value in measures.items()}
        metrics |= {key: value for key, value in step.metrics.items() if key.startswith("eval/")}
        metrics["eval/rows"] = len(held_out)
        result = Evaluation(len(held_out), step.samples, measures, metrics)
        self._log_samples("eval", step)
        self._display.evaluation(self._progress.step, result, show_answers)
        return result

    @uninterrupted()
    def _finish(self, error: BaseException | None) -> None:
        """Saves and sums up, after the `error` that stopped the run if there was one."""
        try:
            self._save_and_sum_up(error)
        except BaseException as later:
            error = later
            raise
        finally:
            state, reason = _ending(error, self._is_stopped)
            self._folder.set_status(state, self._progress.step, reason)

    def _save_and_sum_up(self, error: BaseException | None) -> None:
        step, saver = self._progress.step, self._saver
        if self._driver.workers.lost:  # a lost rank took its shard of the state with it
            self._display.say(f"Add --resume to go on from step {saver.last_saved}.")
        elif step:
            self._display.doing("saving")
            try:
                fault = saver.save(self._progress)
            except Diverged:
                if saver.last_saved == self._resumed_step:
                    self._folder.restore_settings()
                raise
            # What follows an error may be worse than it looks, so it displaces no checkpoint.
            if error is None or isinstance(error, KeyboardInterrupt):
                saver.tidy(step)
            if fault:
                fault = f"Step {step} could not be saved in {self._folder.path}. {fault}"
                if isinstance(error, Exception):
                    fault += f" The run had stopped on this error: {quoted_error(repr(error))}"
                raise ArenoError(fault)
            if error is None and "keep_checkpoints" not in self._config.model_fields_set:
                self._folder.checkpoints.keep_result()
            self._logger.sum_up(step, stopped=error is not None)
        elif isinstance(error, KeyboardInterrupt):
            self._display.say("No step had finished, so nothing was saved.")
        self._logger.count_skipped(self._inputs.datasets)
