"""Opens a run's inputs and finds every fault that shows without the weights, cheapest first."""

from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from areno.base.config import ModelRole
from areno.base.errors import ArenoError
from areno.chat.chat import Chat
from areno.checkpoint.source import Source
from areno.checkpoint.templates import customise_chat
from areno.data.layouts import Layout
from areno.data.locate import as_rows, open_rows
from areno.data.rows import Row, Rows
from areno.learner.learner import LossFn
from areno.rewards.scorer import Score, Scorer
from areno.rewards.spec import RewardSpec
from areno.run.algorithm import Algorithm
from areno.run.config import RewardConfig, RolloutConfig, RunConfig
from areno.run.data import Dataset, Encoder, Example, check_rows
from areno.run.rollout.episodes import EpisodeSampler
from areno.run.rollout.reward_manager import Terms
from areno.run.rollout.sampling import AnswerSampler, Sampler
from areno.run.settings import InputSettings, RewardSettings, SamplingSettings
from areno.trainer.driver import bytes_for_a_rank, plan_worker
from areno.trainer.memory_plan import Sizes
from areno.trainer.roles import check_role
from areno.trainer.trainer import Trainer

Notice = Callable[[str], None]


@dataclass(frozen=True)
class Given:
    """Objects that a program written for the original passes in place of what the settings name."""

    trainer: Trainer | None = None
    rows: Any = None
    reward_fn: Callable[..., Any] | None = None
    loss_fn: LossFn | None = None


@dataclass(frozen=True)
class Inputs:
    datasets: list[Dataset]  # for training, then any held-out one
    probed: list[Example]  # training rows from all over the dataset
    held_out: list[Example]
    trainer: Trainer
    sampler: Sampler
    roles: list[ModelRole]
    sizes: Sizes  # with the roles' memory counted
    trial: Score
    fingerprint: int  # of the training rows


def open_inputs(
    algorithm: Algorithm[Any], given: Given, notice: Notice, stack: ExitStack
) -> Inputs:
    config: RunConfig = algorithm.config
    layout = Layout(config.column_keys())
    splits = _splits(config, given)
    files = {id(rows): rows for _, rows, _ in splits}.values()
    checksums = [check_rows(rows, layout, algorithm.check) for rows in files]
    fingerprint = checksums[0] + splits[0][2].start
    scorer = open_scorer(config, stack, given.reward_fn)

    source = given.trainer._source if given.trainer else Source(config.ckpt, config.model_hub)
    sdk_config, context = config.sdk_config(), source.skeleton().config.context_len
    roles = [*algorithm.roles(), *reward_roles(config)]
    sources = {
        r.name: source if r.path == config.ckpt else Source(r.path, source.hub) for r in roles
    }
    taken = sum(check_role(role, sources[role.name], source, sdk_config) for role in roles)
    available = bytes_for_a_rank(sdk_config)
    sizes = plan_worker(
        source,
        sdk_config,
        1 << 60 if given.trainer or config.dry_run else max(0, available - taken),
    )
    sizes.check_training_fits()
    sizes = replace(sizes, training_bytes=sizes.training_bytes + taken, available_bytes=available)

    chat = open_chat(source, config, config.lora_adapter_path)
    encoder = Encoder(
        layout, chat, algorithm.encode, *_limit(config, context), config.system_prompt, notice
    )
    datasets = [Dataset(*split, encoder) for split in splits]
    probed = datasets[0].probe()
    if scorer and 0 < (bare := sum(not _has_answer(e.row) for e in probed)) < len(probed):
        notice(f"Warning: {bare} of {len(probed)} rows tried have no answer, and the others do.")
    held_out = [
        e for dataset in datasets[1:] for e in dataset.fitting(dataset.probe(every_row=True))
    ]

    trainer = given.trainer or Trainer(source, sdk_config)
    reward_chat = Chat(sources["reward"].tokenizer) if "reward" in sources else None
    if reward_chat and any(example.image_folder for example in probed):
        notice("Warning: the reward model reads the text alone, and sees no image.")
    eval_scorer = None
    if isinstance(config, RewardConfig) and config.eval_reward:
        other = [*map(RewardSpec.parse, config.eval_reward)]
        eval_scorer = _scorer(config, other, config.worker_count(), stack)
    sampler = open_sampler(
        config, trainer, chat, Terms(scorer, reward_chat), Terms(eval_scorer), notice, stack
    )
    trial = Score()
    if isinstance(config, RolloutConfig):
        trial = sampler.try_reward(datasets[0].fitting(probed), config.n_samples)
        if held_out:
            sampler.try_reward(held_out, 1, held_out=True)
    return Inputs(datasets, probed, held_out, trainer, sampler, roles, sizes, trial, fingerprint)


