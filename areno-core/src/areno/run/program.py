"""`areno.train`: a run from Python."""

import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from areno.base.errors import ArenoError
from areno.base.plugins.usercode import given_object, naming_objects
from areno.base.records import METRICS_FILE, read_lines
from areno.run.config import RunConfig
from areno.run.recipe import choose_algorithm

Reward = str | Path | Callable[..., Any]


@dataclass(frozen=True)
class RunResult:
    path: Path
    metrics: list[dict[str, Any]] = field(repr=False)

    @property
    def checkpoint(self) -> Path:
        return self.path / "final"


def train(
    recipe: str | Path | None = None,
    *,
    dataset: Any = None,
    eval_dataset: Any = None,
    rewards: Reward | Sequence[Reward | tuple[float, Reward]] = (),
    **settings: Any,
) -> RunResult | None:
    """Does what `areno run` does. Each flag is a keyword, and a dry run returns None.

    A dataset may be rows, a reward may be `(weight, reward)`, and wherever a flag takes
    FILE:FUNCTION, the function itself will do.
    """
    with naming_objects() as name:

        def text(thing: Any) -> str:
            return str(thing) if isinstance(thing, str | Path) else name(thing)

        def term(reward: Any) -> str:
            weight, target = (
                reward if isinstance(reward, tuple) and len(reward) == 2 else (1, reward)
            )
            if not (
                isinstance(weight, int | float)
                and (callable(target) or isinstance(target, str | Path))
            ):
                raise ArenoError("rewards is a list of functions, names or (weight, reward) pairs.")
            return text(target) if weight == 1 else f"{float(weight)!r}*{text(target)}"

        flags = {k: name(v) if callable(v) else v for k, v in settings.items() if v is not None}
        terms = [
            term(each) for each in (rewards if isinstance(rewards, list | tuple) else [rewards])
        ]
        objects = {
            "dataset_path": None if dataset is None else text(dataset),
            "eval_dataset_path": None if eval_dataset is None else text(eval_dataset),
            "reward": terms,
        }
        for key, value in objects.items():
            if value and flags.setdefault(key, value) is not value:
                raise ArenoError(f"'{key}' is given twice, once under its other name. Keep one.")
        algorithm = choose_algorithm(Path(recipe) if recipe else None, flags, repr)
        _refuse_idle_loader(algorithm.config)
        from areno.run.loop import execute  # after the settings are checked: this imports torch

        try:
            path = execute(algorithm)
        except KeyboardInterrupt as error:
            # A notebook keeps the last traceback, and with it every tensor in its frames.
            traceback.clear_frames(error.__traceback__)
            raise
    return RunResult(path, [line for line, _ in read_lines(path / METRICS_FILE)]) if path else None


def _refuse_idle_loader(config: RunConfig) -> None:
    names = filter(None, (config.dataset_path, config.eval_dataset_path))
    if config.dataset_loader_fn and all(given_object(name) is not None for name in names):
        raise ArenoError("A dataset_loader_fn takes a path, and only rows were given. Drop it.")
