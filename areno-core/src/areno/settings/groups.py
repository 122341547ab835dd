"""Groups of settings that commands share. A field's docstring is its help text."""

import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self, TypeVar

from pydantic import (
    BeforeValidator,
    Field,
    PrivateAttr,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)
from pydantic_core import ErrorDetails
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from areno.base.config import (
    MAX_GROUP,
    MAX_RANKS,
    MAX_SAMPLES,
    AttnBackend,
    Device,
    Hub,
    PageSize,
    Precision,
    Ranks,
    RuntimeConfig,
    Seconds,
)
from areno.base.errors import ArenoError
from areno.base.secrets import REFERENCE, expanded, map_texts
from areno.batch.sequences import SamplingParams
from areno.chat.nesting import shallow
from areno.data.layouts import NAMEABLE_KEYS, listed
from areno.distributed.launcher import Launcher
from areno.plugins.registry import installed
from areno.plugins.usercode import GivenObject, given_object
from areno.rewards.spec import RewardSpec
from areno.settings.other_names import ignore_if_original
from areno.settings.rollout_plan import RolloutPlan

Count = Annotated[int, Field(ge=1)]
# This marks a string that names a local file or folder if it can, and something else otherwise.
MAYBE_PATH = "maybe path"
PathOrName = Annotated[
    str,
    Field(min_length=1),
    BeforeValidator(lambda value: str(value) if isinstance(value, Path) else value),
    MAYBE_PATH,
]
# This marks a plugin's text setting that a run may store. Any other might hold a key.
NOT_SECRET = "not secret"
# These are text for the model, in which `${NAME}` names no variable.
LITERAL_KEYS = ("system_prompt", "add_tokens", "lora_trainable_tokens")
# This names a column, or several with commas between them.
Columns = Annotated[str | None, BeforeValidator(listed)]
# A flag of this type may be given several times. One value needs no list around it.
Repeated = Annotated[
    tuple[str, ...], NoDecode, BeforeValidator(lambda v: [v] if isinstance(v, str) else v)
]


def flag(key: str) -> str:
    return f"--{key.replace('_', '-')}"


class ModelSettings(BaseSettings):
    """Every command that loads a model has these settings."""

    model_config = SettingsConfigDict(
        env_prefix="ARENO_",
        env_ignore_empty=True,
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        use_attribute_docstrings=True,
    )

    # These keys are not read from `ARENO_*` variables.
    keys_without_variables: ClassVar[tuple[str, ...]] = ()

    _written: dict[str, str] = PrivateAttr({})

    model_hub: Hub = "hf"
    """Where models and datasets that are not local come from."""
    system_prompt: str | None = None
    """The system message for chats that have none. A run saves it with the model."""
    chat_template: Path | None = None
    """A Jinja file in place of the model's template. A run saves it with the model."""
    add_tool_markup: bool = False
    """Add Hermes's markup for tools to a template that has none. Rows with tools imply it."""
    disable_thinking: bool = False
    """Turn reasoning off in the chat template. Checkpoints are saved with it off."""
    max_image_pixels: int | None = Field(None, ge=0)
    """Shrink larger images to this area; 0 means no limit. Default: by the model's family."""
    max_video_tokens: int | None = Field(None, ge=0)
    """Shrink a video's frames to this many tokens; 0 leaves it to the model. Default: 640."""
    max_video_frames: int | None = Field(None, ge=0)
    """Sample at most this many frames of a video; 0 leaves it to the model. Default: 16."""
    device: Device = "auto"
    """Where the model computes. `auto` takes a GPU if there is one."""
    dtype: Precision = "auto"
    """What it computes in. `auto` is the fastest that the hardware has instructions for."""
    quantize: str | None = None
    """Keep every frozen model's matrices in int8, int4, nf4 or none. Default: as an adapter was."""
    model_impl: str = "auto"
    """What runs the model: native, or transformers. `auto` is native wherever that exists."""
    attn_backend: AttnBackend = "auto"
    """On a GPU: flash-attn where it can serve, or our own kernels. `auto` takes it if installed."""

    @field_validator("*", mode="wrap")
    @classmethod
    def _keep_objects(cls, value: Any, validate: Callable[[Any], Any]) -> Any:
        """Puts back the `GivenObject`s that validation has turned into plain text."""
        given = value if isinstance(value, list | tuple) else [value]
        checked = validate(value)
        if not (objects := {each: each for each in given if isinstance(each, GivenObject)}):
            return checked
        if isinstance(checked, list | tuple):
            return type(checked)(objects.get(each, each) for each in checked)
        return next(iter(objects))

    @field_validator("*")
    @classmethod
    def _fit_a_machine_word(cls, value: Any, about: ValidationInfo) -> Any:
        bits = 64 if about.field_name == "seed" else 63
        if isinstance(value, int) and abs(value) >> bits:
            raise ValueError(f"Input should be less than 2**{bits}")
        return value

    def as_written(self, text: str) -> str | None:
        """Returns a setting's text with its `${NAME}` unexpanded, or None if it had none."""
        return self._written.get(text)

    def runtime_config(self) -> RuntimeConfig:
        return RuntimeConfig(**self.model_dump(include={*RuntimeConfig.model_fields}))

    def refuse_given(self, reason: str, *keys: str) -> None:
        """Raises if the user set any of `keys`, which another setting leaves without effect."""
        for key in keys:
            if key in self.model_fields_set and not ignore_if_original(key, flag(key), reason):
                raise ArenoError(f"{flag(key)} has no effect {reason}. Drop it.")


