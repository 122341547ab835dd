"""Opens a run's inputs, and runs the checks that need no weights, cheapest first."""

import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from statistics import fmean
from typing import Any

from areno.base.config import ModelRole
from areno.base.errors import ArenoError
from areno.base.records import Line
from areno.chat.chat import Chat
from areno.checkpoint.build import build_skeleton
from areno.checkpoint.source import Source
from areno.data.dataset import Dataset
from areno.data.examples import Encoder, Example
from areno.data.layouts import ColumnMapper, as_question
from areno.data.rows import errors_at
from areno.learner.learner import LossFn
from areno.rewards.record import ANSWER_KEYS, answer_of
from areno.rollout.collector import RolloutCollector
from areno.rollout.source import source_type
from areno.run import notices
from areno.run.algorithm import Algorithm, check_prompt, encode_prompt
from areno.run.defaults import (
    choose_for_model,
    choose_length,
    choose_longest_row,
    choose_trained_stop,
)
from areno.run.display import Display
from areno.run.inputs import given_template, open_collector, open_scorers, reward_roles
from areno.run.splits import checked_splits
from areno.settings.run import RunConfig
from areno.trainer.drafting import named_drafter
from areno.trainer.driver import Driver
from areno.trainer.memory_advice import UNLIMITED, Roles, remedies, with_remedies
from areno.trainer.memory_plan import MemoryPlan, bytes_for_a_rank
from areno.trainer.role_sources import role_source
from areno.trainer.roles import check_role, plan_worker
from areno.trainer.trainer import Trainer, driver_of


@dataclass(frozen=True)
class Overrides:
    """A program passes these objects beside the settings, or in place of what they name."""

    trainer: Trainer | None = None
    reward_fn: Callable[..., Any] | None = None
    loss_fn: LossFn | None = None
    callbacks: Sequence[Callable[[Line], object]] = ()


@dataclass(frozen=True)
class Inputs:
    datasets: list[Dataset]  # the training set, then any held-out set
    probed: list[Example]  # training rows from all over the dataset
    held_out: list[Example]
    driver: Driver
    collector: RolloutCollector
    roles: list[ModelRole]
    memory: MemoryPlan  # with the roles' memory counted
    remedies: str  # in a dry run whose model does not fit, the settings that would
    fingerprint: int  # a checksum of the training rows
    template: str  # as it was given, before --disable-thinking or the rows' tools change it
    questions: list[Example]  # the held-out prompts, for an algorithm that samples none itself


def open_inputs(
    algorithm: Algorithm[Any], given: Overrides, display: Display, stack: ExitStack
) -> Inputs:
    """Also chooses the settings that are open, and leaves them in `algorithm.config`."""
    config: RunConfig = algorithm.config
    driver = driver_of(given.trainer) if given.trainer else None
    opened = partial(Source, config.ckpt, config.model_hub, config.model_impl)
    start = cache(lambda: driver.source if driver else opened())
    splits = checked_splits(algorithm, start)
    config = algorithm.config
    columns = ColumnMapper(config.column_keys())
    plan, scans = config.rollout_plan(), [split.scan for split in splits]
    reads_dataset = source_type(plan).reads_dataset
    # A source's own rows, and the questions that are made of supervised rows, have these as well.
    widened = {*ANSWER_KEYS, "prompt", *scans[-1].columns}
    known = (
        scans[0].columns if reads_dataset else widened,
        scans[-1].columns if plan.n_samples else widened,
    )
    scorers = open_scorers(config, *known, stack, given.reward_fn)

    choose_for_model(algorithm, start(), len(splits[0].indices))
    config = algorithm.config
    driver = driver or Driver(start(), config.sdk_config())
    source = driver.source
    model = build_skeleton(source).config
    roles = [(role, role_source(role, source, driver.config)) for role in _roles(algorithm, driver)]
    # These wait, so that an error is the only thing said.
    remarks = [*notices.quantization(roles, source, driver.config)]
    memory, advice = _plan_memory(config, source, roles, is_loaded=bool(given.trainer))
    choose_longest_row(algorithm, memory, model.context_len)
    config = algorithm.config
    template, uses_tools = given_template(driver, config), any(scan.uses_tools for scan in scans)
    collector = open_collector(config, driver, scorers, roles, uses_tools, display, stack)
    chat, limit = collector.chat, _limit(config, model.context_len)
    encoder = Encoder(
        *(columns, chat, algorithm.encode, model.vocab_size, *limit),
        *(ANSWER_KEYS if scorers.training else (), config.max_row_tokens),
    )
    datasets = [Dataset(*split, encoder, display.notice) for split in splits]
    probed = datasets[0].probe(collector.unreadable_answers) if reads_dataset else []
    held_out = [
        example for dataset in datasets[1:] for example in _held_out(config, dataset, collector)
    ]
    sequences = fmean([len(example.sequences) for example in probed] or [1])
    choose_length(algorithm, datasets[0].usable_rows, len(held_out), sequences)
    if not (config.dry_run or given.trainer or source.is_scorer):  # this reads weights
        choose_trained_stop(algorithm, source, chat)
    config = algorithm.config
    if not given.trainer:  # these choices change no plan that has been made
        driver.config = config.sdk_config()
    questions = []
    if plan.n_samples and probed:
        collector.try_reward(datasets[0].fitting(probed), plan.n_samples)
    if plan.n_samples and held_out:
        # A run that has trained must be able to go on while its held-out judge is down.
        has_trained = config.resume and config.save_path and (config.save_path / "final").exists()
        with suppress(ArenoError) if has_trained else nullcontext():
            collector.try_reward(held_out, 1, held_out=True)
    elif plan.eval_rewards and held_out:
        questions = [_as_question(config, example, chat) for example in held_out]
        collector.require_scorable(questions, 1, held_out=True)

    remarks += notices.context_limit(config.max_context_len, model.context_len)
    remarks += notices.missing_embeddings(source, model.vocab_size, chat.template)
    remarks += _about_rows(datasets, [*probed, *held_out], collector)
    for remark in remarks:
        display.notice(remark)
    chosen = splits[0].indices
    fingerprint = scans[0].checksum + (
        chosen.start if isinstance(chosen, range) else zlib.crc32(str(chosen).encode())
    )
    loaded = [role for role, _ in roles]
    return Inputs(
        *(datasets, probed, held_out, driver, collector, loaded, memory, advice),
        *(fingerprint, template, questions),
    )


