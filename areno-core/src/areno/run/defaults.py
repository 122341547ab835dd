"""Chooses the settings that the user left open, from the algorithm's `Defaults`."""

import math
import re
from collections.abc import Iterator
from typing import Any

from areno.base.errors import ArenoError
from areno.chat.chat import Chat
from areno.checkpoint.build import build_skeleton
from areno.checkpoint.embeddings import untrained_tokens
from areno.checkpoint.source import Source
from areno.hardware.device import Placement
from areno.lora.plan import read_settings
from areno.run.algorithm import Algorithm
from areno.run.notices import counted
from areno.settings.groups import flag
from areno.settings.run import ACCUMULATION_ROWS, RunConfig
from areno.trainer.memory_plan import MemoryPlan

# AdamW moves every weight by about the rate, so a layer's output moves in proportion to its width.
_REFERENCE_WIDTH, _LEAST_WIDTH = 4096, 512
_FEWEST_STEPS_AT_A_LARGER_BATCH = 256
# A GPU decodes this many sequences in little more time than a few, so a step on it is worth more.
_SAMPLES_THAT_FILL_A_GPU, _FEWEST_STEPS_TO_FILL_GPUS = 256, 64
_MOST_EPOCHS = 10
# The plan reserves memory for a whole chunk of logits, which a row this short does not take.
_ALWAYS_TRIED_TOKENS = 256
_HELD_OUT_SHARE, _FEWEST_TO_HOLD_OUT, _MOST_HELD_OUT = 0.1, 20, 200
_NEED_HELD_OUT_ROWS = ("early_stopping_patience", "eval_interval", "eval_reward")