class EngineSettings(ModelSettings):
    """Every command that generates has these settings."""

    max_cache_tokens: Count | None = None
    """The size of generation's cache. Default: set by the free memory."""
    kv_block_size: PageSize = 16
    """Tokens in a page of the cache."""
    eager_decode: bool = False
    """Run every decode step through Python, and replay no CUDA graph or other recording."""
    speculate: PathOrName = "auto"
    """Drafts, which change no token: ngram, a smaller model, or none. `auto` is ngram if exact."""
    tool_parser: str | None = None
    """The format of tool calls. Default: the one that suits the chat template."""


class ParallelSettings(ModelSettings):
    world_size: int = Field(default_factory=lambda: Launcher.world_size() or 1, ge=1, le=MAX_RANKS)
    """Ranks, each a process. Default: the fewest that the layout needs, or a launcher's."""
    tp_size: Ranks = 1
    """Ranks that hold one copy of the model between them. A single rank uses every core."""

    @model_validator(mode="after")
    def _hold_one_copy_by_default(self) -> Self:
        if "world_size" not in self.model_fields_set and not Launcher.world_size():
            vars(self)["world_size"] = self.tp_size * getattr(self, "cp_size", 1)  # they are frozen
        return self


class InputSettings(ModelSettings):
    ckpt: PathOrName
    """The model: a folder, a hub id with any @REVISION, a LoRA adapter or a run's folder."""
    dataset_path: PathOrName
    """A file of rows, a workbook, a document, an archive, a folder, or NAME[:CONFIG[:SPLIT]]."""
    dataset_loader_fn: PathOrName | None = None
    """A Python file that defines `load_training_dataset`, or FILE:FUNCTION."""
    prompt_key: Columns = None
    """The column with the prompt. Several, separated by commas, become its paragraphs."""
    answer_key: Columns = None
    """The column with the answer that rewards check. Several become a JSON object."""
    messages_key: str | None = None
    """The column with the whole chat."""
    max_context_len: int | None = Field(None, ge=2)
    """The longest prompt plus response. Default: the model's context."""
    seed: int = 0
    """Seeds the order of the rows and the sampling."""

    def column_keys(self) -> dict[str, str]:
        """Returns the columns that settings named `<key>_key` give. An algorithm may add some."""
        return {key: name for key in NAMEABLE_KEYS if (name := getattr(self, f"{key}_key", None))}

    def rollout_plan(self) -> RolloutPlan:
        """Each group of settings adds its own part to the plan."""
        return RolloutPlan(reward_workers=min(8, max(2, os.cpu_count() or 2)))


