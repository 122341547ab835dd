"""This module says how fast a run will learn, and warns of settings with which it cannot."""

from collections.abc import Iterator

from areno.run.config import RolloutConfig, RunConfig

_LEAST_LORA_RATE = 1e-5
# AdamW moves a weight by about the rate in each update, and weights are about 0.02 in size.
_LEAST_TOTAL_MOVEMENT = 1e-4


def too_low_for_lora(rate: float) -> str | None:
    remark = f"LoRA learns next to nothing at --lr {rate:g}. Try 1e-4 to 1e-3."
    return remark if rate < _LEAST_LORA_RATE else None


def schedule(config: RunConfig, steps: int, rows: int) -> Iterator[str]:
    """`steps` is 0 for a run that has no end. `rows` is the size of the training set."""
    optimizer = config.sdk_config().optimizer
    warmup, decay = optimizer.lr_warmup_steps, optimizer.lr_decay_steps
    decays = optimizer.lr_decay_style != "constant" and decay > 0
    rate = f"{config.lr:g}" + f" after {warmup} of warm-up" * bool(warmup)
    rate += f", falling to {optimizer.min_lr:g} by update {decay}" * decays
    rows = min(rows, config.batch_size)
    batch = f"{rows} row{'s' * (rows > 1)}"
    if isinstance(config, RolloutConfig):
        batch = f"{batch} x {config.n_samples} samples"
    batch = batch if config.dataset_path else f"{config.batch_size} episodes"
    count = f"{steps} step{'s' * (steps > 1)}" if steps else "Steps"
    yield f"{count} of {batch}, at a learning rate of {rate}."

    if config.gradient_accumulation_steps:
        yield (
            "Warning: --gradient-accumulation-steps cuts a step into several updates here, and "
            "does not enlarge the batch as in TRL. For a larger batch, raise --batch-size alone."
        )
        return  # a step's number of updates is then not known
    has_lora = config.lora_rank or config.lora_adapter_path
    if not config.lr:
        yield "Warning: --lr is 0, so nothing will be learned."
    elif has_lora and (remark := too_low_for_lora(config.lr)):
        yield f"Warning: {remark}"
    elif "lr" not in config.model_fields_set and 0 < config.lr * steps < _LEAST_TOTAL_MOVEMENT:
        yield (
            f"Warning: the default --lr is for long runs, and will change little in {count}. Try "
            "1e-5 to 1e-4, or let `areno init` choose."
        )
    if 0 < steps <= warmup:
        yield "Warning: the run ends before its warm-up does. Lower --lr-warmup-steps."
    if decays and optimizer.min_lr < config.lr / 5 and not 0 < steps <= 2 * decay:
        yield (
            f"Warning: from update {decay} on, the rate stays at {optimizer.min_lr:g}. Set "
            "--lr-decay-steps to the run's length, or give --lr-decay-style constant."
        )
