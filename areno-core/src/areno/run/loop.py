"""A run from start to end: check everything, then load, train, evaluate and save."""

import itertools
import math
import random
import signal
import time
from collections.abc import Iterator
from typing import Any

from areno.chat import Chat
from areno.checkpoint.source import Source
from areno.memory import available_bytes
from areno.ops.dispatch import kernels_for
from areno.run.algorithm import Algorithm
from areno.run.config import RunConfig
from areno.run.data import Dataset, Example, read_rows
from areno.run.display import Display
from areno.run.folder import RunFolder
from areno.run.rewards import Reward
from areno.run.sampling import Sample, Sampler, sample_metrics
from areno.run.step import Step
from areno.signals import stops_handled_by, uninterrupted
from areno.sizing import plan_sizes
from areno.trainer import Trainer

_DEFAULT_EPOCHS = 10
_IDLE_STEPS_TO_WARN = 5


class Run:
    def __init__(self, algorithm: Algorithm[Any]) -> None:
        """Finds every fault that can be found without the weights, cheapest first."""
        config: RunConfig = algorithm.config
        self._algorithm, self._config = algorithm, config
        paths = filter(None, (config.dataset_path, config.eval_dataset_path))
        files = [(path, read_rows(path.expanduser())) for path in paths]
        reward = Reward(config.reward_fn_path)
        self._folder = RunFolder(config)

        source, sdk_config = Source(config.ckpt), config.sdk_config()
        model = source.skeleton()
        plan_sizes(model, sdk_config.runtime, available_bytes()).check_training_fits()
        options = {"enable_thinking": False} if config.disable_thinking else {}
        chat = Chat(source.tokenizer, **options)
        context = min(model.config.context_len, config.max_context_len or model.config.context_len)
        limit = min(config.max_prompt_tokens, context - 1)
        self._datasets = [Dataset(path, rows, chat, limit) for path, rows in files]
        self._held_out = [example for dataset in self._datasets[1:] for example in dataset]

        self._trainer = Trainer(config.world_size, source, custom_config=sdk_config)
        self._sampler = Sampler(self._trainer, chat, reward)
        for dataset in self._datasets:
            self._sampler.try_reward(next(iter(dataset)), config.n_samples)

        self._epochs = config.epochs or (None if config.max_steps else _DEFAULT_EPOCHS)
        self._display = Display()
        self._steps_done = self._idle_steps = 0

    def execute(self) -> None:
        display = self._display
        with display, stops_handled_by(signal.default_int_handler):
            display.doing("loading")
            with self._trainer:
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
        before = self._evaluate(show_answers=True)
        if before:
            self._folder.log_metrics(0, sample_metrics(before, "eval"))

        batches = itertools.islice(self._batches(), config.max_steps)
        for batch, following in itertools.pairwise(itertools.chain(batches, [[]])):
            display.doing("training", self._total_steps())
            step, start = Step(config, self._trainer, self._sampler, batch), time.perf_counter()
            number, version = self._steps_done + 1, self._trainer.weight_version
            try:
                self._algorithm.step(step)
                self._steps_done = number
            finally:  # weights that a broken-off step changed are saved under its number
                if self._trainer.weight_version > version:
                    self._steps_done = number
            self._warn_if_idle(step, last=not following)
            metrics = step.metrics | {"time/step_s": time.perf_counter() - start}
            display.step(number, max(number, self._total_steps()), metrics)
            self._folder.log_samples(number, "train", step.samples)
            try:
                if number % config.save_interval == 0:
                    self._folder.save(number, self._trainer)
                due = not following or number % (config.eval_interval or math.inf) == 0
                if due and (after := self._evaluate(show_answers=not following)):
                    metrics |= sample_metrics(after, "eval")
            finally:
                self._folder.log_metrics(number, metrics)
        self._sampler.check_mostly_scored()
        if before:
            display.change(before, after)

    def _warn_if_idle(self, step: Step, last: bool) -> None:
        self._idle_steps = 0 if step.metrics.get("train/computed_tokens") else self._idle_steps + 1
        idle = self._idle_steps
        if idle == _IDLE_STEPS_TO_WARN or (last and _IDLE_STEPS_TO_WARN > idle == self._steps_done):
            self._display.say(
                f"Warning: {idle} steps in a row had nothing to learn from, as no prompt's samples "
                "got differing rewards. Check the reward, or make the task easier."
            )

    def _batches(self) -> Iterator[list[Example]]:
        shuffle = random.Random(self._config.seed) if self._config.shuffle else None
        for _ in range(self._epochs) if self._epochs else itertools.count():
            yield from self._datasets[0].batches(self._config.batch_size, shuffle)

    def _total_steps(self) -> int:
        """It may fall as rows turn out to be too long."""
        per_epoch = math.ceil(len(self._datasets[0]) / self._config.batch_size)
        return min(filter(None, (self._config.max_steps, (self._epochs or 0) * per_epoch)))

    def _evaluate(self, show_answers: bool) -> list[Sample]:
        if not self._held_out:
            return []
        self._display.doing("evaluating", self._total_steps())
        params = self._config.sampling_params().model_copy(update={"greedy": True, "seed": 0})
        samples = self._sampler.sample(self._held_out, 1, params)
        self._folder.log_samples(self._steps_done, "eval", samples)
        self._display.evaluation(self._steps_done, samples, show_answers)
        return samples

    def _finish(self) -> None:
        # Saving comes before any output: after a hang-up, the terminal is gone.
        display, step = self._display, self._steps_done
        if step:
            display.doing("saving")
            self._folder.save(step, self._trainer)
            display.say(
                f"Saved step {step} as {self._folder.path / 'final'} after {display.elapsed}"
            )
        else:
            self._folder.discard()
        for dataset in self._datasets:
            if dataset.too_long:
                display.say(
                    f"Skipped {len(dataset.too_long)} rows of {dataset.path}: their prompts are "
                    f"longer than {dataset.limit} tokens (--max-prompt-tokens)."
                )
