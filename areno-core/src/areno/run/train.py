"""`areno.train` starts a run from Python."""

import re
import traceback
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from areno.base.errors import ArenoError
from areno.base.records import METRICS_FILE, checkpoint_of, read_lines
from areno.distributed.launcher import WorkerDone
from areno.plugins.usercode import GivenObject
from areno.run.recipe import choose_algorithm
from areno.settings.run import RunConfig

Reward = str | Path | Callable[..., Any]


@dataclass(frozen=True)
class RunResult:
    path: Path
    metrics: list[dict[str, Any]] = field(repr=False)

    @property
    def checkpoint(self) -> Path:
        """Returns the best checkpoint, or the last if no rows were held out."""
        return checkpoint_of(self.path)


def train(
    recipe: str | Path | None = None,
    *,
    dataset: Any = None,
    eval_dataset: Any = None,
    rewards: Reward | Sequence[Reward | tuple[float, Reward]] = (),
    callbacks: Sequence[Callable[[dict[str, Any]], object]] = (),
    **settings: Any,
) -> RunResult | None:
    """Does what `areno run` does. Each flag is a keyword. A dry run returns None, and so does every
    rank but 0 under Ray Train.

    A dataset may be rows, a reward may be `(weight, reward)`, and wherever a flag takes
    FILE:FUNCTION, the function itself will do. Each of `callbacks` is called with every line of
    metrics, and stops the run by returning True.
    """
    if not (isinstance(callbacks, Sequence) and all(map(callable, callbacks))):
        raise ArenoError("callbacks is a list of functions, each of which takes a dict of metrics.")
    objects = _Objects()
    flags = {k: objects.wrap(v) if callable(v) else v for k, v in settings.items() if v is not None}
    terms = rewards if isinstance(rewards, list | tuple) else [rewards]
    other_names = {
        "dataset_path": None if dataset is None else objects.wrap(dataset),
        "eval_dataset_path": None if eval_dataset is None else objects.wrap(eval_dataset),
        "reward": [*map(objects.reward_term, terms)],
    }
    for key, value in other_names.items():
        if value and flags.setdefault(key, value) is not value:
            raise ArenoError(f"'{key}' is given twice, once under its other name. Keep one.")
    algorithm = choose_algorithm(Path(recipe) if recipe else None, flags, repr)
    _refuse_idle_loader(algorithm.config)
    from areno.run.loop import execute  # after the settings are checked: this imports torch
    from areno.run.preflight import Overrides

    try:
        path = execute(algorithm, Overrides(callbacks=callbacks))
    except WorkerDone:
        return None
    except KeyboardInterrupt as error:
        # A notebook keeps the last traceback. Even a cleared frame holds its function's closure,
        # and through that the model.
        traceback.clear_frames(error.__traceback__)
        error.__context__ = None
        raise error.with_traceback(None) from None
    return RunResult(path, [line for line, _ in read_lines(path / METRICS_FILE)]) if path else None


class _Objects:
    """Wraps one call's objects as settings, each with a label of its own."""

    def __init__(self) -> None:
        self._seen: Counter[str] = Counter()

    def wrap(self, thing: Any) -> str:
        if isinstance(thing, str | Path):
            return str(thing)
        stem = re.sub(r"\W", "", getattr(thing, "__name__", type(thing).__name__))
        self._seen[stem] += 1
        count = self._seen[stem]
        thing = [*thing] if isinstance(thing, Iterator) else thing  # rows may be read twice
        return GivenObject(f"<{stem}>" if count == 1 else f"<{stem}_{count}>", thing)

    def reward_term(self, reward: Any) -> str:
        weight, target = reward if isinstance(reward, tuple) and len(reward) == 2 else (1, reward)
        is_reward = callable(target) or isinstance(target, str | Path)
        if not (isinstance(weight, int | float) and is_reward):
            raise ArenoError("rewards is a list of functions, names or (weight, reward) pairs.")
        text = ("" if weight == 1 else f"{float(weight)!r}*") + self.wrap(target)
        return GivenObject(text, target) if callable(target) else text


def _refuse_idle_loader(config: RunConfig) -> None:
    names = filter(None, (config.dataset_path, config.eval_dataset_path))
    if config.dataset_loader_fn and all(isinstance(name, GivenObject) for name in names):
        raise ArenoError("A dataset_loader_fn takes a path, and only rows were given. Drop it.")
