"""Times several engines on the same requests. They take passes in turn, so that a machine whose
speed drifts slows them all alike."""

import time
from collections.abc import Mapping, Sequence
from typing import Any

from areno.api import SamplingParams
from areno.engine.engine import Engine

Request = tuple[list[int], SamplingParams, dict[str, Any]]  # a prompt, and `Engine.submit`'s others


def in_turns(
    work: Mapping[str, tuple[Engine, Sequence[Request]]],
) -> tuple[dict[str, float], dict[str, list[list[int]]]]:
    """Returns each engine's seconds, prefill included, and its replies."""
    seconds, done = dict.fromkeys(work, 0.0), dict.fromkeys(work, 0)
    replies = {
        name: {engine.submit(prompt, params, **more): [] for prompt, params, more in requests}
        for name, (engine, requests) in work.items()
    }
    while busy := [name for name, (engine, _) in work.items() if engine.busy]:
        name, start = min(busy, key=done.__getitem__), time.perf_counter()
        outputs = work[name][0].step()
        seconds[name] += time.perf_counter() - start
        done[name] += len(outputs)
        for output in outputs:
            replies[name][output.request_id].append(output.token)
    return seconds, {name: [*own.values()] for name, own in replies.items()}
