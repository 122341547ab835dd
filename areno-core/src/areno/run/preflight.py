"""This module opens a run's inputs, and runs the checks that need no weights, cheapest first."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

from areno.base.config import ModelRole
from areno.base.errors import ArenoError
from areno.chat.chat import Chat
from areno.checkpoint.build import build_skeleton
from areno.checkpoint.source import Source
from areno.data.layouts import ColumnMapper
from areno.data.rows import Row, Rows
from areno.learner.learner import LossFn
from areno.rewards.scorer import Score
from areno.rewards.spec import RewardSpec
from areno.run.algorithm import Algorithm
from areno.run.config import RewardConfig, RolloutConfig, RunConfig
from areno.run.data import Dataset, Encoder, Example, check_rows
from areno.run.inputs import (
    Notice,
    open_chat,
    open_sampler,
    open_scorer,
    read_dataset,
    reward_roles,
    start_scorer,
)
from areno.run.rollout.reward_manager import RewardSources
from areno.run.rollout.sampling import Sampler
from areno.trainer.driver import Driver
from areno.trainer.memory_plan import MemoryPlan, bytes_for_a_rank
from areno.trainer.roles import check_role, plan_worker
from areno.trainer.trainer import Trainer, driver_of


@dataclass(frozen=True)
class Overrides:
    """A program for the original AReno passes these objects in place of what settings name."""

    trainer: Trainer | None = None
    reward_fn: Callable[..., Any] | None = None
    loss_fn: LossFn | None = None


@dataclass(frozen=True)
class Inputs:
    datasets: list[Dataset]  # the training set, then any held-out set
    probed: list[Example]  # training rows from all over the dataset
    held_out: list[Example]
    driver: Driver
    sampler: Sampler
    roles: list[ModelRole]
    memory: MemoryPlan  # with the roles' memory counted
    trial: Score
    fingerprint: int  # a checksum of the training rows


def open_inputs(
    algorithm: Algorithm[Any], given: Overrides, notice: Notice, stack: ExitStack
) -> Inputs:
    config: RunConfig = algorithm.config
    columns = ColumnMapper(config.column_keys())
    splits = _splits(config)
    files = {id(rows): rows for _, rows, _ in splits}.values()
    checksums = [check_rows(rows, columns, algorithm.check) for rows in files]
    fingerprint = checksums[0] + splits[0][2].start
    scorer = open_scorer(config, stack, given.reward_fn)

    sdk_config = config.sdk_config()
    if given.trainer:
        driver = driver_of(given.trainer)
    else:
        driver = Driver(Source(config.ckpt, config.model_hub), sdk_config)
    source = driver.source
    context = build_skeleton(source).config.context_len
    roles = [*algorithm.roles(), *reward_roles(config)]
    sources = {
        r.name: source if r.path == config.ckpt else Source(r.path, source.hub) for r in roles
    }
    taken = sum(check_role(role, sources[role.name], source, sdk_config) for role in roles)
    available = bytes_for_a_rank(sdk_config)
    # A given trainer is loaded already, and a dry run goes on to say that a model does not fit.
    memory = plan_worker(source, sdk_config, 1 << 60)
    if not given.trainer and not (config.dry_run and memory.training_bytes + taken > available):
        memory = plan_worker(source, sdk_config, max(0, available - taken))
        memory.check_training_fits()
    memory = replace(
        memory, training_bytes=memory.training_bytes + taken, available_bytes=available
    )

    chat = open_chat(driver, config)
    encoder = Encoder(
        columns, chat, algorithm.encode, *_limit(config, context), config.system_prompt, notice
    )
    datasets = [Dataset(*split, encoder) for split in splits]
    probed = datasets[0].probe()
    if scorer and 0 < (bare := sum(not _has_answer(e.row) for e in probed)) < len(probed):
        notice(f"Warning: {bare} of {len(probed)} rows tried have no answer, and the others do.")
    held_out = [
        e for dataset in datasets[1:] for e in dataset.fitting(dataset.probe(every_row=True))
    ]

    reward_chat = Chat(sources["reward"].tokenizer) if "reward" in sources else None
    if reward_chat and any(example.image_folder for example in probed):
        notice("Warning: the reward model reads the text alone, and sees no image.")
    eval_scorer = None
    if isinstance(config, RewardConfig) and config.eval_reward:
        other = [*map(RewardSpec.parse, config.eval_reward)]
        eval_scorer = start_scorer(config, other, config.worker_count(), stack)
    sampler = open_sampler(
        config,
        driver,
        chat,
        RewardSources(scorer, reward_chat),
        RewardSources(eval_scorer),
        notice,
        stack,
    )
    trial = Score()
    if isinstance(config, RolloutConfig):
        trial = sampler.try_reward(datasets[0].fitting(probed), config.n_samples)
        if held_out:
            sampler.try_reward(held_out, 1, held_out=True)
    return Inputs(datasets, probed, held_out, driver, sampler, roles, memory, trial, fingerprint)


def _has_answer(row: Row) -> bool:
    return row.get("solutions", row.get("answer")) not in (None, "")


def _splits(config: RunConfig) -> list[tuple[str, Rows, range]]:
    """Returns the name, the rows and the indices of the training set and any held-out set."""
    name = config.dataset_path
    rows = read_dataset(config, name)
    if other := config.eval_dataset_path:
        held = read_dataset(config, other)
        return [(name, rows, range(len(rows))), (other, held, range(len(held))[: config.eval_rows])]
    if not (count := config.eval_rows):
        return [(name, rows, range(len(rows)))]
    if count >= len(rows):
        raise ArenoError(f"--eval-rows {count} leaves none of {len(rows)} rows to train on.")
    return [(name, rows, range(count, len(rows))), (f"{name} (held out)", rows, range(count))]


def _limit(config: RunConfig, context: int) -> tuple[int, str]:
    """Returns the most tokens that a row may have, and the flag that sets that limit."""
    limit = min(context, config.max_context_len or context), "--max-context-len"
    if isinstance(config, RolloutConfig):
        return min((limit[0] - 1, limit[1]), (config.max_prompt_tokens, "--max-prompt-tokens"))
    return limit