class SamplingSettings(EngineSettings, InputSettings):
    n_samples: Count = 8
    """Samples of each prompt."""
    max_new_tokens: Count = 3071
    """The longest response."""
    temperature: float = Field(1.0, ge=0)
    """Sampling temperature."""
    top_k: int = Field(-1, ge=-1)
    """Sample among this many tokens; -1 means all."""
    top_p: float = Field(1.0, gt=0, le=1)
    """Sample among the likeliest tokens that hold this much probability."""
    greedy: bool = False
    """Always take the likeliest token."""
    max_running_prompts: Count | None = Field(None, le=MAX_SAMPLES)
    """Sequences generated at once. Default: a step's samples, and at least 64 a replica."""

    sample_source: str | None = None
    """A plugin that makes the samples; `areno plugins` lists them. Default: one completion each."""
    source_params: dict[str, Any] = Field(default={})
    """Settings for --sample-source."""
    agent_fn: PathOrName | None = None
    """A Python file that defines `run_episode` or `run_agent`, or FILE:FUNCTION."""
    max_turns: Count = 32
    """An episode that asks for more replies is scored as truncated."""
    max_episodes: Count | None = Field(None, le=65_536)
    """Episodes that run at once. Default: 128, or 1 with --agent-in-process."""
    agent_timeout_s: Seconds = 300.0
    """An episode is killed after this long, not counting its waits for the model."""
    agent_in_process: bool = False
    """Run episodes on threads of this process, with no time limit, so that a debugger works."""

    @field_validator("n_samples")
    @classmethod
    def _limit_the_group(cls, count: int) -> int:
        """Unlike a field's bound, this holds where a subclass declares another default."""
        if count > MAX_GROUP:
            raise ValueError(f"Input should be less than or equal to {MAX_GROUP}")
        return count

    @model_validator(mode="wrap")
    @classmethod
    def _need_no_dataset(cls, values: Any, validate: Callable[[Any], Self]) -> Self:
        """A sample source may bring its own rows. --dataset-path is then empty."""
        name = values.get("sample_source") if isinstance(values, dict) else None
        if not name or installed().load("sample_sources", name).reads_dataset:
            return validate(values)
        if values.get("dataset_path"):
            raise ValueError(f"The sample source '{name}' reads no dataset. Drop --dataset-path.")
        settings = validate(values | {"dataset_path": "none"})
        vars(settings)["dataset_path"] = ""  # the fields are frozen
        settings.model_fields_set.discard("dataset_path")
        return settings

    @model_validator(mode="after")
    def _refuse_idle_sampling_settings(self) -> Self:
        if not self.agent_fn:
            keys = "max_turns", "max_episodes", "agent_timeout_s", "agent_in_process"
            self.refuse_given("without --agent-fn", *keys)
        elif self.sample_source not in (None, "agent"):
            raise ValueError("--agent-fn is a sample source too. Drop it, or --sample-source.")
        if not self.sample_source:
            self.refuse_given("without --sample-source", "source_params")
        if self.agent_in_process:
            self.refuse_given("with --agent-in-process", "agent_timeout_s")
        return self

    def sampling_params(self) -> SamplingParams:
        names = {"greedy", "temperature", "top_k", "top_p", "max_new_tokens", "max_context_len"}
        return SamplingParams(**self.model_dump(include=names))

    def rollout_plan(self) -> RolloutPlan:
        return replace(
            super().rollout_plan(),
            n_samples=self.n_samples,
            params=self.sampling_params(),
            source="agent" if self.agent_fn else self.sample_source,
            tool_parser=self.tool_parser,
            max_cache_tokens=self.max_cache_tokens,
        )


