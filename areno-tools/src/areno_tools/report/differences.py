"""Finds the settings in which runs differ, and groups the runs that differ only by seed."""

import os
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from areno_tools.report.runs import NamedRun

_INCIDENTAL = {"save_path", "save_interval", "keep_checkpoints", "metrics_log_dir", "tracker"}
_CHECKSUMS = {
    "training rows": "--dataset-path",
    "starting model": "--ckpt",
    "chat template text": "--chat-template",
}


def differences(runs: Sequence[NamedRun]) -> dict[str, list[Any] | None]:
    """Returns each run's value of each setting that differs, or None if the values are private."""
    shared, found = [run.shareable_settings() for run in runs], {}
    keys = dict.fromkeys(key for run in runs for key in run.settings if key not in _INCIDENTAL)
    for key in (*keys, *_CHECKSUMS):
        if any(not is_same(key, a, b) for n, a in enumerate(runs) for b in runs[:n]):
            values = [each.get(key) for each in shared]
            is_shared = all(
                key in s or key not in r.settings for r, s in zip(runs, shared, strict=True)
            )
            found[key] = values if is_shared and any(v != values[0] for v in values) else None
    return found


def is_same(key: str, *pair: NamedRun) -> bool:
    """Two spellings of one path are the same. A setting that one run lacks is no difference."""
    own = [run.input_checksums if key in _CHECKSUMS else run.settings for run in pair]
    key = _CHECKSUMS.get(key, key)
    if any(key not in each for each in own) or own[0][key] == own[1][key]:
        return True
    first, second = (_resolved(own[n][key], pair[n].directory) for n in (0, 1))
    return bool(first == second)


def experiments(runs: Sequence[NamedRun]) -> dict[str, list[NamedRun]]:
    """Groups the runs, under labels made of the settings that set each group apart."""
    apart = {key: values for key, values in differences(runs).items() if key != "seed"}
    groups: list[list[NamedRun]] = []
    for run in runs:
        for group in groups:  # two runs with one seed must differ in something unrecorded
            if all(is_same(k, run, r) == (k != "seed") for r in group for k in (*apart, "seed")):
                group.append(run)
                break
        else:
            groups.append([run])
    given = {key for run in runs for key in run.given}  # automatic settings follow from these
    shown = {key: values for key, values in apart.items() if values and key in given}
    by_label = defaultdict(list)
    for group in groups:
        index = runs.index(group[0])
        by_label[" ".join(f"{key}={each[index]}" for key, each in shown.items())].append(group)
    labelled = {}
    for label, alike in by_label.items():
        for group in alike:
            names = ", ".join(run.name for run in group) if alike[1:] or not label else ""
            many = f"(mean and range of {len(group)} runs)" if group[1:] else ""
            labelled[" ".join(filter(None, (names, label, many)))] = group
    return labelled


def _resolved(value: Any, directory: Path) -> Any:
    """Reads each text as [WEIGHT*]PATH."""
    if isinstance(value, list):
        return [_resolved(each, directory) for each in value]
    if not isinstance(value, str) or "\0" in value:
        return value
    weight, _, path = value.rpartition("*")
    return weight, os.path.realpath(os.path.join(directory, os.path.expanduser(path)))  # noqa: PTH111, PTH118 (Path raises)
