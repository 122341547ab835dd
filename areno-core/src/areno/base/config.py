"""The config classes of the SDK."""

import math
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from areno.base.errors import ArenoError, did_you_mean

Hub = Literal["hf", "modelscope"]
Device = Literal["auto", "cpu", "cuda"]
Precision = Literal["auto", "float32", "bfloat16", "float16"]
AttnBackend = Literal["auto", "flash", "native"]
Beta = Annotated[float, Field(ge=0, lt=1)]
# docs/limits.md lists the limits on sizes. Each is far above any real use.
MAX_RANKS = MAX_GROUP = MAX_LORA_RANK = 65_536
MAX_SAMPLES = 1 << 22  # in a step, or generated at once
Ranks = Annotated[int, Field(ge=1, le=MAX_RANKS)]
PageSize = Annotated[int, Field(ge=1, le=16_384)]
Seconds = Annotated[float, Field(gt=0, le=1e9)]
Token = Annotated[str, Field(min_length=1)]
Offload = Literal["none", "cpu"]
Head = Literal["lm", "value", "reward"]
DecayStyle = Literal["constant", "linear", "cosine"]

# Keys that tune the original AReno's GPU runtime and logging, and can change no result.
_WITHOUT_EFFECT = {
    "": ("devices", "decode_progress_interval_s"),
    "optimizer": ("fp32_master_bucket_numel",),
    "runtime": ("keep_rollout_state", "decode_graph_buckets"),
}


class FrozenConfig(BaseModel):
    """An immutable config that refuses an unknown key, with a suggestion."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, values: Any) -> Any:
        for key in values if isinstance(values, dict) else ():
            if key not in cls.model_fields:
                raise ValueError(f"Unknown key '{key}'.{did_you_mean(key, cls.model_fields)}")
        return values


class OptimizerConfig(FrozenConfig):
    lr: float = Field(1e-4, ge=0)
    min_lr: float = Field(0.0, ge=0)
    lr_warmup_steps: int = Field(0, ge=0)
    lr_decay_steps: int = Field(0, ge=0)
    lr_decay_style: DecayStyle = "constant"
    betas: tuple[Beta, Beta] = (0.9, 0.95)
    weight_decay: float = Field(0.0, ge=0)
    grad_clip_norm: float | None = Field(None, gt=0)
    adam_8bit: bool = False
    state_offload: Offload = "none"

    @model_validator(mode="after")
    def _check_schedule(self) -> Self:
        if self.lr_decay_style != "constant":
            if self.min_lr > self.lr:
                raise ValueError(f"min_lr ({self.min_lr}) is above lr ({self.lr}). Lower min_lr.")
            if 0 < self.lr_decay_steps <= self.lr_warmup_steps:
                raise ValueError("lr_decay_steps counts the warm-up, so it must be the larger.")
        return self


class RuntimeConfig(FrozenConfig):
    """Runtime settings. A size that is left as None is derived from the available memory."""

    device: Device = "auto"
    dtype: Precision = "auto"
    quantize: str | None = None
    model_impl: str = "auto"
    attn_backend: AttnBackend = "auto"
    eager_decode: bool = False
    speculate: str = "auto"
    kv_block_size: PageSize = 16
    max_cache_tokens: int | None = Field(None, ge=1)
    micro_batch_tokens: int | None = Field(None, ge=1)
    activation_checkpointing: bool | None = None


class PlannedGpus(RuntimeConfig):
    """A runtime for GPUs that are not present, used only to plan memory."""

    gpu_bytes: int


class LoraConfig(FrozenConfig):
    """New LoRA adapters of `rank`, or the saved ones at `adapter_path`."""

    rank: int | None = Field(None, ge=1, le=MAX_LORA_RANK)
    alpha: float = Field(16.0, gt=0)
    target_modules: tuple[str, ...] | None = Field(None, min_length=1)
    modules_to_save: tuple[str, ...] = ()
    trainable_tokens: tuple[Token, ...] = ()
    adapter_path: Path | None = None

    @model_validator(mode="after")
    def _check_source(self) -> Self:
        if self.adapter_path and self.model_fields_set - {"adapter_path"}:
            raise ValueError(
                "A saved LoRA adapter has its own rank and targets. Drop the other LoRA settings."
            )
        if not (self.adapter_path or self.rank):
            raise ValueError("LoRA needs a rank (--lora-rank) or a saved adapter's path.")
        return self


@dataclass(frozen=True)
class ModelRole:
    """A role is a model beside the actor. Its `head` says what it gives for each token.

    An "lm" head gives log-probs, and a "value" head gives numbers for the actor's tokens. A
    "reward" head is a sequence classifier's, with its own tokenizer. By default, the name decides.

    `path` is a model, a run or a LoRA adapter. The actor's own path stands for the actor as it
    started, with any saved adapter, unless `inherits_adapter` is off. `label` chooses among the
    labels of a reward model that has several.
    """

    name: str
    path: str
    trainable: bool = False
    optimizer_lr: float | None = None
    head: Head | None = None
    inherits_adapter: bool = True
    label: str | None = None


class ParallelConfig(FrozenConfig):
    """The layout of the ranks. Rank 0 drives generation, so rollout ranks come first."""

    world_size: Ranks = 1
    tp_size: Ranks = 1
    cp_size: Ranks = 1
    fsdp: bool = False
    rollout_devices: int = Field(0, ge=0)
    worker_timeout_s: Seconds = 120.0

    def check_sizes(self) -> None:
        """Refuses sizes that conflict. This runs late, once `Trainer` has set `world_size`."""
        if self.rollout_devices >= self.world_size:
            raise ArenoError("--rollout-devices must leave some of --world-size for training.")
        common = math.gcd(self.world_size, self.rollout_devices)
        if common % self.tp_size:
            sizes = ", ".join(str(size) for size in range(1, common + 1) if not common % size)
            others = " and --rollout-devices" if self.rollout_devices else ""
            raise ArenoError(f"--tp-size must divide --world-size{others}. It can be {sizes}.")
        if self.copies % self.cp_size:
            sizes = ", ".join(str(n) for n in range(1, self.copies + 1) if not self.copies % n)
            raise ArenoError(
                f"--cp-size must divide the ranks that train, over --tp-size. It can be {sizes}."
            )

    @property
    def samplers(self) -> range:
        return range(self.rollout_devices or self.world_size)

    @property
    def trainers(self) -> range:
        return range(self.rollout_devices, self.world_size)

    @property
    def process_groups(self) -> list[range]:
        return [self.samplers, self.trainers] if self.rollout_devices else [self.samplers]

    @property
    def copies(self) -> int:
        """Returns how many of the ranks that train have each tensor-parallel shard."""
        return len(self.trainers) // self.tp_size

    @property
    def replicas(self) -> int:
        """Returns the number of data-parallel replicas, which divide an update's rows."""
        return self.copies // self.cp_size

    @property
    def sampling_replicas(self) -> int:
        return (self.rollout_devices or self.world_size) // self.tp_size

    @property
    def shards_weights(self) -> bool:
        return self.fsdp and self.copies > 1


