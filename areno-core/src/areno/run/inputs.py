"""Opens what the settings name: the rows, the chat, the rewards and the rollout collector."""

from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack, closing
from typing import Any, NamedTuple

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
from areno.rollout.collector import RolloutCollector
from areno.rollout.reward_manager import RewardManager, RewardSources
from areno.rollout.reward_role import RewardRole
from areno.rollout.source import SourceContext, source_type
from areno.run.display import Display
from areno.settings.groups import InputSettings, ModelSettings
from areno.trainer.driver import Driver
from areno.trainer.memory_advice import Roles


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
    chat.max_image_pixels = config.max_image_pixels
    chat.max_video_tokens, chat.max_video_frames = config.max_video_tokens, config.max_video_frames
    return chat


class Scorers(NamedTuple):
    training: Scorer | None
    held_out: Scorer | None


def open_scorers(
    config: InputSettings,
    columns: Collection[str],
    held_out_columns: Collection[str],
    stack: ExitStack,
    given: Callable[..., Any] | None = None,
    is_optional: bool = False,
) -> Scorers:
    """Loads the reward functions. `given` is a program's own, in place of --reward-fn-path."""
    plan = config.rollout_plan()

    def start(specs: Sequence[RewardSpec], names: Collection[str], workers: int | None) -> Scorer:
        scorer = Scorer(specs, names, workers, plan.reward_timeout_s, plan.reward_retries)
        return stack.enter_context(closing(scorer))

    training = held_out = None
    if plan.is_scored and given:  # as in the original AReno, it may share state with its program
        others = plan.rewards[bool(dict(config)["reward_fn_path"]) :]
        training = start([RewardSpec("reward_fn", given=given), *others], columns, None)
    elif plan.rewards:
        training = start(plan.rewards, columns, plan.reward_workers)
    elif plan.is_scored:
        if not (plan.reward_ckpt or source_type(plan).gives_rewards or is_optional):
            advice = " To imitate the rows' answers instead, name an --algo that does."
            raise ArenoError(
                "A reward is needed: give --reward, --reward-fn-path or --reward-ckpt."
                + (advice if "algo" in type(config).model_fields else "")
            )
        if not plan.eval_rewards:
            keys = "reward_timeout_s", "reward_workers", "reward_retries", "reward_in_process"
            config.refuse_given("with no reward function", *keys)
    if plan.eval_rewards:
        held_out = start(plan.eval_rewards, held_out_columns, plan.reward_workers)
    return Scorers(training, held_out)


def open_collector(
    config: InputSettings,
    driver: Driver,
    scorers: Scorers,
    roles: Roles,
    uses_tools: bool,
    display: Display,
    stack: ExitStack,
) -> RolloutCollector:
    """Joins the chat, the rewards and the sample source, for a run or for batch inference."""
    plan, chat, notice = config.rollout_plan(), open_chat(driver, config), display.notice
    if uses_tools and add_tool_markup(driver.source):
        notice(
            "The chat template has no markup for tools, so Hermes's is added. Checkpoints are "
            "saved with it."
        )
        chat = open_chat(driver, config)
    kind = source_type(plan)
    origin = next((source for role, source in roles if role.name == "reward"), None)
    if origin and origin.classifier:
        notice(origin.classifier.description)
    model = RewardRole(driver, origin) if origin else None
    training = RewardSources(scorers.training, model, kind.gives_rewards and plan.is_scored)
    rewards = RewardManager(plan, driver, chat, training, RewardSources(scorers.held_out), notice)
    source = kind(SourceContext(config, chat, display.say, notice, driver, rewards))
    return RolloutCollector(plan, driver, stack.enter_context(closing(source)), rewards)


def reward_roles(config: InputSettings) -> list[ModelRole]:
    path, label = (plan := config.rollout_plan()).reward_ckpt, plan.reward_label
    return [ModelRole("reward", path, head="reward", label=label)] if path else []
