"""A summary's sentences and tables, which the page and the terminal both show."""

import json
import math
from collections.abc import Mapping
from typing import Any

_ENDINGS = {
    "running": "was still going after step {step}.",
    "finished": "finished after step {step}.",
    "stopped early": "stopped early, after step {step}.",
    "interrupted": "was interrupted after step {step}.",
    "diverged": "diverged after step {step}. {reason}",
    "failed": "failed after step {step}, with {reason}.",
    "killed": "was killed. The last step that it logged is {step}.",
    None: "logged steps up to {step}. It has no record of whether or how it ended.",
}


def ending(run: Mapping[str, Any]) -> str:
    return f"{run['name']} {_ENDINGS[run['state']].format(**run)}".strip()


def remarks(summary: Mapping[str, Any]) -> list[str]:
    runs = summary["runs"]
    return [f"{r['name']}: {text}" if runs[1:] else text for r in runs for text in r["findings"]]


def tables(summary: Mapping[str, Any]) -> list[dict[str, Any]]:
    names = [run["name"] for run in summary["runs"]]
    results = [_result(run, each) for run in summary["runs"] for each in run["results"]]
    comparisons = [
        [
            f"{each['run']} minus {each['baseline']}",
            str(each["shared_rows"]),
            _figure(each["difference"]) + ("" if each["same_reward"] else ", by different rewards"),
        ]
        for each in summary["comparisons"]
    ]
    settings = [
        [key, *([*map(_setting, values)] if values else ["differs"] * len(names))]
        for key, values in summary["differences"].items()
    ]
    return [
        {
            "id": "results",
            "title": "Held-out results. A reward has its 95% interval over the rows",
            "head": ["Run", "Measure", "Before", "After", "Change", "Step", "Rows"],
            "rows": results,
        },
        {
            "id": "paired",
            "title": "The last held-out rewards, compared row by row",
            "head": ["Runs", "Shared rows", "Difference"],
            "rows": comparisons,
        },
        {
            "id": "differences",
            "title": "What differs",
            "head": ["Setting", *names],
            "rows": settings,
        },
    ]


def _result(run: Mapping[str, Any], result: Mapping[str, Any]) -> list[str]:
    measure = result["metric"].removeprefix("eval/").replace("rewards_mean", "reward")
    missing = "not measured yet" if run["state"] == "running" else "not measured"
    return [
        run["name"],
        measure.replace("_", " "),
        _figure(result["before"], "not measured"),
        _figure(result["after"], missing),
        _figure(result["change"]),
        *(str(result[key] or "-") for key in ("step", "rows")),
    ]


def _figure(estimate: Mapping[str, Any] | None, missing: str = "-") -> str:
    if not estimate:
        return missing
    ends = " to ".join(map(_number, estimate["interval_95"] or ()))
    return _number(estimate["value"]) + (f" ({ends})" if ends else "")


def _number(value: float) -> str:
    if not math.isfinite(value):
        return "not finite"
    value = round(value, 9) + 0.0  # so that no rounding error or -0 looks like a change
    return f"{value:.3f}" if not value or 5e-4 <= abs(value) < 1e6 else f"{value:.2e}"


def _setting(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
