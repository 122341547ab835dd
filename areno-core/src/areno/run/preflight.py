"""This module opens a run's inputs, and runs the checks that need no weights, cheapest first."""

import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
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
from areno.data.layouts import ColumnMapper
from areno.learner.learner import LossFn
from areno.rewards.scorer import Score
from areno.rewards.spec import RewardSpec
from areno.rollout.collector import RolloutCollector
from areno.rollout.records import ANSWER_KEYS, answer_of
from areno.rollout.reward_manager import RewardSources
from areno.run import notices
from areno.run.algorithm import Algorithm
from areno.run.defaults import (
    choose_for_model,
    choose_length,
    choose_longest_row,
    choose_trained_stop,
)
from areno.rollout.source import Feed
from areno.run.held_out import HeldOutAnswers
from areno.run.inputs import (
    Notice,
    given_template,
    open_chat,
    open_sampler,
    open_scorer,
    reward_roles,
    start_scorer,
    with_tool_markup,
)
from areno.run.splits import checked_splits
from areno.settings.run import EvalRewardConfig, RewardConfig, RolloutConfig, RunConfig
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
    feed: Feed | None = None
    callbacks: Sequence[Callable[[Line], object]] = ()


@dataclass(frozen=True)
class Inputs:
    datasets: list[Dataset]  # the training set, then any held-out set
    probed: list[Example]  # training rows from all over the dataset
    held_out: list[Example]
    driver: Driver
    sampler: RolloutCollector
    roles: list[ModelRole]
    memory: MemoryPlan  # with the roles' memory counted
    remedies: str  # in a dry run whose model does not fit, the settings that would
    trial: Score
    fingerprint: int  # a checksum of the training rows
    template: str  # as it was given, before --disable-thinking or the rows' tools change it
    answers: HeldOutAnswers | None  # for an algorithm that samples none itself


def open_inputs(
    algorithm: Algorithm[Any], given: Overrides, notice: Notice, stack: ExitStack
) -> Inputs:
    """This also chooses the settings that are open, and leaves them in `algorithm.config`."""
    splits = checked_splits(algorithm)
    config: RunConfig = algorithm.config
    columns = ColumnMapper(config.column_keys())
    surveys = [survey for _, survey, _ in splits]
    known = {*ANSWER_KEYS, "prompt", *surveys[-1].columns} if given.feed else surveys[0].columns
    scorer = open_scorer(config, known, stack, given.reward_fn, is_optional=bool(given.feed))

    driver = driver_of(given.trainer) if given.trainer else None
    start = driver.source if driver else Source(config.ckpt, config.model_hub, config.model_impl)
    choose_for_model(algorithm, start, len(splits[0].indices))
    config = algorithm.config
    driver = driver or Driver(start, config.sdk_config())
    source = driver.source
    model = build_skeleton(source).config
    roles = [(role, role_source(role, source, driver.config)) for role in _roles(algorithm, driver)]
    # These wait, so that an error is the only thing said.
    remarks = [*notices.quantization(roles, source, driver.config)]
    memory, advice = _plan_memory(config, source, roles, is_loaded=bool(given.trainer))
    choose_longest_row(algorithm, memory, model.context_len)
    config = algorithm.config
    template, chat = given_template(driver, config), open_chat(driver, config)
    if any(survey.uses_tools for survey in surveys):
        chat = with_tool_markup(driver, config, chat, remarks.append)
    reward_chat = next((Chat(s.base.tokenizer) for role, s in roles if role.name == "reward"), None)
    eval_scorer = None
    if isinstance(config, RewardConfig) and config.eval_reward:
        other = [*map(RewardSpec.parse, config.eval_reward)]
        eval_scorer = start_scorer(config, other, surveys[1].columns, config.worker_count(), stack)
    sources = RewardSources(scorer, reward_chat), RewardSources(eval_scorer)
    sampler = open_sampler(config, driver, chat, *sources, notice, stack)

    limit, reward_keys = _limit(config, model.context_len), ANSWER_KEYS if scorer else ()
    encoder = Encoder(
        *(columns, chat, algorithm.encode, model.vocab_size, *limit),
        *(reward_keys, config.max_row_tokens),
    )
    datasets = [Dataset(*split, encoder, notice) for split in splits]
    probed = [] if given.feed else datasets[0].probe(sampler.unreadable_answers)
    held_out = [
        example for dataset in datasets[1:] for example in _held_out(config, dataset, sampler)
    ]
    sequences = fmean([len(example.sequences) for example in probed] or [1])
    choose_length(algorithm, datasets[0].usable_rows, len(held_out), sequences)
    if not (config.dry_run or given.trainer):  # this reads weights
        choose_trained_stop(algorithm, source, chat)
    config = algorithm.config
    if not given.trainer:  # these choices change no plan that has been made
        driver.config = config.sdk_config()
    trial, answers = Score(), None
    if isinstance(config, EvalRewardConfig) and config.eval_reward:
        answers = HeldOutAnswers(config, driver, chat, held_out, notice, stack)
    if isinstance(config, RolloutConfig):
        if probed:
            trial = sampler.try_reward(datasets[0].fitting(probed), config.n_samples)
        if held_out:
            # A run that has trained must be able to go on while its held-out judge is down.
            has_trained = (
                config.resume and config.save_path and (config.save_path / "final").exists()
            )
            with suppress(ArenoError) if has_trained else nullcontext():
                sampler.try_reward(held_out, 1, held_out=True)

    remarks += notices.context_limit(config.max_context_len, model.context_len)
    remarks += notices.missing_embeddings(source, model.vocab_size, chat.template)
    remarks += _about_rows(config, datasets, [*probed, *held_out], sources[0])
    for remark in remarks:
        notice(remark)
    chosen = splits[0].indices
    fingerprint = surveys[0].checksum + (
        chosen.start if isinstance(chosen, range) else zlib.crc32(str(chosen).encode())
    )
    loaded = [role for role, _ in roles]
    return Inputs(
        *(datasets, probed, held_out, driver, sampler, loaded, memory, advice),
        *(trial, fingerprint, template, answers),
    )


