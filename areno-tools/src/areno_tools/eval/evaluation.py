"""The evaluation: a model's mean reward, its confidence interval, and pass@k."""

import math
from collections import Counter
from contextlib import ExitStack
from statistics import fmean
from typing import Any

from areno.internal import as_lines, evaluated_rewards, leaving_out_outputs, sample_metrics
from areno.plugin import ArenoError, BatchInference, Sample
from areno_tools.eval.settings import EvalConfig
from areno_tools.output_file import held_output
from areno_tools.statistics import mean_and_interval

# Samples in one batch. Every batch ends with a few stragglers, so a large one wastes less.
_SAMPLES_AT_ONCE = 1024


def evaluate(config: EvalConfig) -> dict[str, Any]:
    samples: list[Sample] = []
    outputs = [config.output.expanduser()] if config.output else []
    with ExitStack() as stack:
        file = stack.enter_context(held_output(*outputs)) if outputs else None
        if file and file.tell():
            raise ArenoError(f"--output {config.output} must be a new file. Choose another name.")
        with leaving_out_outputs(*outputs):
            inference = BatchInference(config, stack)
        for fresh in inference.batches(_SAMPLES_AT_ONCE):
            samples += fresh
            if file:
                file.write(as_lines(sample.summary() for sample in fresh))
                file.flush()
    return _results(samples, len(inference.examples), config)


def _results(samples: list[Sample], rows: int, config: EvalConfig) -> dict[str, Any]:
    by_row: dict[int, list[float]] = {}
    for sample, reward in zip(samples, evaluated_rewards(samples), strict=True):
        by_row.setdefault(sample.group, []).append(reward)
    groups = list(by_row.values())
    mean, interval = mean_and_interval(groups)
    results: dict[str, Any] = {
        key[1:]: value for key, value in sample_metrics(samples, "", True).items()
    }
    scored = [sample for sample in samples if sample.scored]
    results |= {"rows": rows, "scored_rows": len({sample.group for sample in scored})}
    results |= {"samples": len(samples), "scored_samples": len(scored)}
    results |= {"rewards_mean": mean, "interval_95": interval}
    passed = Counter(
        s.group
        for s in scored
        if s.reward >= config.pass_threshold and not (s.overran or s.failure)
    )
    counts = [(len(rewards), passed[row]) for row, rewards in by_row.items()]
    for k in sorted({config.n_samples, *(2**n for n in range(config.n_samples.bit_length()))}):
        results[f"pass@{k}"] = fmean(pass_at(k, *count) for count in counts)
    return results


def pass_at(k: int, samples: int, passed: int) -> float:
    """Estimates without bias the chance that any of k samples passes (Chen et al. 2021, eq. 1)."""
    return 1 - math.comb(samples - passed, k) / math.comb(samples, k)
