"""Inspection of the rows and of the free memory, which decides what the recipe holds."""

from contextlib import suppress
from dataclasses import dataclass

from areno.internal import Placement, RunPreview, kernels_for
from areno.plugin import ArenoError, Row, tools_of

LORA_RANK = 16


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


def fit(preview: RunPreview, needs_lora: bool) -> Fit:
    """Returns the plainest way of training that fits the free memory, with a fifth to spare. Where
    a CPU has kernels, LoRA is fastest over integers."""
    on_cpu = not Placement.of(preview.algorithm.config.sdk_config().runtime).on_gpu
    integers = ["int8", "int4"] if on_cpu and "integer_encode" in kernels_for("cpu").ops else []
    formats = [None] if preview.adapter else [*integers, None, "nf4"]  # an adapter keeps its own
    ways: list[tuple[bool, str | None]] = [] if needs_lora else [(False, None)]
    ways += [(True, name) for name in formats]
    for lora, quantize in ways:
        with suppress(ArenoError):  # such as a quantizer that is not installed
            needed, available = preview.memory(LORA_RANK if lora else None, quantize)
            if needed < 0.8 * available:
                return Fit(lora, quantize, needed / 1e9, available / 1e9)
    raise ArenoError(
        f"{preview.source.name} cannot be trained in this machine's free memory on one rank. "
        "Choose a smaller model, or plan several ranks with "
        "`areno train --dry-run --world-size N --fsdp`."
    )
