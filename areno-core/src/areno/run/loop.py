"""A run from start to end: load, train, evaluate and save."""

import itertools
import math
import random
import signal
import time
from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any

from areno.ops.dispatch import kernels_for
from areno.run.algorithm import Algorithm
from areno.run.config import RunConfig
from areno.run.data import Example, Feed
from areno.run.display import Display, Evaluation
from areno.run.preflight import Given, open_inputs
from areno.run.step import Step
from areno.signals import stops_handled_by, uninterrupted

_DEFAULT_EPOCHS = 10
_IDLE_STEPS_TO_WARN = 5


class Run:
    def __init__(self, algorithm: Algorithm[Any], given: Given | None = None) -> None:
        config: RunConfig = algorithm.config
        self._algorithm, self._config, self._given = algorithm, config, given or Given()
        self._inputs = inputs = open_inputs(algorithm, self._given)
        self._trainer, self._folder = inputs.trainer, inputs.folder
        self._held_out = [example for dataset in inputs.datasets[1:] for example in dataset]
        self._epochs = config.epochs or (None if config.max_steps else _DEFAULT_EPOCHS)
        algorithm.check_length(self._total_steps())
        self._display = Display()
        self._steps_done = self._idle_steps = 0

    def execute(self) -> None:
        display, trainer = self._display, self._trainer
        with display, stops_handled_by(signal.default_int_handler):
            display.doing("loading")
            trainer.init()
            with nullcontext() if self._given.trainer else trainer:
                trainer.ensure_roles({role.name: role for role in self._inputs.roles})
                self._folder.open()
                display.say(f"Training {self._config.ckpt} with {self._config.algo}")
                if not kernels_for("cpu").ops:
                    display.say("Running on plain PyTorch, which is slower: see `areno check`.")
                try:
                    self._train()
                finally:
                    # Also after an error or an interrupt: the steps so far are not lost.
                    with uninterrupted():
                        self._finish()

    def _train(self) -> None:
        config, display = self._config, self._display
        display.doing("preparing")
        start = time.perf_counter()
        self._algorithm.prepare(self._step(batch) for batch in self._every_example())
        metrics = {"time/prepare_s": time.perf_counter() - start}
        before = after = self._evaluate(show_answers=True)
        if before:
            self._folder.log_metrics(0, before.metrics)

        feed, last = Feed(self._batches(self._epochs)), False
        while not last:
            display.doing("training", self._total_steps())
            step = self._step(feed.take(), self._steps_done + 1, feed)
            metrics |= self._take_step(step)
            last = not feed or step.number == config.max_steps
            try:
                total = step.number if last else max(step.number + 1, self._total_steps())
                display.step(step.number, total, metrics)
                self._warn_if_idle(step, last)
                self._folder.log_samples(step.number, "train", step.samples)
                if step.number % config.save_interval == 0:
                    self._folder.save(step.number, self._trainer)
                due = last or step.number % (config.eval_interval or math.inf) == 0
                if due and (after := self._evaluate(show_answers=last)):
                    metrics |= after.metrics
            finally:
                self._folder.log_metrics(step.number, metrics)
            metrics = {}
        self._inputs.sampler.check_mostly_scored()
        if before and after:
            display.change(before, after)

    def _step(self, examples: list[Example], number: int = 0, feed: Feed | None = None) -> Step:
        take = list if feed is None else feed.take
        sampler, loss = self._inputs.sampler, self._given.loss_fn
        return Step(examples, number, self._trainer, self._config, sampler, take, loss)

    def _take_step(self, step: Step) -> dict[str, float]:
        version, start = self._trainer.weight_version, time.perf_counter()
        try:
            self._algorithm.step(step)
            self._steps_done = step.number
        finally:  # weights that a broken-off step changed are saved under its number
            if self._trainer.weight_version > version:
                self._steps_done = step.number
        return step.metrics | {"time/step_s": time.perf_counter() - start}

    def _warn_if_idle(self, step: Step, last: bool) -> None:
        busy = any(count for key, count in step.metrics.items() if key.endswith("computed_tokens"))
        idle = self._idle_steps = 0 if busy else self._idle_steps + 1
        if idle == _IDLE_STEPS_TO_WARN or (last and _IDLE_STEPS_TO_WARN > idle == self._steps_done):
            self._display.say(
                f"Warning: {idle} steps in a row had nothing to learn from: every advantage was "
                "zero. With a reward, that means each prompt's samples all scored the same."
            )

    def _batches(self, epochs: int | None) -> Iterator[list[Example]]:
        shuffle = random.Random(self._config.seed) if self._config.shuffle else None
        for _ in range(epochs) if epochs else itertools.count():
            yield from self._inputs.datasets[0].batches(self._config.batch_size, shuffle)

    def _every_example(self) -> Iterator[list[Example]]:
        yield self._held_out
        yield from itertools.islice(self._batches(epochs=1), self._config.max_steps)

    def _total_steps(self) -> int:
        """It may fall as rows turn out to be too long."""
        per_epoch = math.ceil(len(self._inputs.datasets[0]) / self._config.batch_size)
        return min(filter(None, (self._config.max_steps, (self._epochs or 0) * per_epoch)))

    def _evaluate(self, show_answers: bool) -> Evaluation | None:
        if not self._held_out:
            return None
        self._display.doing("evaluating", self._total_steps())
        step = self._step(self._held_out)
        measures = self._algorithm.evaluate(step)
        metrics = {key: value for key, value in step.metrics.items() if key.startswith("eval/")}
        metrics |= {f"eval/{name}": value for name, value in measures.items()}
        result = Evaluation(len(self._held_out), step.samples, measures, metrics)
        self._folder.log_samples(self._steps_done, "eval", step.samples)
        self._display.evaluation(self._steps_done, result, show_answers)
        return result

    def _finish(self) -> None:
        # Saving comes before any output: after a hang-up, the terminal is gone.
        display, step = self._display, self._steps_done
        if step:
            display.doing("saving")
            self._folder.save(step, self._trainer)
            final = self._folder.path / "final"
            display.say(f"Saved step {step} as {final} after {display.elapsed}")
        else:
            self._folder.discard()
        for dataset in self._inputs.datasets:
            if dataset.too_long:
                display.say(
                    f"Skipped {len(dataset.too_long)} rows of {dataset.path}: they are longer "
                    f"than {dataset.limit} tokens ({dataset.limit_flag})."
                )
