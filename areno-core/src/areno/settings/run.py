"""A run's settings. Each field is a recipe key, a flag and an `ARENO_*` variable."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self

from pydantic import Field, PrivateAttr, model_validator

from areno.base.config import (
    MAX_LORA_RANK,
    MAX_SAMPLES,
    ArenoConfig,
    Beta,
    DecayStyle,
    LoraConfig,
    Offload,
    OptimizerConfig,
    ParallelConfig,
    PlannedGpus,
    Ranks,
    RuntimeConfig,
    ScorerConfig,
    Seconds,
)
from areno.batch.sequences import SamplingParams
from areno.rewards.spec import RewardSpec
from areno.settings.groups import (
    Count,
    InputSettings,
    ParallelSettings,
    PathOrName,
    Repeated,
    RewardSettings,
    SamplingSettings,
)
from areno.settings.rollout_plan import RolloutPlan

# This marks a setting that the run chooses if the user does not. Until then it has a placeholder.
CHOSEN = "chosen by the run"
LENGTH_KEYS = ("epochs", "max_steps")
# --gradient-accumulation-steps counts in this many rows, the original AReno's --mini-bs.
ACCUMULATION_ROWS = 16


def _at_commas(*texts: str) -> tuple[str, ...]:
    return tuple(token.strip() for text in texts for token in text.split(",") if token.strip())


class RunConfig(ParallelSettings, InputSettings):
    """An algorithm subclasses this config to add fields. A field's docstring is its help text."""

    # If this is set, the model that trains gives one score for each token, and cannot generate.
    trains_scorer: ClassVar[bool] = False

    _chosen: frozenset[str] = PrivateAttr(frozenset())

    algo: str
    """A name from `areno plugins`, or FILE:CLASS. Default: what the rows and reward suit."""
    dry_run: bool = False
    """Show the rows, their lengths and the memory needed, and try the reward. Load no weights."""
    plan_gpu_gb: float | None = Field(None, gt=0)
    """With --dry-run, plan for --world-size GPUs with this much memory each."""
    mix: Repeated = ()
    """[WEIGHT*]PATH: another dataset, with WEIGHT rows for each of --dataset-path. Repeatable."""
    max_rows: Count | None = None
    """Read only the first N rows of --dataset-path and of each --mix."""
    eval_share: Annotated[float | None, CHOSEN] = Field(None, ge=0, lt=1)
    """Hold out this share of the rows, the same under any --seed. Default: 0.1, from 20 rows on."""
    eval_dataset_path: PathOrName | None = None
    """Held-out rows, evaluated before and after training."""
    eval_rows: Annotated[Count | None, CHOSEN] = None
    """Hold out the dataset's first N rows. With other held-out rows, use N of those."""
    eval_interval: Annotated[int, CHOSEN] = Field(0, ge=0)
    """Steps between evaluations; 0 means only before and after. Default: about four a run."""
    early_stopping_patience: Count | None = None
    """Stop after this many evaluations in a row that do not beat the best."""
    rollback_threshold: float | None = Field(None, ge=0)
    """Go back to the best weights when an evaluation is worse than theirs by more than this."""
    save_path: Path | None = None
    """The run's folder. Default: a new one under runs/."""
    save_interval: Count = 100
    """Steps between checkpoints. The last step and the best evaluated one are saved too."""
    keep_checkpoints: int = Field(2, ge=0)
    """Keep the newest N checkpoints, and the best; 0 means all."""
    resume: bool = False
    """Continue the run in --save-path, or start it if there is none."""
    metrics_log_dir: Path | None = None
    """Where TensorBoard's files go. Default: tensorboard/ in the run's folder."""
    tracker: Repeated = ()
    """Also log to this tracker; `areno plugins` lists them. Repeatable."""

    epochs: Annotated[Count | None, CHOSEN] = None
    """Passes over the dataset. Default: one, or up to 10 if there are few rows."""
    max_steps: Count | None = None
    """Stop after this many steps."""
    batch_size: Annotated[Count, CHOSEN] = 4
    """Dataset rows in a step. Default: by the algorithm, the rows and the replicas."""
    shuffle: bool = True
    """Visit the rows in a new order in each epoch."""

    lr: Annotated[float, CHOSEN] = Field(1e-6, ge=0)
    """The peak learning rate. Default: by the algorithm, LoRA and the model's width."""
    min_lr: Annotated[float | None, CHOSEN] = Field(None, ge=0)
    """The learning rate once it has decayed. Default: a tenth of --lr."""
    lr_warmup_steps: Annotated[int, CHOSEN] = Field(0, ge=0)
    """Updates over which the learning rate rises. Default: a twentieth of its decay."""
    lr_decay_steps: Annotated[int, CHOSEN] = Field(0, ge=0)
    """The update at which the learning rate reaches --min-lr. Default: the run's last."""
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
    """Keep AdamW's moments in the CPU's memory, and the fp32 weights too unless --fsdp is on."""

    lora_rank: Count | None = Field(None, le=MAX_LORA_RANK)
    """Train LoRA adapters of this rank, and not the weights."""
    lora_alpha: float | None = Field(None, gt=0)
    """The adapters' output is scaled by this over the rank. Default: 16."""
    lora_target_modules: str | list[str] | None = None
    """Modules to adapt, separated by commas, or all-linear. Default: the dense projections."""
    lora_modules_to_save: str | list[str] | None = None
    """Modules to train in full beside the adapters, such as embed_tokens,lm_head."""
    lora_trainable_tokens: Annotated[str | list[str] | None, CHOSEN] = None
    """Tokens whose embeddings are trained, separated by commas. Default: an untrained turn end."""
    lora_adapter_path: Path | None = None
    """Go on training this saved adapter."""

    add_tokens: Repeated = ()
    """New tokens, separated by commas. The model gets a row for each, and trains it."""
    unfreeze_mm_tower: bool = False
    """Train the vision tower and its projector too."""
    router_aux_loss_coef: float = Field(0.0, ge=0)
    """The weight of the experts' load-balancing loss. It costs one more forward pass."""

    mini_bs: Count | None = None
    """The most rows in a micro-batch. Default: as many as fit its tokens."""
    gradient_accumulation_steps: Count | None = None
    """Update after this many micro-batches of --mini-bs (or 16) rows. Default: once a step."""
    micro_batch_tokens: Count | None = None
    """The most tokens in a micro-batch. Default: set by the free memory."""
    max_row_tokens: Annotated[int | None, CHOSEN] = Field(None, ge=2)
    """Skip a longer row or pair, and end a sample there. Default: what the free memory holds."""
    activation_checkpointing: bool | None = None
    """Recompute activations to save memory, and keep none from the rollout. Default: as needed."""
    fsdp: bool = False
    """Shard the weights, the gradients and AdamW's state among the ranks that train."""
    cp_size: Ranks = 1
    """Ranks that divide each micro-batch's tokens between them, for rows too long for one."""
    worker_timeout_s: Seconds = 120.0
    """A rank that gives no sign of life for this long ends the run."""

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if self.eval_dataset_path and self.eval_share:
            self.refuse_given("with --eval-dataset-path", "eval_share")
        if not (self.eval_interval or self.is_open("eval_interval")):
            self.refuse_given("with --eval-interval 0", "early_stopping_patience")
        if self.resume and not self.save_path:
            raise ValueError("--resume needs --save-path, the folder of the run to continue.")
        if self.plan_gpu_gb and not self.dry_run:
            raise ValueError("--plan-gpu-gb needs --dry-run.")
        if self.world_size == 1:
            self.refuse_given("with one rank", "worker_timeout_s")
        self.sdk_config().check_sizes()
        return self

    def is_open(self, key: str) -> bool:
        """Returns whether the run has yet to choose this setting."""
        is_decided = key in self.model_fields_set or key in self._chosen
        return CHOSEN in type(self).model_fields[key].metadata and not is_decided

    def with_chosen(self, **values: Any) -> Self:
        """Returns a copy with `values`, which do not count as given by the user."""
        copy = self.model_copy()
        vars(copy).update(values)  # the fields are frozen
        copy._chosen = self._chosen.union(values)
        return copy

    def with_defaults(self, **values: Any) -> Self:
        """Returns a copy with those of `values` that are still open."""
        return self.with_chosen(**{k: v for k, v in values.items() if self.is_open(k)})

    @property
    def chosen(self) -> dict[str, Any]:
        """Returns the settings that the run has chosen, or kept from before it was resumed."""
        return {key: value for key, value in self if key in self._chosen}

    @property
    def holds_rows_out(self) -> bool:
        return bool(self.eval_dataset_path or self.eval_rows or self.eval_share)

    def runtime_config(self) -> RuntimeConfig:
        own = super().runtime_config()
        size = int((self.plan_gpu_gb or 0) * 1e9)
        return PlannedGpus(**own.model_dump(), gpu_bytes=size) if size else own

    def sdk_config(self) -> ArenoConfig:
        lr = max(self.lr, self.min_lr or 0) if self.is_open("lr") else self.lr
        return (ScorerConfig if self.trains_scorer else ArenoConfig)(
            optimizer=OptimizerConfig(
                **self.model_dump(
                    include={*OptimizerConfig.model_fields} - {"grad_clip_norm", "lr", "min_lr"}
                ),
                lr=lr,
                min_lr=self.min_lr or 0,
                state_offload=self.optimizer_state_offload,
                betas=(self.adam_beta1, self.adam_beta2),
                grad_clip_norm=self.grad_clip_norm or None,
            ),
            runtime=self.runtime_config(),
            lora=self._lora(),
            add_tokens=_at_commas(*self.add_tokens),
            seed=self.seed,
            unfreeze_mm_tower=self.unfreeze_mm_tower,
            router_aux_loss_coef=self.router_aux_loss_coef,
            **self.model_dump(include={*ParallelConfig.model_fields}),
        )

    def _lora(self) -> LoraConfig | None:
        given = {
            name: value
            for name in LoraConfig.model_fields
            if (value := getattr(self, f"lora_{name}")) is not None
        }
        for name in ("target_modules", "modules_to_save"):
            if isinstance(names := given.get(name), str):
                given[name] = names.replace(",", " ").split()
        if isinstance(tokens := given.get("trainable_tokens"), str):
            given["trainable_tokens"] = _at_commas(tokens)
        return LoraConfig(**given) if given else None


