"""Opens a run's inputs and finds every fault that shows without the weights, cheapest first."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from areno.chat import Chat
from areno.checkpoint.source import Source
from areno.config import ModelRole
from areno.errors import ArenoError
from areno.learner.learner import LossFn
from areno.memory import available_bytes
from areno.roles import check_role
from areno.run.algorithm import Algorithm
from areno.run.config import RewardConfig, RolloutConfig, RunConfig
from areno.run.data import Dataset, blaming, read_rows
from areno.run.folder import RunFolder
from areno.run.rewards import Reward, load_reward_fn
from areno.run.rows import Row
from areno.run.sampling import Sampler
from areno.trainer import Trainer
from areno.worker import plan_worker


@dataclass(frozen=True)
class Given:
    """Objects that a program passes in place of what the settings name."""

    trainer: Trainer | None = None
    rows: Sequence[Row] | None = None
    reward_fn: Callable[..., Any] | None = None
    loss_fn: LossFn | None = None


@dataclass(frozen=True)
class Inputs:
    datasets: list[Dataset]  # for training, then any held-out one
    folder: RunFolder
    trainer: Trainer
    sampler: Sampler
    roles: list[ModelRole]


def open_inputs(algorithm: Algorithm[Any], given: Given) -> Inputs:
    config: RunConfig = algorithm.config
    if given.rows is None:
        rows = read_rows(config.dataset_path.expanduser())
    else:
        rows = [(f"row {index + 1}", given.rows[index]) for index in range(len(given.rows))]
    files = [(config.dataset_path, rows)]
    if config.eval_dataset_path:
        files.append((config.eval_dataset_path, read_rows(config.eval_dataset_path.expanduser())))
    for place, row in (entry for _, rows in files for entry in rows):
        with blaming(place):
            algorithm.check(row)
    reward, roles, folder = _reward(config, given), algorithm.roles(), RunFolder(config)

    source, sdk_config = Source(config.ckpt), config.sdk_config()
    context = source.skeleton().config.context_len
    if isinstance(config, RewardConfig) and config.reward_ckpt:
        roles = [*roles, ModelRole("reward", config.reward_ckpt)]
    sources = {r.name: source if r.path == config.ckpt else Source(r.path) for r in roles}
    taken = sum(check_role(role, sources[role.name], source, sdk_config) for role in roles)
    if given.trainer is None:
        plan_worker(source, sdk_config, max(0, available_bytes() - taken)).check_training_fits()

    options = {"enable_thinking": False} if config.disable_thinking else {}
    chat = Chat(source.tokenizer, source.eos_ids, **options)
    encode, limit = partial(algorithm.encode, chat=chat), _limit(config, context)
    datasets = [Dataset(path, rows, encode, *limit) for path, rows in files]

    trainer = given.trainer or Trainer(source, sdk_config)
    reward_chat = Chat(sources["reward"].tokenizer) if "reward" in sources else None
    sampler = Sampler(trainer, chat, reward, reward_chat)
    for dataset in datasets:
        first = next(iter(dataset))
        if isinstance(config, RolloutConfig):
            sampler.try_reward(first, config.n_samples)
    return Inputs(datasets, folder, trainer, sampler, roles)


def _reward(config: RunConfig, given: Given) -> Reward | None:
    if not isinstance(config, RewardConfig):
        return None
    if given.reward_fn:
        return Reward(given.reward_fn, "this program")
    if config.reward_fn_path:
        return Reward(load_reward_fn(config.reward_fn_path), config.reward_fn_path)
    if not config.reward_ckpt:
        raise ArenoError(f"{config.algo} needs a reward: give --reward-fn-path or --reward-ckpt.")
    return None


def _limit(config: RunConfig, context: int) -> tuple[int, str]:
    """The most tokens that a row may have, and the flag that sets it."""
    limit = min(context, config.max_context_len or context), "--max-context-len"
    if isinstance(config, RolloutConfig):
        return min((limit[0] - 1, limit[1]), (config.max_prompt_tokens, "--max-prompt-tokens"))
    return limit