class ArenoConfig(ParallelConfig):
    trains: ClassVar[bool] = True

    optimizer: OptimizerConfig = OptimizerConfig()
    runtime: RuntimeConfig = RuntimeConfig()
    lora: LoraConfig | None = None
    add_tokens: tuple[Token, ...] = Field((), max_length=1 << 18)
    unfreeze_mm_tower: bool = False
    router_aux_loss_coef: float = Field(0.0, ge=0, allow_inf_nan=False)
    max_running_prompts: int = Field(64, ge=1)
    seed: int | None = None
    # The original AReno has these too. `Trainer` checks them against its own arguments.
    model_path: str | None = None
    dp_size: int | None = None
    dummy_load: Literal[False] = False

    @model_validator(mode="before")
    @classmethod
    def _drop_keys_without_effect(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        values = {key: dict(v) if isinstance(v, dict) else v for key, v in values.items()}
        for section, keys in _WITHOUT_EFFECT.items():
            table = values.get(section) if section else values
            for key in keys if isinstance(table, dict) else ():
                if table.pop(key, None) is not None:
                    warnings.warn(f"ArenoConfig: '{key}' has no effect here.", stacklevel=3)
        return values

    @model_validator(mode="after")
    def _check_tokens(self) -> Self:
        if self.add_tokens and self.lora and self.lora.adapter_path:
            raise ValueError(
                "A saved LoRA adapter brings its own tokens. Drop --add-tokens, or merge it first."
            )
        return self


class InferenceConfig(ArenoConfig):
    """The config of a model that never trains, so no memory is reserved for training."""

    trains: ClassVar[bool] = False


class ScorerConfig(ArenoConfig):
    """The config of an actor with a score head in place of its language head."""
