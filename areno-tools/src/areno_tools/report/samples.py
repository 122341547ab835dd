"""Reads from samples.jsonl the held-out rewards, and as many samples as a page can hold."""

import json
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterator
from dataclasses import dataclass
from typing import Any

from areno.internal import with_failures
from areno_tools.stored_run import StoredRun

Line = dict[str, Any]

# `detail` is not among these, because in format version 1 it quotes exceptions.
_SHOWN = (
    *("step", "split", "group", "row", "prompt", "completion", "contexts", "tools", "answer"),
    *("reward", "rewards", "reward_details", "failure", "finish_reason"),
)


@dataclass(frozen=True)
class Scores:
    """One evaluation's rewards."""

    by_row: dict[int, list[float]]
    by_content: dict[Hashable, list[float]]  # another run may number the same rows differently


def held_out_scores(run: StoredRun, steps: Collection[int]) -> dict[int, Scores]:
    found = defaultdict(list)
    for line in run.samples() if steps else ():
        if line["split"] == "eval" and line["step"] in steps:
            content = hash(json.dumps([line["prompt"], line.get("answer")], sort_keys=True))
            found[line["step"]].append((line["row"], content, line["reward"]))
    scores = {}
    for step, samples in found.items():
        rows, contents, rewards = zip(*samples, strict=True)
        by_row = defaultdict(list)
        for row, reward in zip(rows, with_failures(rewards), strict=False):
            by_row[row].append(reward)
        content_of = dict(zip(rows, contents, strict=True))
        uses = Counter(content_of.values())  # rows that read alike may differ in an image or a tool
        keys = {row: (each, row if uses[each] > 1 else None) for row, each in content_of.items()}
        scores[step] = Scores(by_row, {keys[row]: each for row, each in by_row.items()})
    return scores


def shown_samples(run: StoredRun, budget: int) -> tuple[list[Line], int]:
    """Returns at most `budget` bytes of samples, and how many the log has. Each split keeps its
    first and last steps, and evenly spaced ones between. A step that is too large is cut short."""
    path, offset, total = run.samples_file, 0, 0
    splits: dict[str, dict[int, list[int]]] = defaultdict(dict)  # each step's range of bytes
    for line, size in zip(run.samples(), _line_sizes(run), strict=False):
        splits[line["split"]].setdefault(line["step"], [offset, 0])[1] = offset + size
        offset, total = offset + size, total + 1
    ranges = []
    for steps in splits.values():
        spans, share = [*steps.values()], budget // len(splits)
        size = sum(end - start for start, end in spans)
        count = min(len(spans), max(2, len(spans) * share // size))
        kept = [spans[n * (len(spans) - 1) // max(1, count - 1)] for n in range(count)]
        for start, end in sorted(kept, key=lambda span: span[1] - span[0]):
            ranges.append((start, length := min(end - start, share // count)))
            share, count = share - length, count - 1
    samples: list[Line] = []
    for start, length in sorted(ranges):
        with path.open("rb") as file:
            file.seek(start)
            samples += (_shown(json.loads(raw)) for raw in file.read(length).split(b"\n")[:-1])
    return samples, total


def _line_sizes(run: StoredRun) -> Iterator[int]:
    with run.samples_file.open("rb") as file:
        yield from map(len, file)


def _shown(line: Line) -> Line:
    if not isinstance(line.get("answer", ""), str):  # JavaScript would round a long number
        line["answer"] = json.dumps(line["answer"], ensure_ascii=False)
    return {key: line[key] for key in _SHOWN if key in line}
