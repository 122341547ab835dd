"""The figures of a report: how each run ended, its held-out results, and how the runs differ."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from areno_tools.report.differences import differences, is_same
from areno_tools.report.findings import findings
from areno_tools.report.runs import NamedRun
from areno_tools.report.samples import Scores, held_out_scores
from areno_tools.statistics import mean_and_interval, paired_difference

_REWARD = "eval/rewards_mean"
_MEASURES = (_REWARD, "eval/loss", "eval/pair_accuracy", "eval/reverse_kl")
_REWARD_SETTINGS = ("reward", "eval_reward", "reward_fn_path", "reward_ckpt")


def summarize(runs: Sequence[NamedRun]) -> dict[str, Any]:
    ends = {run: max(run.series(_REWARD), default=0) for run in runs}
    scores = {
        run: held_out_scores(run, {0, ends[run]} & run.series(_REWARD).keys()) for run in runs
    }
    after = {run: scores[run][end] for run, end in ends.items() if end and end in scores[run]}
    return {
        "runs": [
            {
                "name": run.name,
                **run.ending(),
                "results": [*_results(run, scores[run])],
                "findings": [*findings(run)],
            }
            for run in runs
        ],
        "comparisons": [*_comparisons(after)],
        "differences": differences(runs),
    }


def strict_json(value: Any, indent: int | None = None) -> str:
    """JSON has no NaN or Infinity, so those become strings."""
    return json.dumps(json.loads(json.dumps(value), parse_constant=str), indent=indent)


def _results(run: NamedRun, scores: Mapping[int, Scores]) -> Iterator[dict[str, Any]]:
    """Yields each held-out measure before and after. What was not measured is None."""
    ranked_by = run.ranking.metric if run.ranking else ""
    for key in dict.fromkeys((*_MEASURES, ranked_by)):
        if not (values := run.series(key)):
            continue
        last, own = max(values), scores if key == _REWARD else {}
        measured = {step: _estimate(values[step], None) for step in {0, last} & values.keys()}
        measured |= {s: _estimate(*mean_and_interval([*own[s].by_row.values()])) for s in own}
        before, after, change = measured.get(0), measured[last] if last else None, None
        if before and after:
            change = _estimate(after["value"] - before["value"], None)
            if len(own) == 2 and own[0].by_row.keys() & own[last].by_row.keys():
                change = _estimate(*paired_difference(own[0].by_row, own[last].by_row))
        rows = len(own[last].by_row) if last in own else run.series("eval/rows").get(last)
        figures = {"before": before, "after": after, "change": change}
        yield {"metric": key, "rows": rows, "step": last or None, **figures}


def _comparisons(after: Mapping[NamedRun, Scores]) -> Iterator[dict[str, Any]]:
    """Compares each run's last held-out rewards with the first run's, on the rows in both."""
    runs = [*after]
    for run in runs[1:]:
        base, own = after[runs[0]].by_content, after[run].by_content
        rows = len(base.keys() & own.keys())
        yield {
            "run": run.name,
            "baseline": runs[0].name,
            "shared_rows": rows,
            "difference": _estimate(*paired_difference(base, own)) if rows else None,
            "same_reward": all(is_same(key, runs[0], run) for key in _REWARD_SETTINGS),
        }


def _estimate(value: float, interval: list[float] | None) -> dict[str, Any]:
    return {"value": value, "interval_95": interval}
