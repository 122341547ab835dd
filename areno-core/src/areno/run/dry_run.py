"""`--dry-run` shows what a run would train on and what it would need, and loads no weights."""

import math
from collections.abc import Iterator, Sequence
from itertools import cycle, groupby, islice
from statistics import fmean, median
from textwrap import shorten

import psutil

from areno.batch.sequences import TrainSequence
from areno.chat.chat import Chat
from areno.data.examples import Example
from areno.hardware.device import Placement
from areno.rollout.collector import MADE_UP_ANSWER, RolloutCollector
from areno.run.notices import implementation
from areno.run.preflight import Inputs
from areno.settings.run import RunConfig
from areno.trainer.memory_plan import MemoryPlan

_SHOWN_ROWS = 3
_SHOWN_CHARACTERS = 1200  # of each stretch of trained or untrained text


def describe(config: RunConfig, inputs: Inputs) -> Iterator[str]:
    dataset, memory = inputs.datasets[0], inputs.memory
    encoder, fitting = dataset.encoder, dataset.fitting(inputs.probed)
    plan, has_agent = inputs.collector.plan, inputs.collector.source.makes_prompts
    if not inputs.probed:  # the sample source reads no dataset
        yield _memory(config, inputs)
        return
    yield "Trained tokens are between « and ». No weights were loaded, and nothing was written."
    yield implementation(inputs.driver.source)
    if has_agent:
        yield "The agent loads. It makes its own prompts, so none can be shown."
    for example in [] if has_agent else fitting[:_SHOWN_ROWS]:
        for sequence in example.sequences:
            yield f"\n{example.place}, {len(sequence.tokens)} tokens:"
            chat = encoder.chat
            yield (
                f"{chat.decode(sequence.tokens)}«each sampled response»"
                if plan.n_samples
                else _marked(sequence, chat)
            )

    lengths = sorted(example.length for example in inputs.probed)
    rows = len(dataset) + len(dataset.too_long)
    yield f"\n{rows} rows to train on, and {len(inputs.held_out)} held out."
    yield (
        f"Tokens in {len(lengths)} of them: least {lengths[0]}, median {median(lengths):.0f}, "
        f"95th percentile {lengths[math.ceil(0.95 * len(lengths)) - 1]}, most {lengths[-1]}. "
        f"{len(dataset.too_long)} are over {encoder.limit} ({encoder.limit_flag}), and "
        "would be skipped."
    )
    each_rank = " on each rank" * (config.world_size > 1)
    yield _memory(config, inputs)
    if plan.n_samples:
        tokens = config.batch_size * (median(lengths) + plan.n_samples * plan.max_new_tokens)
        cache = _gb(tokens * memory.cache_bytes_per_token)
        yield f"Cache: up to {cache} a step. With less memory, samples take turns."
    if not inputs.remedies and fitting:
        unless = ", if every response runs to --max-new-tokens" if plan.n_samples else ""
        yield f"Peak: about {_gb(_peak_bytes(config, memory, fitting))}{each_rank}{unless}."
    yield f"Disk: {_gb(memory.checkpoint_bytes)} a checkpoint."
    if plan.n_samples and not has_agent:
        yield from _rewards(inputs.collector, fitting[0])


def _rewards(collector: RolloutCollector, example: Example) -> Iterator[str]:
    """Scores a made-up answer and, if the row has one, its own."""
    if not (scorer := collector.rewards.for_training.scorer):
        return
    answers = {f"the answer {MADE_UP_ANSWER!r}": MADE_UP_ANSWER}
    own = example.row.get("response") or example.row.get("answer")
    own = own[0] if own and isinstance(own, list) else own
    if isinstance(own, str | int | float) and own != "":
        answers[f"the row's own answer {shorten(str(own), 60)!r}"] = str(own)
    texts = islice(cycle(answers.values()), max(len(answers), collector.plan.n_samples))
    scores = scorer.submit(collector.made_up(example, [*texts])).result()
    for answer, score in zip(answers, scores, strict=False):
        if score.terms:
            each = ", ".join(f"{name} {value:g}" for name, value in score.terms.items())
            yield f"Reward for {answer}: {score.total:g} ({each})."
        elif score.failure:
            yield f"{answer[0].upper()}{answer[1:]} would get no score. {score.failure.detail}"
        for term, fields in score.details.items():
            yield from (f"  {term} {name}: {value!s:.300}" for name, value in fields.items())


def _memory(config: RunConfig, inputs: Inputs) -> str:
    memory, each_rank = inputs.memory, " on each rank" * (config.world_size > 1)
    verdict = (
        f"It does not fit. {inputs.remedies}"
        if inputs.remedies
        else f"Activations adapt to the rest, which holds a row of {memory.longest_row:,} tokens."
    )
    if config.sdk_config().shards_weights and inputs.collector.plan.generates:
        verdict = f"Generation gathers the weights, in {_gb(memory.sampling_bytes)}. {verdict}"
    return (
        f"Memory: {_gb(memory.training_bytes)} for weights, gradients and AdamW{each_rank}, of "
        f"{_gb(memory.available_bytes)} available. {verdict}"
    )


def _step_tokens(config: RunConfig, examples: Sequence[Example]) -> tuple[int, int, int]:
    """Returns the tokens that a replica samples and trains in a step, and its longest row's."""
    sdk_config = config.sdk_config()
    sizes = [sum(len(sequence.tokens) for sequence in each.sequences) for each in examples]
    rows, longest = -(-config.batch_size // sdk_config.replicas), max(sizes)
    tokens, sampled = round(rows * fmean(sizes)), 0
    if (plan := config.rollout_plan()).n_samples:
        tokens = sampled = tokens + rows * plan.n_samples * plan.max_new_tokens
        longest += plan.max_new_tokens
    return sampled, tokens, longest


def _peak_bytes(config: RunConfig, memory: MemoryPlan, examples: Sequence[Example]) -> int:
    """Predicts the most memory that a rank will hold on its device."""
    sdk_config, (sampled, tokens, longest) = config.sdk_config(), _step_tokens(config, examples)
    gathered = memory.sampling_bytes if sampled and not sdk_config.rollout_devices else 0
    held = max(memory.training_bytes, gathered)
    if Placement.of(sdk_config.runtime).on_gpu:  # sampling and training take turns in its memory
        cache = min(sampled, memory.cache_tokens) * memory.cache_bytes_per_token
        return max(held + cache, memory.training_bytes + memory.working_bytes(0, tokens, longest))
    # This process has loaded the libraries, the tokenizer and the rows, as the run's would.
    process = psutil.Process().memory_info().rss
    return process + held + memory.working_bytes(sampled, tokens, longest)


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
