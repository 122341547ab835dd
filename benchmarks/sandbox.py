"""Scores MBPP's own solutions with `--reward code`, in a run's reward workers."""

import argparse
import json
import os
import time
from contextlib import closing
from pathlib import Path

from areno.plugin import RewardRecord
from areno.rewards.scorer import Scorer
from areno.rewards.spec import RewardSpec

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mbpp", type=Path, help="mbpp.jsonl")
    rows = [*map(json.loads, parser.parse_args().mbpp.read_text().splitlines())]
    records = [RewardRecord(prompt="", completion=row["code"], source_record=row) for row in rows]
    with closing(Scorer([RewardSpec("code")], (), os.cpu_count(), 60)) as scorer:
        start = time.perf_counter()
        scores = scorer.submit(records).result()
        seconds = time.perf_counter() - start
    for row, score in zip(rows, scores, strict=True):
        if score.total != 1:
            print(f"Task {row['task_id']}: {score.failure or score.details['code']['failure']}")
    solved = sum(score.total == 1 for score in scores)
    print(f"{solved} of {len(rows)} score 1, at {len(rows) / seconds:.1f} programs a second")