def choose_held_out(algorithm: Algorithm[Any], rows: int) -> None:
    config: RunConfig = algorithm.config
    has_own = type(algorithm).evaluate is not Algorithm.evaluate
    can_evaluate = has_own or config.rollout_plan().is_scored
    if config.is_open("eval_share") and not config.holds_rows_out:
        share = _HELD_OUT_SHARE if can_evaluate and rows >= _FEWEST_TO_HOLD_OUT else 0.0
        most = _MOST_HELD_OUT
        if config.max_steps:  # a short trial should not spend its time on evaluation
            batch = (
                algorithm.defaults.batch_size if config.is_open("batch_size") else config.batch_size
            )
            most = min(most, max(8, config.max_steps * batch * _samples_of_a_row(config) // 4))
        limit = {"eval_rows": most} if share * rows > most else {}
        config = algorithm.config = config.with_defaults(eval_share=share, **limit)
    asked = [key for key in _NEED_HELD_OUT_ROWS if dict(config).get(key)]
    asked = [key for key in asked if key not in config.chosen]
    if config.rollback_threshold is not None:
        asked.append("rollback_threshold")
    if asked and not config.holds_rows_out:
        raise ArenoError(
            f"{flag(asked[0])} needs held-out rows, and this run has none. Give "
            "--eval-dataset-path, --eval-share or --eval-rows."
        )


def choose_for_model(algorithm: Algorithm[Any], source: Source, rows: int) -> None:
    """Chooses the precision, the rate and the batch, which the plan of memory depends on."""
    config: RunConfig = algorithm.config
    defaults, sdk_config = algorithm.defaults, config.sdk_config()
    placement = Placement.of(sdk_config.runtime)
    if config.dtype == "auto":
        config = config.with_chosen(dtype=str(placement.dtype).removeprefix("torch."))

    width = max(build_skeleton(source).config.hidden_size, _LEAST_WIDTH)
    lr = defaults.lr * _REFERENCE_WIDTH / width
    if lora := sdk_config.lora:  # ten times at an alpha of 32: "LoRA Without Regret", 2025
        saved = read_settings(lora.adapter_path.expanduser()) if lora.adapter_path else {}
        lr *= min(20, max(5, 10 * 32 / (saved.get("lora_alpha") or lora.alpha)))
    config = config.with_defaults(lr=max(float(f"{lr:.2g}"), config.min_lr or 0))

    samples = config.rollout_plan().n_samples
    replicas = max(sdk_config.replicas, sdk_config.sampling_replicas * bool(samples))
    most = min(rows / _FEWEST_STEPS_AT_A_LARGER_BATCH, 4 * defaults.batch_size * replicas)
    if placement.on_gpu:
        filling = _SAMPLES_THAT_FILL_A_GPU / samples if samples else defaults.batch_size
        most = max(most, min(rows / _FEWEST_STEPS_TO_FILL_GPUS, filling * replicas))
    batch = defaults.batch_size
    while 2 * batch <= most:
        batch *= 2
    algorithm.config = config.with_defaults(batch_size=math.ceil(batch / replicas) * replicas)


def choose_longest_row(algorithm: Algorithm[Any], memory: MemoryPlan, context: int) -> None:
    """Limits rows to what memory holds, if a pair of whole contexts would not fit. The limit is a
    setting so that a resumed run skips the same rows, whatever memory is free by then."""
    config: RunConfig = algorithm.config
    longest, context = memory.longest_row, min(context, config.max_context_len or context)
    if (plan := config.rollout_plan()).n_samples and not plan.max_cache_tokens:
        longest = min(longest, memory.cache_tokens * 9 // 10)  # its size is set later
    longest = max(longest, _ALWAYS_TRIED_TOKENS)
    algorithm.config = config.with_defaults(
        max_row_tokens=longest if longest < 2 * context else None
    )


def choose_length(
    algorithm: Algorithm[Any], rows: int, held_out: int, row_sequences: float
) -> None:
    """Chooses the passes, the schedule and when to evaluate. `rows` are those fit to train on, and
    each gives `row_sequences` sequences on average. Some sample sources have no rows."""
    config: RunConfig = algorithm.config
    if rows and not config.max_steps:
        epochs = math.ceil(math.sqrt(algorithm.defaults.one_pass_rows / rows))
        config = config.with_defaults(epochs=min(epochs, _MOST_EPOCHS))
    steps = total_steps(config, rows)
    config = algorithm.config = config.with_defaults(**algorithm.defaults_for(steps))

    samples = _samples_of_a_row(config)
    if held_out:
        cheap = math.ceil(2 * held_out / (config.batch_size * samples))  # a sixth of the time
        config = config.with_defaults(eval_interval=max(5, cheap, min(math.ceil(steps / 4), 100)))

    if config.lr_decay_style != "constant":
        updates = algorithm.updates_in(steps)
        if count := config.gradient_accumulation_steps:
            sequences = min(config.batch_size, rows or math.inf) * samples * row_sequences
            updates *= math.ceil(sequences / (count * (config.mini_bs or ACCUMULATION_ROWS)))
        config = config.with_defaults(
            min_lr=float(f"{config.lr / 10:.6g}"),
            lr_decay_steps=updates and max(updates, config.lr_warmup_steps + 1),
        )
        config = config.with_defaults(lr_warmup_steps=min(updates, config.lr_decay_steps) // 20)
    algorithm.config = config


def choose_trained_stop(algorithm: Algorithm[Any], source: Source, chat: Chat) -> None:
    """Has new adapters train the token that ends a turn, if the model never has, as a base model
    may not. A frozen head cannot tell such a token from others, so no reply would end."""
    config: RunConfig = algorithm.config
    named = f"{config.lora_target_modules} {config.lora_modules_to_save}"
    trains_head = re.search("embed|lm_head|wte", named)
    if (
        config.lora_rank
        and config.is_open("lora_trainable_tokens")
        and chat.template
        and not trains_head
    ):
        stop = {*chat.encode(chat.chat_template.stop_after(is_call=False))} - {*source.added_tokens}
        if tokens := sorted(untrained_tokens(source, stop)):
            names = ",".join(chat.decode([token]) for token in tokens)
            algorithm.config = config.with_chosen(lora_trainable_tokens=names)


def total_steps(config: RunConfig, rows: int) -> int:
    """Returns the run's number of steps, or 0 if it has no end."""
    by_epochs = (config.epochs or 0) * math.ceil(rows / config.batch_size)
    return min(filter(None, (config.max_steps, by_epochs)), default=0)


def opening_lines(config: RunConfig, rows: int, held_out: int) -> Iterator[str]:
    steps, optimizer = total_steps(config, rows), config.sdk_config().optimizer
    warmup, decay = optimizer.lr_warmup_steps, optimizer.lr_decay_steps
    rate = f"{config.lr:g} after {warmup} of warm-up" if warmup else f"{config.lr:g}"
    if optimizer.lr_decay_style != "constant" and decay:
        rate += f", falling to {optimizer.min_lr:g} by update {decay}"
    batch = counted(min(rows, config.batch_size), "row")
    if n_samples := config.rollout_plan().n_samples:
        batch = f"{batch} x {n_samples} samples" if rows else f"{config.batch_size} episodes"
    length = counted(steps, "step") if steps else "Steps"
    yield f"{length} of {batch}, at a learning rate of {rate}."

    kept = f"the newest {config.keep_checkpoints}" if config.keep_checkpoints else "all"
    if held_out:
        when = f"every {config.eval_interval} steps" if config.eval_interval else "before and after"
        yield f"{counted(held_out, 'held-out row')}, scored {when}."
        kept = f"{kept} and the best" if config.keep_checkpoints else kept
    yield f"Checkpoints kept: {kept}."
    lists = {k: v if isinstance(v, tuple) else [v] for k, v in config.chosen.items() if v}
    if chosen := [f"{flag(key)} {value}" for key, values in lists.items() for value in values]:
        yield f"Chosen for this run: {' '.join(chosen)}"

    if config.gradient_accumulation_steps:
        yield (
            "Warning: --gradient-accumulation-steps cuts a step into several updates here, and "
            "does not enlarge the batch as in TRL. For a larger batch, raise --batch-size alone."
        )
    elif 0 < steps <= warmup:
        yield "Warning: the run ends before its warm-up does. Lower --lr-warmup-steps."
    if not config.lr:
        yield "Warning: --lr is 0, so nothing will be learned."


def _samples_of_a_row(config: RunConfig) -> int:
    return config.rollout_plan().n_samples or 1