def _held_out(config: RunConfig, dataset: Dataset, sampler: RolloutCollector) -> list[Example]:
    check = partial(sampler.unreadable_answers, held_out=True)
    try:
        return dataset.fitting(dataset.probe(check, every_row=True))
    except ArenoError:
        if "eval_share" not in config.chosen or getattr(config, "eval_reward", None):
            raise
        return []  # the user did not ask for them, so a few bad rows must not stop the run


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
    available = bytes_for_a_rank(sdk_config)
    memory, advice = plan_worker(source, sdk_config, UNLIMITED), ""
    samples = isinstance(config, RolloutConfig) or bool(getattr(config, "eval_reward", None))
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
    config: RunConfig, datasets: list[Dataset], examples: list[Example], rewards: RewardSources
) -> Iterator[str]:
    for dataset in datasets:
        yield from notices.skipped_rows(dataset)
        yield from notices.long_rows(dataset)
    has_agent = isinstance(config, RolloutConfig) and config.agent_fn
    readers = None if has_agent else "rewards can read them" if rewards.scorer else ""
    yield from notices.unused_parts(examples, readers)
    for held_out in datasets[1:]:
        yield from notices.overlap(datasets[0], held_out)
    bare = sum(answer_of(example.row) in (None, "") for example in examples)
    if rewards.scorer and 0 < bare < len(examples):
        yield f"Warning: {bare} of {len(examples)} rows tried have no answer, and the others do."
    if rewards.model_chat and any(example.image_folder for example in examples):
        yield "Warning: the reward model reads the text alone, and sees no image."


def _limit(config: RunConfig, context: int) -> tuple[int, str]:
    """Returns the most tokens that a row may have, and the flag that sets that limit."""
    limit, flag = min(context, config.max_context_len or context), "--max-context-len"
    if config.max_row_tokens and config.max_row_tokens < limit:
        limit, flag = config.max_row_tokens, "--max-row-tokens"
    if not isinstance(config, RolloutConfig):
        return limit, flag
    limits = [(limit - 1, flag), (config.max_prompt_tokens, "--max-prompt-tokens")]
    if config.max_new_tokens < (cache := config.max_cache_tokens or limit) < limit - 1:
        limits.append((cache + 1 - config.max_new_tokens, "--max-cache-tokens"))
    return min(limits)