def _has_answer(row: Row) -> bool:
    return row.get("solutions", row.get("answer")) not in (None, "")


def read_dataset(config: InputSettings, path: str) -> Rows:
    columns = config.column_keys().values()
    return open_rows(path, config.model_hub, columns, config.dataset_loader_fn)


def open_chat(source: Source, config: InputSettings, adapter: Path | None) -> Chat:
    customise_chat(source, config.chat_template, config.system_prompt, adapter)
    options = {"enable_thinking": False} if config.disable_thinking else {}
    return source.chat(**options)


def open_scorer(
    config: InputSettings, stack: ExitStack, given: Callable[..., Any] | None = None
) -> Scorer | None:
    if not isinstance(config, RewardSettings):
        return None
    specs, workers = config.reward_specs(), config.worker_count()
    if given:  # as in the original, it may share state with its program
        specs = [RewardSpec("reward_fn", given=given), *specs[bool(config.reward_fn_path) :]]
        workers = None
    if specs:
        return _scorer(config, specs, workers, stack)
    if not (config.reward_ckpt or config.agent_fn):
        raise ArenoError("A reward is needed: give --reward, --reward-fn-path or --reward-ckpt.")
    if not getattr(config, "eval_reward", None):
        keys = "reward_timeout_s", "reward_workers", "reward_retries", "reward_in_process"
        config.refuse_given("with no reward function", *keys)
    return None


def _scorer(
    config: RewardSettings, specs: list[RewardSpec], workers: int | None, stack: ExitStack
) -> Scorer:
    scorer = Scorer(specs, workers, config.reward_timeout_s, config.reward_retries)
    return stack.enter_context(closing(scorer))


def open_sampler(
    config: InputSettings,
    trainer: Trainer,
    chat: Chat,
    terms: Terms,
    eval_terms: Terms,
    notice: Notice,
    stack: ExitStack,
) -> Sampler:
    if not (isinstance(config, SamplingSettings) and config.agent_fn):
        return AnswerSampler(trainer, chat, terms, eval_terms, notice)
    is_scored = isinstance(config, RewardSettings)
    sampler = EpisodeSampler(
        config, trainer, chat, replace(terms, agents_own=is_scored), eval_terms, notice
    )
    stack.callback(sampler.close)
    if is_scored and sampler.runner.takes_batch and not terms:
        raise ArenoError("run_agent gives no reward: add --reward or --reward-fn-path.")
    if sampler.runner.takes_batch:
        config.refuse_given("with run_agent, which handles its own limits", "truncated_reward")
    return sampler


def reward_roles(config: InputSettings) -> list[ModelRole]:
    path = config.reward_ckpt if isinstance(config, RewardSettings) else None
    return [ModelRole("reward", path)] if path else []


def _splits(config: RunConfig, given: Given) -> list[tuple[str, Rows, range]]:
    """The training rows, then any held-out ones."""
    name = config.dataset_path
    rows = read_dataset(config, name) if given.rows is None else as_rows(given.rows, name)
    if other := config.eval_dataset_path:
        held = read_dataset(config, other)
        return [(name, rows, range(len(rows))), (other, held, range(len(held))[: config.eval_rows])]
    if not (count := config.eval_rows):
        return [(name, rows, range(len(rows)))]
    if count >= len(rows):
        raise ArenoError(f"--eval-rows {count} leaves none of {len(rows)} rows to train on.")
    return [(name, rows, range(count, len(rows))), (f"{name} (held out)", rows, range(count))]


def _limit(config: RunConfig, context: int) -> tuple[int, str]:
    """The most tokens that a row may have, and the flag that sets it."""
    limit = min(context, config.max_context_len or context), "--max-context-len"
    if isinstance(config, RolloutConfig):
        return min((limit[0] - 1, limit[1]), (config.max_prompt_tokens, "--max-prompt-tokens"))
    return limit
