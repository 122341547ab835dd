"""Finds the algorithm that a run's settings and rows call for, when the user names none."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from areno.data.layouts import NAMEABLE_KEYS, ColumnMapper, listed
from areno.data.locate import open_rows
from areno.data.rows import Row
from areno.plugins.registry import hints
from areno.run.algorithm import Algorithm

_TRIED_ROWS = 200
_REWARD_KEYS = {"reward", "reward_fn_path", "reward_ckpt", "agent_fn"}


def suited_algorithm(
    algorithms: Mapping[str, type[Algorithm[Any]]], given: Mapping[str, Any]
) -> tuple[str, str]:
    """Returns its name, and the reason for it if there is one."""
    usual = hints()["default_algorithm"]
    if given.keys() & _REWARD_KEYS:
        return usual, "a reward scores the model's own answers"
    known = {key for each in algorithms.values() for key in each.config_type.model_fields}
    wanted = known & given.keys()
    able = {n: each for n, each in algorithms.items() if wanted <= {*each.config_type.model_fields}}
    if len(able) == 1 and usual not in able:
        return next(iter(able)), "no other has all of these settings"
    rows = some_rows(given) if given.get("dataset_path") else []
    for name, algorithm in algorithms.items() if rows else ():
        if why := algorithm.suits(rows):
            return name, f"the rows have {why}"
    return usual, ""


def some_rows(given: Mapping[str, Any]) -> Sequence[Row]:
    """Returns rows from all over the dataset that the settings name, with our keys."""
    named = {key: str(listed(name)) for key in NAMEABLE_KEYS if (name := given.get(f"{key}_key"))}
    path, hub = given["dataset_path"], given.get("model_hub", "hf")
    rows = open_rows(
        path if isinstance(path, str) else str(path),
        hub,
        named.values(),
        given.get("dataset_loader_fn"),
        quiet=True,  # the run reads it again
    )
    columns, found = ColumnMapper(named), []
    for index in range(0, len(rows), math.ceil(len(rows) / _TRIED_ROWS)):
        with suppress(ValueError, TypeError):  # the run will name such a row
            found.append(columns(rows[index]))
    return found or [columns(rows[0])]
