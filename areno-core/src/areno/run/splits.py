"""Divides a run's rows into those that it trains on and those that it holds out."""

import itertools
import random
import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from areno.base.errors import ArenoError
from areno.base.secrets import without_secrets
from areno.checkpoint.source import Source
from areno.data.rows import Head, Joined, Listed, Rows
from areno.data.scan import Scan, refuse_many
from areno.run.algorithm import Algorithm
from areno.run.defaults import choose_held_out
from areno.run.inputs import read_dataset
from areno.run.row_context import RowContext
from areno.settings.run import RunConfig

WEIGHTED_PATH = re.compile(r"((?:\d+\.?\d*|\.\d+)\s*\*)?\s*(.+)", re.DOTALL)
_MOST_DRAWN, _MOST_REPEATS = 10_000_000, 100


class Split(NamedTuple):
    name: str
    scan: Scan
    indices: Sequence[int]  # a row that is weighted up appears several times


def checked_splits(algorithm: Algorithm[Any], model: Callable[[], Source]) -> list[Split]:
    """Returns the training set and any held-out set. Raises if the algorithm cannot read one."""
    context = RowContext(algorithm.config, model)
    scanned = partial(Scan, columns=context.columns, check=algorithm.check)
    splits = _splits(algorithm, partial(algorithm.adapt_rows, context=context), scanned)
    checked = splits
    if "eval_share" in algorithm.config.chosen and not algorithm.config.eval_dataset_path:
        checked = [splits[0]._replace(indices=[i for split in splits for i in split.indices])]
    for name, scan, indices in checked:
        refuse_many(name, scan.faults_among(indices).values(), len(indices))
    return splits


def _splits(
    algorithm: Algorithm[Any], adapted: Callable[[Rows], Rows], scanned: Callable[[Rows], Scan]
) -> list[Split]:
    config: RunConfig = algorithm.config
    name, mix = without_secrets(config.dataset_path), [*map(_weighted, config.mix)]
    paths = (config.dataset_path, *(path for _, path in mix))
    parts = [_first_rows(config, path, adapted) for path in paths]
    scan = scanned(Joined(parts) if mix else parts[0])
    ends = itertools.pairwise([0, *itertools.accumulate(map(len, parts))])
    own: list[Sequence[int]] = [range(*pair) for pair in ends]
    # By default, a dataset that is mixed in by weight only helps training, and is not the goal.
    goal = [*own[0], *(i for (w, _), each in zip(mix, own[1:], strict=True) if not w for i in each)]
    choose_held_out(algorithm, len(goal))
    config = algorithm.config
    among = goal if "eval_share" in config.chosen else range(len(scan.questions))
    held_out: list[Split] = []
    if other := config.eval_dataset_path:
        held = adapted(read_dataset(config, other, ("validation", "test")))
        held_out = [
            Split(without_secrets(other), scanned(held), range(len(held))[: config.eval_rows])
        ]
    elif config.holds_rows_out:
        chosen = _held_out(config, own[0], {index: scan.questions[index] for index in among})
        if len(apart := {*chosen}.intersection(own[0])) == len(own[0]):
            given = "--eval-share" if config.eval_share else f"--eval-rows {config.eval_rows}"
            raise ArenoError(f"{given} leaves none of {len(own[0])} rows to train on.")
        if config.eval_share:
            own = [sorted({*each} - {*chosen}) for each in own]
        else:
            own[0] = own[0][len(apart) :]
        held_out = [Split(f"{name} (held out)", scan, chosen)]
    drawn = (
        _drawn(each, weight, len(own[0])) for (weight, _), each in zip(mix, own[1:], strict=True)
    )
    indices = [*own[0], *itertools.chain(*drawn)] if mix else own[0]
    return [Split(name + " and its --mix" * bool(mix), scan, indices), *held_out]


def _weighted(text: str) -> tuple[float | None, str]:
    if not (match := WEIGHTED_PATH.fullmatch(text)) or not (
        weight := float((match[1] or "1").strip(" *"))
    ):
        raise ArenoError(f"--mix takes [WEIGHT*]PATH, with a weight above 0, and not {text!r}.")
    return weight if match[1] else None, match[2]


def _first_rows(config: RunConfig, path: str, adapted: Callable[[Rows], Rows]) -> Rows:
    if not path:  # the sample source brings its own
        return Listed("", [])
    rows, most = read_dataset(config, path), config.max_rows
    return Head(adapted(Head(rows, most)), most) if most else adapted(rows)


def _held_out(
    config: RunConfig, main: Sequence[int], questions: Mapping[int, int]
) -> Sequence[int]:
    if not (share := config.eval_share):
        return main[: config.eval_rows]
    count = max(1, round(share * len(questions)))
    count = min(count, config.eval_rows or count)
    groups = _by_question(questions, largest=count)
    chosen: list[int] = []
    for group in random.Random(0).sample(groups, min(count, len(groups))):
        if len(chosen) + len(group) <= count:
            chosen += group
    return sorted(chosen)


def _by_question(questions: Mapping[int, int], largest: int) -> list[list[int]]:
    """Groups the rows that ask the same, so that no held-out prompt is also trained on. Rows stand
    alone if they have no question, or if their group is too large to be held out whole."""
    askers = defaultdict(list)
    for index, question in questions.items():
        askers[question].append(index)
    groups = []
    for question, rows in askers.items():
        groups += [rows] if question and len(rows) <= largest else [[row] for row in rows]
    return sorted(groups)


def _drawn(indices: Sequence[int], weight: float | None, beside: int) -> Sequence[int]:
    """Returns `weight` rows for each of `beside`. No row repeats before all have been taken."""
    if weight is None:
        return indices
    if weight * beside > (most := max(_MOST_DRAWN, _MOST_REPEATS * (beside + len(indices)))):
        raise ArenoError(f"A --mix weight of {weight:g} would add over {most:,} rows. Lower it.")
    order = itertools.cycle(random.Random(0).sample(indices, len(indices)))
    return sorted(itertools.islice(order, max(1, round(weight * beside))))