class EvalRewardConfig(RunConfig):
    """For algorithms that sample nothing, but whose result a reward can score."""

    eval_reward: Repeated = ()
    """Like --reward, for greedy answers to the held-out rows' prompts."""
    eval_max_new_tokens: Count = 256
    """The longest of those answers."""

    @model_validator(mode="after")
    def _refuse_idle_token_limit(self) -> Self:
        if not self.eval_reward:
            self.refuse_given("without --eval-reward", "eval_max_new_tokens")
        return self

    def rollout_plan(self) -> RolloutPlan:
        plan, rewards = super().rollout_plan(), tuple(map(RewardSpec.parse, self.eval_reward))
        params = plan.params or SamplingParams(
            max_new_tokens=self.eval_max_new_tokens, max_context_len=self.max_context_len
        )
        return replace(plan, params=params, eval_rewards=rewards)


class RolloutConfig(RunConfig, SamplingSettings):
    """For algorithms that sample from the model."""

    max_prompt_tokens: Count = 1024
    """Longer prompts are skipped and counted."""
    max_staleness: int = Field(0, ge=0, le=1024)
    """Steps by which rollout may run ahead of training."""
    rollout_devices: int = Field(0, ge=0)
    """How many of the ranks only sample, while the others train."""

    @model_validator(mode="after")
    def _limit_the_step(self) -> Self:
        if (samples := self.batch_size * self.n_samples) > MAX_SAMPLES:
            raise ValueError(
                f"--batch-size times --n-samples is {samples:,}, and a step holds at most "
                f"{MAX_SAMPLES:,} samples. Lower one of them."
            )
        return self

    def sampling_params(self) -> SamplingParams:
        longest = min(filter(None, (self.max_context_len, self.max_row_tokens)), default=None)
        return super().sampling_params().model_copy(update={"max_context_len": longest})

    def rollout_plan(self) -> RolloutPlan:
        plan = super().rollout_plan()
        return replace(
            plan, max_staleness=self.max_staleness, max_prompt_tokens=self.max_prompt_tokens
        )

    def sdk_config(self) -> ArenoConfig:
        config = super().sdk_config()
        # A prompt's samples stay on one replica, so each needs seats for whole groups.
        prompts = -(-self.batch_size * (1 + self.max_staleness) // config.sampling_replicas)
        seats = config.sampling_replicas * max(64, prompts * self.n_samples)
        return config.model_copy(update={"max_running_prompts": self.max_running_prompts or seats})


class RewardConfig(RolloutConfig, RewardSettings):
    """For algorithms that score their samples."""

    eval_reward: Repeated = ()
    """Like --reward, for the held-out rows, in place of every other term."""

    def rollout_plan(self) -> RolloutPlan:
        rewards = tuple(map(RewardSpec.parse, self.eval_reward))
        return replace(super().rollout_plan(), eval_rewards=rewards)
