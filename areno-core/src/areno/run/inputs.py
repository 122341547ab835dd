"""This module opens what the settings name: the rows, the chat, the rewards and the sampler."""

from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import Any

from areno.base.config import ModelRole
from areno.base.errors import ArenoError
from areno.chat.chat import Chat
from areno.checkpoint.chat import (
    add_tool_markup,
    chat_of,
    customise_chat,
    disable_thinking,
    restore_thinking,
)
from areno.data.locate import open_rows
from areno.data.rows import Rows
from areno.rewards.scorer import Scorer
from areno.rewards.spec import RewardSpec
from areno.rollout.collector import AnswerCollector, RolloutCollector
from areno_serve.agents.source import EpisodeCollector
from areno.rollout.reward_manager import RewardSources
from areno.settings.groups import InputSettings, ModelSettings, RewardSettings, SamplingSettings
from areno.trainer.driver import Driver

Notice = Callable[[str], None]


def read_dataset(config: InputSettings, path: str, splits: Sequence[str] = ()) -> Rows:
    columns = config.column_keys().values()
    return open_rows(path, config.model_hub, columns, config.dataset_loader_fn, splits)


def given_template(driver: Driver, config: ModelSettings) -> str:
    """Sets the template that the model and the settings give, and returns it."""
    adapter = driver.config.lora.adapter_path if driver.config.lora else None
    customise_chat(driver.source, config.chat_template, config.system_prompt, adapter)
    if config.add_tool_markup:
        add_tool_markup(driver.source)
    return Chat(driver.source.tokenizer).template


def open_chat(driver: Driver, config: ModelSettings) -> Chat:
    """Returns the model's chat, with the template as the user's settings have changed it."""
    given_template(driver, config)
    if config.disable_thinking:
        disable_thinking(driver.source)
    elif "disable_thinking" in config.model_fields_set:
        restore_thinking(driver.source)
    chat = chat_of(driver.source)
    chat.thinking_disabled = config.disable_thinking
    return chat


def with_tool_markup(driver: Driver, config: ModelSettings, chat: Chat, notice: Notice) -> Chat:
    """Returns a chat that can show the tools of a dataset's rows."""
    if not add_tool_markup(driver.source):
        return chat
    notice(
        "The chat template has no markup for tools, so Hermes's is added. Checkpoints are saved "
        "with it."
    )
    return open_chat(driver, config)


def open_scorer(
    config: InputSettings,
    columns: Collection[str],
    stack: ExitStack,
    given: Callable[..., Any] | None = None,
    is_optional: bool = False,
) -> Scorer | None:
    if not isinstance(config, RewardSettings):
        return None
    specs, workers = config.reward_specs(), config.worker_count()
    if given:  # as in the original AReno, the function may share state with its program
        specs = [RewardSpec("reward_fn", given=given), *specs[bool(config.reward_fn_path) :]]
        workers = None
    if specs:
        return start_scorer(config, specs, columns, workers, stack)
    if not (config.reward_ckpt or config.agent_fn or is_optional):
        raise ArenoError(
            "A reward is needed: give --reward, --reward-fn-path or --reward-ckpt."
            + " To imitate the rows' answers instead, name an --algo that does."
            * ("algo" in type(config).model_fields)
        )
    if not getattr(config, "eval_reward", None):
        keys = "reward_timeout_s", "reward_workers", "reward_retries", "reward_in_process"
        config.refuse_given("with no reward function", *keys)
    return None


def start_scorer(
    config: RewardSettings,
    specs: list[RewardSpec],
    columns: Collection[str],
    workers: int | None,
    stack: ExitStack,
) -> Scorer:
    scorer = Scorer(specs, columns, workers, config.reward_timeout_s, config.reward_retries)
    return stack.enter_context(closing(scorer))


def open_sampler(
    config: InputSettings,
    driver: Driver,
    chat: Chat,
    sources: RewardSources,
    eval_sources: RewardSources,
    notice: Notice,
    stack: ExitStack,
) -> RolloutCollector:
    if not (isinstance(config, SamplingSettings) and config.agent_fn):
        return AnswerCollector(config, driver, chat, sources, eval_sources, notice)
    is_scored = isinstance(config, RewardSettings)
    sampler = EpisodeCollector(
        config, driver, chat, replace(sources, agents_own=is_scored), eval_sources, notice
    )
    stack.callback(sampler.runner.close)
    if is_scored and sampler.runner.takes_batch and not sources:
        raise ArenoError("run_agent gives no reward: add --reward or --reward-fn-path.")
    if sampler.runner.takes_batch:
        config.refuse_given("with run_agent, which handles its own limits", "truncated_reward")
    return sampler


def reward_roles(config: InputSettings) -> list[ModelRole]:
    path = config.reward_ckpt if isinstance(config, RewardSettings) else None
    return [ModelRole("reward", path, head="reward")] if path else []