class RewardSettings(SamplingSettings):
    reward: Repeated = ()
    """[WEIGHT*]NAME[=ARGUMENT] or [WEIGHT*]FILE:FUNCTION. Repeat it to add terms up."""
    reward_fn_path: PathOrName | None = None
    """A Python file that defines `reward_fn`, or FILE:FUNCTION: one more term."""
    reward_ckpt: PathOrName | None = None
    """A reward model: one more term."""
    reward_label: str | None = None
    """The label of --reward-ckpt whose probability is the reward. Default: the second of two."""
    reward_timeout_s: Seconds = 60.0
    """A reward call that takes longer is killed, and its samples are left out."""
    reward_workers: Count | None = Field(None, le=4096)
    """Processes that run the rewards. Default: the cores, from 2 to 8."""
    reward_retries: int = Field(0, ge=0, le=20)
    """Times to try a call again after an error or a time-out, with growing pauses."""
    truncated_reward: float | None = Field(None, gt=-1e9, lt=1e9)
    """For a sample that a limit cut off. Default: a reply's own, and an episode's 0 or lower."""
    failure_reward: float | None = Field(None, gt=-1e9, lt=1e9)
    """For a sample whose reward or agent failed. Default: it is left out of training."""
    reward_whole_turn: bool = True
    """Rewards see a completion with what the prompt wrote of its turn, such as `<think>`."""
    reward_in_process: bool = False
    """Run the rewards in this process, with no time limit, so that a debugger works."""

    @model_validator(mode="after")
    def _check_rewards(self) -> Self:
        if self.reward_in_process:
            self.refuse_given("with --reward-in-process", "reward_timeout_s", "reward_workers")
        if self.agent_fn:
            self.refuse_given("with --agent-fn", "reward_whole_turn")
        if self.reward_label and not self.reward_ckpt:
            self.refuse_given("without --reward-ckpt", "reward_label")
        self.reward_specs()
        return self

    def reward_specs(self) -> list[RewardSpec]:
        terms = [*map(RewardSpec.parse, self.reward)]
        if not (file := self.reward_fn_path):
            return terms
        given = given_object(file)
        # With no suffix, a file would pass for a stock reward's name.
        return [RewardSpec(file if "." in file or given else f"./{file}", given=given), *terms]

    def rollout_plan(self) -> RolloutPlan:
        plan = super().rollout_plan()
        workers = self.reward_workers or plan.reward_workers
        return replace(
            plan,
            is_scored=True,
            rewards=tuple(self.reward_specs()),
            whole_turn=self.reward_whole_turn,
            truncated_reward=self.truncated_reward,
            failure_reward=self.failure_reward,
            reward_ckpt=self.reward_ckpt,
            reward_label=self.reward_label,
            reward_workers=None if self.reward_in_process else workers,
            reward_timeout_s=self.reward_timeout_s,
            reward_retries=self.reward_retries,
        )


S = TypeVar("S", bound=ModelSettings)


def validated(kind: type[S], values: Mapping[str, Any], origins: Mapping[str, str] = {}) -> S:
    """Returns the settings, or says what is wrong. `origins` names where a key was written."""
    written: dict[str, str] = {}
    try:
        settings = kind(**with_variables(values, written))
    except ValidationError as error:
        faults = (_explain(each, values, origins) for each in error.errors())
        raise ArenoError("\n".join(faults)) from None  # pydantic's message quotes every setting
    settings._written = written
    return settings


def with_variables(values: Mapping[str, Any], written: dict[str, str]) -> dict[str, Any]:
    """Expands each `${NAME}`, and notes in `written` what each new text was before."""

    def expand(text: str) -> str:
        if not REFERENCE.search(text):
            return text
        written[new := expanded(text)] = text
        return new

    return {
        key: value if key in LITERAL_KEYS else map_texts(expand, shallow(value, flag(key)))
        for key, value in values.items()
    }


def _explain(error: ErrorDetails, values: Mapping[str, Any], origins: Mapping[str, str]) -> str:
    message = error["msg"].removeprefix("Value error, ")
    if not error["loc"]:
        return message
    key = str(error["loc"][0])
    if error["type"] == "missing":
        return f"{flag(key)} is required: give the flag, or set '{key}' in a recipe."
    is_table = isinstance(value := values.get(key, error["input"]), Mapping)  # it may hold a key
    shown = "this table" if is_table else f"{value!r:.200}"
    return f"{origins.get(key, flag(key))} cannot be {shown}. {message}."
