"""The original AReno's algorithm registry, over our plugins. `areno.api` exports its names."""

import dataclasses
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

from areno.internal import (
    ColumnMapper,
    CustomLoop,
    GivenObject,
    LossFn,
    Overrides,
    Source,
    Trainer,
    choose_for_model,
    choose_length,
    driver_of,
    execute,
    installed,
    load_reward_fn,
    read_dataset,
)
from areno.plugin import Algorithm, RewardConfig, RolloutConfig, RunConfig

_OF_OUR_LOOP = (
    *("resume", "keep_checkpoints", "tracker", "eval_rows", "system_prompt", "chat_template"),
    *("reward", "reward_timeout_s", "reward_workers", "agent_fn", "eval_reward"),
)


@dataclasses.dataclass(frozen=True)
class AlgorithmSpec:
    name: str
    trainer_cls: Callable[..., Any]  # a class, or a function of no arguments that gives one
    default_loss_fn: LossFn | None
    requires_rollout: bool
    loss_fn_factory: Callable[[Any, Any], LossFn] | None = None
    experimental: bool = False


class _RunsAlgorithm:
    """The `trainer_cls` of a plugin's algorithm."""

    algorithm_type: type[Algorithm[Any]]
    config_type: type[RunConfig]
    own_loss: LossFn | None

    def __init__(
        self,
        config: RunConfig,
        instance: Trainer | None = None,
        dataset: Any = None,
        reward_fn: Callable[..., Any] | None = None,
        loss_fn: LossFn | None = None,
    ) -> None:
        self.config = config
        self._dataset = dataset
        # The default loss is left to the algorithm, which binds the config's settings to it.
        self._given = Overrides(instance, reward_fn, None if loss_fn is self.own_loss else loss_fn)
        wanted, own = config.sdk_config(), driver_of(instance).config if instance else None
        if own and (own.optimizer, own.lora) != (wanted.optimizer, wanted.lora):
            warnings.warn(
                "`instance` keeps its own optimizer and LoRA settings, which differ from the "
                "config's. Leave it out to use the config's.",
                stacklevel=2,
            )

    def fit(self) -> None:
        config = self.config
        if self._dataset is not None:
            rows = GivenObject(config.dataset_path, self._dataset)
            config = config.model_copy(update={"dataset_path": rows})
        execute(self.algorithm_type(config), self._given)


def register_algorithm(spec: AlgorithmSpec, *, replace: bool = False) -> None:
    """Registers `spec` in this process, where `--algo` can then name it too."""
    installed().register("algorithms", spec.name.lower(), partial(_as_algorithm, spec), replace)


def _as_algorithm(spec: AlgorithmSpec) -> type[Algorithm[Any]]:
    made = spec.trainer_cls if isinstance(spec.trainer_cls, type) else spec.trainer_cls()

    class FromSpec(CustomLoop[Any]):
        original_spec = spec
        experimental = spec.experimental
        config_type = getattr(
            made, "config_type", RewardConfig if spec.requires_rollout else RunConfig
        )
        defaults = getattr(made, "algorithm_type", Algorithm).defaults

        def run(self) -> None:
            _fit(spec, made, self)

    return FromSpec


def _fit(spec: AlgorithmSpec, trainer_cls: Callable[..., Any], loop: Algorithm[Any]) -> None:
    config: RunConfig = loop.config
    config.refuse_given("with an algorithm from register_algorithm", "dry_run", "model_hub")
    if not (isinstance(trainer_cls, type) and issubclass(trainer_cls, _RunsAlgorithm)):
        config.refuse_given("with a trainer_cls that has its own loop", *_OF_OUR_LOOP)
    rows = [*map(ColumnMapper(config.column_keys()), read_dataset(config, config.dataset_path))]
    loop.config = config.with_defaults(eval_share=0.0)  # the original's loops hold nothing out
    choose_for_model(loop, Source(config.ckpt, model_impl=config.model_impl), len(rows))
    choose_length(loop, len(rows), held_out=0, row_sequences=1)
    config = loop.config
    path = config.reward_fn_path if isinstance(config, RewardConfig) else None
    reward_fn = load_reward_fn(path) if path else None
    factory = spec.loss_fn_factory
    loss_fn = factory(config, spec.default_loss_fn) if factory else spec.default_loss_fn
    with Trainer(config.world_size, config.ckpt, custom_config=config.sdk_config()) as instance:
        trainer_cls(
            config, instance=instance, dataset=rows, reward_fn=reward_fn, loss_fn=loss_fn
        ).fit()


def get_algorithm(name: str) -> AlgorithmSpec:
    name, registry = name.lower(), installed()
    algorithm_type = registry.load("algorithms", name)
    if spec := getattr(algorithm_type, "original_spec", None):
        return spec
    config_type = algorithm_type.config_type
    loss = registry.load("losses", name) if name in registry.names("losses") else None
    members = {"algorithm_type": algorithm_type, "config_type": config_type, "own_loss": loss}
    trainer_cls = type(f"{algorithm_type.__name__}Trainer", (_RunsAlgorithm,), members)
    samples = issubclass(config_type, RolloutConfig)
    return AlgorithmSpec(name, trainer_cls, loss, samples, None, algorithm_type.experimental)


def list_algorithms(*, include_experimental: bool = True) -> dict[str, AlgorithmSpec]:
    specs = {name: get_algorithm(name) for name in installed().names("algorithms")}
    return {name: s for name, s in specs.items() if include_experimental or not s.experimental}
