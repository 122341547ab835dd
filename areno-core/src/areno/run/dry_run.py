"""`--dry-run` shows what a run would train on and what it would need, and loads no weights."""

import math
from collections.abc import Iterator
from itertools import groupby
from statistics import median

from areno.batch.sequences import TrainSequence
from areno.chat.chat import Chat
from areno.run.config import RolloutConfig, RunConfig
from areno.run.preflight import Inputs
from areno.run.rollout.sampling import MADE_UP_ANSWER

_SHOWN_ROWS = 3
_SHOWN_CHARACTERS = 1200  # of each stretch of trained or untrained text


def describe(config: RunConfig, inputs: Inputs) -> Iterator[str]:
    dataset, memory = inputs.datasets[0], inputs.memory
    encoder, fitting = dataset.encoder, dataset.fitting(inputs.probed)
    samples = isinstance(config, RolloutConfig)
    yield "Trained tokens are between « and ». No weights were loaded, and nothing was written."
    has_agent = isinstance(config, RolloutConfig) and config.agent_fn
    if has_agent:
        yield "The agent loads. It makes its own prompts, so none can be shown."
    for example in [] if has_agent else fitting[:_SHOWN_ROWS]:
        for sequence in example.sequences:
            yield f"\n{example.place}, {len(sequence.tokens)} tokens:"
            chat = encoder.chat
            yield (
                f"{chat.decode(sequence.tokens)}«each sampled response»"
                if samples
                else _marked(sequence, chat)
            )

    lengths = sorted(example.length for example in inputs.probed)
    rows = len(dataset) + len(dataset.too_long)
    yield f"\n{rows} rows to train on, and {len(inputs.held_out)} held out."
    yield (
        f"Tokens in {len(lengths)} of them: least {lengths[0]}, median {median(lengths):.0f}, "
        f"95th percentile {lengths[math.ceil(0.95 * len(lengths)) - 1]}, most {lengths[-1]}. "
        f"{len(lengths) - len(fitting)} are over {encoder.limit} ({encoder.limit_flag}), and "
        "would be skipped."
    )
    each_rank = " on each rank" * (config.world_size > 1)
    verdict = (
        ""
        if memory.training_bytes <= memory.available_bytes
        else " It does not fit: try --lora-rank."
    )
    yield (
        f"Memory: {_gb(memory.training_bytes)} for weights, gradients and AdamW{each_rank}, of "
        f"{_gb(memory.available_bytes)} available. Activations adapt to the rest.{verdict}"
    )
    if isinstance(config, RolloutConfig):
        tokens = config.batch_size * (median(lengths) + config.n_samples * config.max_new_tokens)
        cache = _gb(tokens * memory.cache_bytes_per_token)
        yield f"Cache: up to {cache} a step. With less memory, samples take turns."
    yield f"Disk: {_gb(memory.checkpoint_bytes)} a checkpoint."
    if terms := inputs.trial.terms:
        each = ", ".join(f"{name} {value:g}" for name, value in terms.items())
        yield f"Reward for the answer {MADE_UP_ANSWER!r}: {inputs.trial.total:g} ({each})."
    elif inputs.trial.failure:
        yield f"The answer {MADE_UP_ANSWER!r} would be left out. {inputs.trial.failure.detail}"


def _marked(sequence: TrainSequence, chat: Chat) -> str:
    trained, text = set(sequence.trained_indices()), ""
    for is_trained, stretch in groupby(range(len(sequence.tokens)), trained.__contains__):
        shown = chat.decode([sequence.tokens[index] for index in stretch])
        if len(shown) > _SHOWN_CHARACTERS:
            shown = f"{shown[: _SHOWN_CHARACTERS // 2]} [...] {shown[-_SHOWN_CHARACTERS // 2 :]}"
        text += f"«{shown}»" if is_trained else shown
    return text


def _gb(count: float) -> str:
    return f"{count / 1e9:.2f} GB"
