"""The evaluation: a model's mean reward, its confidence interval, and pass@k."""

import math
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, nullcontext
from pathlib import Path
from statistics import fmean
from typing import Any, BinaryIO

from areno.internal import (
    as_lines,
    bytes_for_a_rank,
    evaluated_rewards,
    leaving_out_outputs,
    plan_worker,
    sample_metrics,
)
from areno.plugin import ArenoError, BatchInference, InferenceModel, Sample
from areno_tools.eval.settings import EvalConfig
from areno_tools.output_file import held_output
from areno_tools.statistics import mean_and_interval, paired_difference

# Samples in one batch. Every batch ends with a few stragglers, so a large one wastes less.
_SAMPLES_AT_ONCE = 1024


def evaluate(config: EvalConfig) -> dict[str, Any]:
    """Returns the results of --ckpt, with those of each --compare under "compared"."""
    for name in config.compare:  # a faulty one should not cost the evaluations before it
        other = InferenceModel(name, config).driver
        plan_worker(other.source, other.config, bytes_for_a_rank(other.config))
    outputs = [config.output.expanduser()] if config.output else []
    with held_output(*outputs) if outputs else nullcontext() as file:
        if file and file.tell():
            raise ArenoError(f"--output {config.output} must be a new file. Choose another name.")
        first, *others = _samples_of_each(config, outputs, file)
    compared, own = [], _by_row(first)
    for name, samples in zip(config.compare, others, strict=True):
        difference, interval = paired_difference(own, _by_row(samples))
        paired = {"difference": difference, "difference_interval_95": interval}
        compared.append({"ckpt": name} | _results(samples, config) | paired)
    return _results(first, config) | ({"compared": compared} if compared else {})


def _samples_of_each(
    config: EvalConfig, outputs: list[Path], file: BinaryIO | None
) -> Iterator[list[Sample]]:
    earlier, earlier_stack = None, ExitStack()
    with ExitStack() as every:
        for name in (config.ckpt, *config.compare):
            stack, samples = every.enter_context(ExitStack()), []
            with leaving_out_outputs(*outputs):
                inference = BatchInference(config.model_copy(update={"ckpt": name}), stack)
            if earlier:
                inference.load(after=earlier)
                earlier_stack.close()
            label = {"ckpt": name} if config.compare else {}
            for fresh in inference.batches(_SAMPLES_AT_ONCE):
                samples += fresh
                if file:
                    file.write(as_lines(label | sample.summary() for sample in fresh))
                    file.flush()
            earlier, earlier_stack = inference, stack
            yield samples


def _by_row(samples: list[Sample]) -> dict[int, list[float]]:
    by_row: dict[int, list[float]] = {}
    for sample, reward in zip(samples, evaluated_rewards(samples), strict=True):
        by_row.setdefault(sample.group, []).append(reward)
    return by_row


def _results(samples: list[Sample], config: EvalConfig) -> dict[str, Any]:
    by_row = _by_row(samples)
    mean, interval = mean_and_interval([*by_row.values()])
    results: dict[str, Any] = {
        key[1:]: value for key, value in sample_metrics(samples, "", True).items()
    }
    scored = [sample for sample in samples if sample.scored]
    results |= {"rows": len(by_row), "scored_rows": len({sample.group for sample in scored})}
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
