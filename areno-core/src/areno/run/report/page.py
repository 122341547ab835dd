"""This module collects the runs' curves and samples, and embeds them in the page as JSON."""

import base64
import hashlib
import json
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from statistics import fmean
from typing import Any

from areno.base.records import (
    METRICS_FILE,
    SAMPLES_FILE,
    SETTINGS_FILE,
    Line,
    read_lines,
    read_settings,
)
from areno.run.report.findings import findings, results

# The samples of evenly spaced steps are kept, up to about this size for the whole page.
MAX_SAMPLE_BYTES = 20_000_000

_CHARTS = {
    "rollout/rewards_mean": "Reward",
    "eval/rewards_mean": "Held-out reward",
    "eval/loss": "Held-out loss",
    "rollout/rewards_std": "Spread of a group's rewards",
    "rollout/no_signal_frac": "Share of groups with no signal",
    "rollout/truncated_frac": "Share of responses cut off",
    "rollout/response_length": "Response length (tokens)",
    "rollout/entropy": "Entropy (nats a token)",
    "train/loss": "Loss",
    "train/logprob_gap_max": "Log-prob gap, sampler to trainer",
    "time/step_s": "Time a step (s)",
}
# Runs that differ only in these settings count as the same experiment.
_INCIDENTAL = {
    *("seed", "id", "given", "directory", "format_version", "save_path", "save_interval"),
    *("ranked_by", "keep_checkpoints", "metrics_log_dir", "tracker"),
}


@dataclass(frozen=True)
class _StoredRun:
    folder: Path
    settings: dict[str, Any]
    metrics: list[Line]


def write_report(folders: Sequence[Path], output: Path, is_live: bool = False) -> None:
    """A page that `is_live` reloads itself, so it shows whatever is next written in its place."""
    folders = list({folder.resolve(): folder for folder in folders}.values())
    runs = [
        _StoredRun(
            f, read_settings(f / SETTINGS_FILE), [line for line, _ in read_lines(f / METRICS_FILE)]
        )
        for f in folders
    ]
    experiments = _experiments(runs)
    keys = dict.fromkeys(key for run in runs for line in run.metrics for key in line)
    titles = {key: title for key, title in _CHARTS.items() if key in keys}
    data = {
        "experiments": [
            {"label": label, "settings": _chosen(same[0]), "runs": [str(r.folder) for r in same]}
            for label, same in experiments
        ],
        "charts": [
            {
                "key": key,
                "title": titles.get(key, key),
                "main": key in titles,
                "curves": [_curve(same, key) for _, same in experiments],
            }
            for key in (*titles, *sorted(keys.keys() - titles.keys() - {"step"}))
        ],
        "runs": [_about(run, MAX_SAMPLE_BYTES // len(runs)) for run in runs],
        "live": is_live,
    }
    draft = output.with_name(f".{output.name}")
    try:
        draft.write_text(_page(data), encoding="utf-8")
        draft.replace(output)
    finally:
        draft.unlink(missing_ok=True)


def _about(run: _StoredRun, budget: int) -> dict[str, Any]:
    found = _samples(run.folder, budget)
    held_out = [line for line in found["samples"] if line["split"] == "eval"]
    steps = [line["step"] for line in held_out] or [0]
    first, last = ([s for s in held_out if s["step"] == step] for step in (min(steps), max(steps)))
    return found | {
        "findings": [*findings(run.settings, run.metrics)],
        "results": results(run.metrics, first, last),
    }


def _experiments(runs: Sequence[_StoredRun]) -> list[tuple[str, list[_StoredRun]]]:
    """Groups `runs` into experiments, each labelled with the settings that set it apart."""
    groups: dict[str, list[_StoredRun]] = defaultdict(list)
    for run in runs:
        own = {key: value for key, value in run.settings.items() if key not in _INCIDENTAL}
        if any(
            other.settings["seed"] == run.settings["seed"] for other in groups.get(_key(own), ())
        ):
            own["save_path"] = str(run.folder)  # same seed, so something unrecorded differs
        groups[_key(own)].append(run)
    every = [json.loads(text) for text in groups]
    given = {key for run in runs for key in run.settings["given"]}
    labelled = []
    for own, same in zip(every, groups.values(), strict=True):
        apart = [k for k, value in own.items() if any(e.get(k, value) != value for e in every)]
        apart = [key for key in apart if key != "inputs"]  # checksums say nothing to a reader
        apart = [key for key in apart if key in given] or apart  # what a run chose follows those
        label = " ".join(f"{key}={own[key]}" for key in apart) or str(same[0].folder)
        many = f"{label if apart else own['algo']} (mean and range of {len(same)} runs)"
        labelled.append((many if len(same) > 1 else label, same))
    return labelled


def _key(settings: dict[str, Any]) -> str:
    return json.dumps(settings, sort_keys=True)


def _chosen(run: _StoredRun) -> dict[str, Any]:
    return {key: run.settings[key] for key in run.settings["given"]}


def _curve(runs: Sequence[_StoredRun], key: str) -> list[list[float]]:
    """Returns [step, mean, min, max] of the metric `key`, over the runs that reached each step."""
    values: dict[int, list[float]] = defaultdict(list)
    for line in (line for run in runs for line in run.metrics):
        if isinstance(line.get(key), int | float) and math.isfinite(line[key]):
            values[line["step"]].append(line[key])
    return [[step, fmean(each), min(each), max(each)] for step, each in sorted(values.items())]


def _samples(folder: Path, budget: int) -> dict[str, Any]:
    path = folder / SAMPLES_FILE
    stride = -(-path.stat().st_size // budget) if path.is_file() else 1
    kept: list[Line] = []
    # Each split (such as train or eval) is thinned separately, and keeps its last step.
    seen: dict[str, list[int]] = defaultdict(list)
    last: dict[str, list[Line]] = {}
    for line, _ in read_lines(path):
        steps = seen[split := line["split"]]
        if steps[-1:] != [line["step"]]:
            steps.append(line["step"])
            last[split] = []
        (last[split] if (len(steps) - 1) % stride else kept).append(line)
    kept += (line for lines in last.values() for line in lines)
    return {"name": str(folder), "samples": kept, "stride": stride}


def _page(data: dict[str, Any]) -> str:
    files = resources.files("areno.run.report")
    page, script, style = (
        files.joinpath(f"page.{kind}").read_text("utf-8") for kind in ("html", "js", "css")
    )
    # Only our own script may run, whatever a model wrote. With no "<", data cannot end its tag.
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    payload = json.dumps(data).replace("<", "\\u003c")
    return page.format(digest=digest, style=style, data=payload, script=script)
