"""The settings of a run. Each field is a recipe key, a flag and an `ARENO_*` variable."""

from pathlib import Path
from typing import Annotated, Self

from pydantic import Field, model_validator
from pydantic_settings import BaseSettings, SettingsConfigDict

from areno.config import (
    ArenoConfig,
    Beta,
    DecayStyle,
    LoraConfig,
    Offload,
    OptimizerConfig,
    RuntimeConfig,
)
from areno.errors import ArenoError
from areno.sequences import SamplingParams

Count = Annotated[int, Field(ge=1)]
# Marks a string that names a local file or folder when it can, and something else otherwise.
MAYBE_PATH = "maybe path"
PathOrName = Annotated[str, Field(min_length=1), MAYBE_PATH]


def flag(key: str) -> str:
    return f"--{key.replace('_', '-')}"


class RunConfig(BaseSettings):
    """An algorithm subclasses this and adds its own fields. Their docstrings are the help."""

    model_config = SettingsConfigDict(
        env_prefix="ARENO_",
        env_ignore_empty=True,
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        use_attribute_docstrings=True,
    )

    algo: str
    """The algorithm; `areno plugins` lists them."""
    ckpt: PathOrName
    """The model to start from: a folder or a Hugging Face hub id."""
    dataset_path: Path
    """A JSONL or JSON file."""
    eval_dataset_path: Path | None = None
    """Held-out rows, evaluated before and after training."""
    eval_interval: Count | None = None
    """Also evaluate every this many steps."""
    save_path: Path | None = None
    """The run's folder. Default: a new one under runs/."""
    save_interval: Count = 100
    """Steps between checkpoints. The last step is always saved."""

    epochs: Count | None = None
    """Passes over the dataset. Default: 10, or as many as --max-steps takes."""
    max_steps: Count | None = None
    """Stop after this many steps."""
    batch_size: Count = 4
    """Dataset rows in a step."""
    shuffle: bool = True
    """Visit the rows in a new order in each epoch."""
    seed: int = 0
    """Seeds the order of the rows and the sampling."""

    max_context_len: int | None = Field(None, ge=2)
    """The longest prompt plus response; longer rows are skipped. Default: the model's context."""
    disable_thinking: bool = False
    """Give the chat template enable_thinking=False."""

    lr: float = Field(1e-6, ge=0)
    """The peak learning rate."""
    min_lr: float | None = Field(None, ge=0)
    """The learning rate once it has decayed. Default: 1e-7, or --lr if that is lower."""
    lr_warmup_steps: int = Field(0, ge=0)
    """Updates over which the learning rate rises."""
    lr_decay_steps: int = Field(1000, ge=0)
    """The update at which the learning rate reaches --min-lr."""
    lr_decay_style: DecayStyle = "cosine"
    """The shape of the decay."""
    adam_beta1: Beta = 0.9
    """AdamW's decay of the gradient's mean."""
    adam_beta2: Beta = 0.999
    """AdamW's decay of the squared gradient's mean."""
    weight_decay: float = Field(0.01, ge=0)
    """AdamW's weight decay, on matrices only."""
    grad_clip_norm: float = Field(1.0, ge=0)
    """The largest gradient norm; 0 means no clipping."""
    adam_8bit: bool = False
    """Keep AdamW's moments in one byte each."""
    optimizer_state_offload: Offload = "none"
    """Keep AdamW's moments in the CPU's memory, wherever the model is."""

    lora_rank: Count | None = None
    """Train LoRA adapters of this rank, and not the weights."""
    lora_alpha: float | None = Field(None, gt=0)
    """The adapters' output is scaled by this over the rank. Default: 16."""
    lora_target_modules: str | list[str] | None = None
    """Projections to adapt, separated by commas. Default: all of them."""
    lora_adapter_path: Path | None = None
    """Go on training this saved adapter."""

    mini_bs: Count | None = None
    """The most rows in a micro-batch. Default: as many as fit its tokens."""
    gradient_accumulation_steps: Count | None = None
    """Update after this many micro-batches of --mini-bs (or 16) rows. Default: once a step."""
    micro_batch_tokens: Count | None = None
    """The most tokens in a micro-batch. Default: set by the free memory."""
    activation_checkpointing: bool | None = None
    """Recompute activations to save memory. Default: only where they would not fit."""
    world_size: int = Field(1, ge=1, le=1)
    """Workers. One uses every core."""
    tp_size: int = Field(1, ge=1, le=1)
    """Tensor-parallel width."""

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if self.eval_interval and not self.eval_dataset_path:
            raise ValueError("--eval-interval needs --eval-dataset-path.")
        self.sdk_config()
        return self

    def sdk_config(self) -> ArenoConfig:
        return ArenoConfig(
            optimizer=OptimizerConfig(
                **self.model_dump(
                    include={*OptimizerConfig.model_fields} - {"grad_clip_norm", "min_lr"}
                ),
                min_lr=min(1e-7, self.lr) if self.min_lr is None else self.min_lr,
                state_offload=self.optimizer_state_offload,
                betas=(self.adam_beta1, self.adam_beta2),
                grad_clip_norm=self.grad_clip_norm or None,
            ),
            runtime=RuntimeConfig(**self.model_dump(include={*RuntimeConfig.model_fields})),
            lora=self._lora(),
            seed=self.seed,
        )

    def refuse_given(self, reason: str, *keys: str) -> None:
        """For settings that another one leaves without effect."""
        for key in keys:
            if key in self.model_fields_set:
                raise ArenoError(f"{flag(key)} has no effect {reason}. Drop it.")

    def _lora(self) -> LoraConfig | None:
        given = {
            name: value
            for name in LoraConfig.model_fields
            if (value := getattr(self, f"lora_{name}")) is not None
        }
        if isinstance(targets := given.get("target_modules"), str):
            given["target_modules"] = targets.replace(",", " ").split()
        return LoraConfig(**given) if given else None


class RolloutConfig(RunConfig):
    """For algorithms that sample from the model."""

    n_samples: Count = 8
    """Samples of each prompt."""
    max_prompt_tokens: Count = 1024
    """Longer prompts are skipped and counted."""
    max_new_tokens: Count = 256
    """The longest response."""
    temperature: float = Field(1.0, ge=0)
    """Sampling temperature."""
    top_k: int = Field(-1, ge=-1)
    """Sample among this many tokens; -1 means all."""
    top_p: float = Field(1.0, gt=0, le=1)
    """Sample among the likeliest tokens that hold this much probability."""
    greedy: bool = False
    """Always take the likeliest token."""
    max_running_prompts: Count | None = None
    """Sequences generated at once. Default: a step's samples, and at least 64."""

    def sampling_params(self) -> SamplingParams:
        names = {"greedy", "temperature", "top_k", "top_p", "max_new_tokens", "max_context_len"}
        return SamplingParams(**self.model_dump(include=names))

    def sdk_config(self) -> ArenoConfig:
        running = self.max_running_prompts or max(64, self.batch_size * self.n_samples)
        return super().sdk_config().model_copy(update={"max_running_prompts": running})


class RewardConfig(RolloutConfig):
    """For algorithms that score their samples."""

    reward_fn_path: Path | None = None
    """A Python file that defines `reward_fn`, or FILE:FUNCTION."""
    reward_ckpt: PathOrName | None = None
    """A reward model. With a reward file too, the two scores are added."""