def _held_out(config: RunConfig, dataset: Dataset, collector: RolloutCollector) -> list[Example]:
    # A supervised run's --eval-reward is checked later, on the questions.
    check = partial(collector.unreadable_answers, held_out=bool(collector.plan.n_samples))
    try:
        return dataset.fitting(dataset.probe(check, every_row=True))
    except ArenoError:
        if "eval_share" not in config.chosen or collector.plan.eval_rewards:
            raise
        return []  # the user did not ask for them, so a few bad rows must not stop the run


def _as_question(config: RunConfig, example: Example, chat: Chat) -> Example:
    """Returns a supervised example's prompt alone."""
    row = as_question(example.row)
    with errors_at(f"--eval-reward needs a prompt. {example.place}"):
        check_prompt(config, row)
        folder, reader = example.image_folder, chat.image_reader
        shown = reader.rows.shown(row, folder) if reader and folder else row
        return replace(example, row=row, sequences=encode_prompt(config, shown, chat))


def _roles(algorithm: Algorithm[Any], driver: Driver) -> Iterator[ModelRole]:
    """A model that the user names, as `--NAME-ckpt`, does not get the actor's saved adapter."""
    config, lora = algorithm.config, driver.config.lora
    for role in (*algorithm.roles(), *reward_roles(config)):
        is_named = lora and lora.adapter_path and getattr(config, f"{role.name}_ckpt", None)
        yield replace(role, inherits_adapter=False) if is_named else role


def _plan_memory(
    config: RunConfig, source: Source, roles: Roles, is_loaded: bool
) -> tuple[MemoryPlan, str]:
    sdk_config = config.sdk_config()
    taken = sum(check_role(*role, source, sdk_config) for role in roles)
    taken += drafter.nbytes if (drafter := named_drafter(source, sdk_config)) else 0
    available = bytes_for_a_rank(sdk_config)
    memory, advice = plan_worker(source, sdk_config, UNLIMITED), ""
    samples = config.rollout_plan().generates
    if config.dry_run and memory.least_bytes(samples) + taken > available:
        advice = remedies(source, sdk_config, roles, available, samples)
    elif not is_loaded:
        with with_remedies(source, sdk_config, roles, available, samples):
            memory = plan_worker(source, sdk_config, max(0, available - taken))
            memory.check_training_fits()
            if samples and sdk_config.shards_weights:
                memory.check_sampling_fits()
    training, sampling = memory.training_bytes + taken, memory.sampling_bytes + taken
    return replace(
        memory, training_bytes=training, sampling_bytes=sampling, available_bytes=available
    ), advice


def _about_rows(
    datasets: list[Dataset], examples: list[Example], collector: RolloutCollector
) -> Iterator[str]:
    for dataset in datasets:
        yield from notices.skipped_rows(dataset)
        yield from notices.long_rows(dataset)
    rewards = collector.rewards.for_training
    readers = "rewards can read them" if rewards.scorer else ""
    yield from notices.unused_parts(examples, None if collector.source.makes_prompts else readers)
    for held_out in datasets[1:]:
        yield from notices.overlap(datasets[0], held_out)
    bare = sum(answer_of(example.row) in (None, "") for example in examples)
    if rewards.scorer and 0 < bare < len(examples):
        yield f"Warning: {bare} of {len(examples)} rows tried have no answer, and the others do."
    if rewards.model and any(example.image_folder for example in examples):
        yield "Warning: the reward model reads the text alone, and sees no image or video."


def _limit(config: RunConfig, context: int) -> tuple[int, str]:
    """Returns the most tokens that a row may have, and the flag that sets that limit."""
    limit, flag = min(context, config.max_context_len or context), "--max-context-len"
    if config.max_row_tokens and config.max_row_tokens < limit:
        limit, flag = config.max_row_tokens, "--max-row-tokens"
    if not (plan := config.rollout_plan()).max_prompt_tokens:
        return limit, flag
    limits = [(limit - 1, flag), (plan.max_prompt_tokens, "--max-prompt-tokens")]
    if plan.max_new_tokens < (cache := plan.max_cache_tokens or limit) < limit - 1:
        limits.append((cache + 1 - plan.max_new_tokens, "--max-cache-tokens"))
    return min(limits)
