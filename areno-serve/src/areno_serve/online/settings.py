"""The settings of `areno online`, beside the algorithm's and the server's."""

from functools import cache
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

from pydantic import Field, create_model, model_validator

from areno.internal import start_run
from areno.plugin import ArenoError, Count, RolloutConfig, RunConfig
from areno_serve.settings import ListenerSettings

# These settings are about a dataset, or about agents that a run starts itself.
NOT_ONLINE = (
    *(
        "dataset_path",
        "mix",
        "max_rows",
        "eval_share",
        "epochs",
        "shuffle",
        "agent_fn",
        "max_episodes",
        "agent_timeout_s",
    ),
    *("agent_in_process", "truncated_reward", "reward_whole_turn", "max_turns"),
    *("sample_source", "source_params"),
)
_EVAL_INTERVAL, _ROLLBACK_THRESHOLD = 5, 0.1


class OnlineSettings(ListenerSettings, RolloutConfig):
    # Kubernetes sets `ARENO_PORT` to a URL wherever a service is named areno.
    keys_without_variables: ClassVar = ("host", "port")
    keys_without_flags: ClassVar = NOT_ONLINE

    dataset_path: str = ""
    sample_source: str | None = "online"
    lr_decay_style: Literal["constant", "linear", "cosine"] = "constant"
    """The shape of the learning rate's decay."""
    batch_size: Count = 16
    """Episodes in a step."""
    n_samples: Count = 8
    """The most episodes of one task_id that form a group."""
    max_staleness: int = Field(16, ge=1, le=1024)
    """An episode is left out once this many steps have passed since its first token."""
    max_running_prompts: Count | None = Field(128, le=1 << 22)
    """Sequences generated at once."""
    max_buffer: Count | None = None
    """Episodes that may wait for training, before new sessions get 429. Default: 4 steps' worth."""
    max_sessions: Count | None = None
    """Sessions that may be open or wait for training. Default: as many as stay fresh."""
    max_prompt_tokens: Count = 1024
    """Held-out rows with longer prompts are skipped and counted."""
    session_timeout_s: float = Field(3600.0, gt=0, le=1e9)
    """A session's key expires once it has not been used for this long."""

    @model_validator(mode="before")
    @classmethod
    def _guard_by_default(cls, values: Any) -> Any:
        guards = {"eval_interval": _EVAL_INTERVAL, "rollback_threshold": _ROLLBACK_THRESHOLD}
        return guards | values if values.get("eval_dataset_path") else values

    @model_validator(mode="after")
    def _refuse_idle_online_settings(self) -> Self:
        if given := self.model_fields_set.intersection(NOT_ONLINE):
            raise ValueError(f"'{min(given)}' has no effect online, where clients bring the work.")
        if not self.eval_dataset_path:
            self.refuse_given("without --eval-dataset-path", "eval_rows")
        elif hasattr(self, "reward") and not any(
            getattr(self, key, None)
            for key in ("reward", "eval_reward", "reward_fn_path", "reward_ckpt")
        ):
            raise ValueError("The held-out rows need a reward: give --eval-reward or --reward.")
        if self.buffer_size < self.batch_size:
            raise ValueError("--max-buffer must hold at least --batch-size episodes.")
        return self

    @property
    def buffer_size(self) -> int:
        return self.max_buffer or 4 * self.batch_size

    @property
    def session_limit(self) -> int:
        """By default, all the sessions could end at once and be trained before they are stale."""
        return self.max_sessions or (self.max_staleness + 1) * self.batch_size


@cache
def online_config(own: type[RunConfig]) -> type[RunConfig]:
    if not issubclass(own, RolloutConfig):
        raise ArenoError("This --algo learns from a dataset. Online, choose one that samples.")
    # pydantic would take every inherited field from the first base, and lose the algorithm's own.
    ours, usual = OnlineSettings.model_fields, RolloutConfig.model_fields
    fields: dict[str, Any] = {
        key: (field.annotation, field)
        for key, field in own.model_fields.items()
        if key in usual and ours[key].default == usual[key].default
    }
    return create_model(f"Online{own.__name__}", __base__=(OnlineSettings, own), **fields)


def start(recipe: Path | None, **flags: Any) -> None:
    start_run(recipe, online_config, **flags)
