"""This module finds what `areno init` must know about the rows, the model and the machine."""

from contextlib import suppress
from dataclasses import dataclass

from areno.internal import (
    UNLIMITED,
    ArenoConfig,
    Source,
    build_skeleton,
    bytes_for_a_rank,
    plan_worker,
)
from areno.plugin import ArenoError, Row, tools_of


def answer_kind(rows: list[Row]) -> str:
    """Returns "calls", "numbers", "texts" or "none"."""
    answers = [row["answer"] for row in rows if row.get("answer") not in (None, "")]
    if any(map(tools_of, rows)):
        return "calls"
    if len(answers) < len(rows) / 2:
        return "none"
    try:
        _ = [float(str(each).rpartition("####")[2].replace(",", "")) for each in answers]
    except ValueError:
        return "texts"
    return "numbers"


@dataclass(frozen=True)
class Fit:
    lora: bool
    quantize: str | None
    needed_gb: float
    available_gb: float


def fit(source: Source, needs_lora: bool, holds_reference: bool, may_use_lora: bool) -> Fit:
    """Returns the plainest way of training that fits the free memory, with a fifth to spare."""
    parameters = sum(each.numel() for each in build_skeleton(source).parameters())
    ways: list[tuple[bool, str | None]] = [] if needs_lora else [(False, None)]
    for lora, quantize in ways + [(True, None), (True, "nf4")] * may_use_lora:
        config = ArenoConfig(runtime={"quantize": quantize}, lora={"rank": 16} if lora else None)
        with suppress(ArenoError):  # such as a quantizer that is not installed
            needed = plan_worker(source, config, UNLIMITED).least_bytes()
            needed += 4 * parameters * (holds_reference and not lora)
            if needed < 0.8 * (available := bytes_for_a_rank(config)):
                return Fit(lora, quantize, needed / 1e9, available / 1e9)
    raise ArenoError(
        f"{source.name} cannot be trained in this machine's free memory on one rank. Choose a "
        "smaller model, or plan several ranks with `areno train --dry-run --world-size N --fsdp`."
    )
