"""This module finds what `areno init` must know about the rows, the model and the machine."""

import math
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from areno.internal import (
    UNLIMITED,
    ArenoConfig,
    ColumnMapper,
    Placement,
    Source,
    build_skeleton,
    bytes_for_a_rank,
    kernels_for,
    plan_worker,
)
from areno.plugin import ArenoError, Row, tools_of
from areno_tools.replies import filled_keys, has_judged_reply, has_reply

_TRIED_ROWS = 200
_FULL_UP_TO = 250_000_000  # parameters. A larger model is quicker, and forgets less, under LoRA
_LONGEST_ANSWER = 6  # words. A reply would never match a longer one


def some_rows(rows: Sequence[Row], columns: ColumnMapper) -> list[Row]:
    found = []
    for index in range(0, len(rows), math.ceil(len(rows) / _TRIED_ROWS)):
        with suppress(ValueError, TypeError):  # the run will name such a row
            found.append(columns(rows[index]))
    return found or [columns(rows[0])]


def algorithm_for(rows: list[Row]) -> tuple[str, str]:
    """Returns the algorithm that most of `rows` suit, and why."""

    def of(row: Row) -> tuple[str, str] | None:
        has = filled_keys(row)
        if has >= {"chosen", "rejected"}:
            return "dpo", "Each row has a chosen reply and a rejected one."
        if has_judged_reply(row):
            return "kto", "Each row has a reply that is marked good or bad."
        if has_reply(row) or ("prompt" not in has and has & {"text", "input_ids"}):
            return "sft", "Each row has a text to imitate."
        if has >= {"prompt", "answer"} and _is_prose(row["answer"]) and not tools_of(row):
            return "sft", "Each row's answer is prose, which no reward could check."
        if "prompt" in has:
            return (
                "grpo",
                "The rows have prompts and no replies, so a reward must say what is good.",
            )
        return None

    if not (votes := Counter(filter(None, map(of, rows)))):
        raise ArenoError(
            f"No prompt, chat or text was found among the columns {', '.join(map(repr, rows[0]))}. "
            "Name them with --prompt-key, and --response-key or --answer-key."
        )
    return votes.most_common(1)[0][0]


def _is_prose(answer: object) -> bool:
    is_solution = any(mark in str(answer) for mark in ("####", "\\boxed"))
    return isinstance(answer, str) and len(answer.split()) > _LONGEST_ANSWER and not is_solution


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
    dtype: str
    is_small: bool
    lora: bool
    quantize: str | None
    needed_gb: float
    available_gb: float


def fit(source: Source, has_adapter: bool, holds_reference: bool, may_use_lora: bool) -> Fit:
    """Returns the plainest way of training that fits the free memory, with a fifth to spare."""
    placement = Placement.of(ArenoConfig().runtime)
    is_quick = not placement.on_gpu and kernels_for("cpu").multiplies_bf16
    dtype = "bfloat16" if is_quick else "auto"
    parameters = sum(each.numel() for each in build_skeleton(source).parameters())
    ways: list[tuple[bool, str | None]] = [(True, None), (True, "nf4")] if may_use_lora else []
    is_small = parameters <= _FULL_UP_TO
    if not may_use_lora or (is_small and not has_adapter):
        ways.insert(0, (False, None))
    for lora, quantize in ways:
        runtime = {"dtype": dtype, "quantize": quantize}
        config = ArenoConfig(runtime=runtime, lora={"rank": 16} if lora else None)
        with suppress(ArenoError):  # such as a quantizer that is not installed
            needed = plan_worker(source, config, UNLIMITED).least_bytes()
            needed += 4 * parameters * (holds_reference and not lora)
            if needed < 0.8 * (available := bytes_for_a_rank(config)):
                return Fit(dtype, is_small, lora, quantize, needed / 1e9, available / 1e9)
    raise ArenoError(
        f"{source.name} cannot be trained in this machine's free memory on one rank. Choose a "
        "smaller model, or plan several ranks with `areno train --dry-run --world-size N --fsdp`."
    )
