"""A model card, made from the shareable settings and results of the runs behind a model."""

import html
import re
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from huggingface_hub import ModelCard, ModelCardData

from areno.internal import checkpoint_of, expanded, may_be_on_hub
from areno.plugin import ArenoError, Ranking
from areno_tools.stored_run import StoredRun

CARD_FILE = "README.md"
_TEMPLATE = "---\n{{ card_data }}\n---\n\n{{ text }}"
_CHECKSUM = b"\n\n<!-- AReno replaces this card unless it is edited. Checksum: %08x -->\n"
_RESULTS = ("eval/rewards_mean", "eval/loss", "eval/pair_accuracy", "eval/reverse_kl")


class _Stage(NamedTuple):
    checkpoint: Path
    run: StoredRun


def model_card(checkpoint: Path, output: Path, is_adapter: bool) -> bytes:
    stages, base = _stages(checkpoint), None
    algos = dict.fromkeys(stage.run.shareable_settings()["algo"] for stage in stages)
    lines = [f"# {_text(output.resolve().name)}", "", "This model was exported with AReno."]
    if stages:
        first = stages[0].run
        ckpt, name = first.settings["ckpt"], first.shareable_settings()["ckpt"]
        is_local = (first.directory / ckpt.partition("/")[0]).exists()
        if name == ckpt and "/" in name and may_be_on_hub(name) and not is_local:
            base = name.partition("@")[0]
        lines[-1] = f"This is {_text(name or 'a model')}, trained with AReno."
    for number, stage in enumerate(stages, 1):
        lines += ["", f"## Stage {number}"] if len(stages) > 1 else []
        lines += _described(stage)
    library = "peft" if is_adapter else "transformers"
    head = ModelCardData(library_name=library, tags=["areno", *algos], base_model=base)
    card = ModelCard.from_template(head, template_str=_TEMPLATE, text="\n".join(lines))
    return _with_checksum(card.content.encode(errors="replace"))


def is_unedited(card: bytes) -> bool:
    """Returns whether `card` is exactly as `model_card` made it."""
    return card == _with_checksum(card[: -len(_CHECKSUM % 0)])


def _with_checksum(text: bytes) -> bytes:
    return text + _CHECKSUM % zlib.crc32(text)


def _stages(checkpoint: Path) -> list[_Stage]:
    """Returns the runs that led to `checkpoint`, the earliest first, and each only once."""
    stages: dict[Path, _Stage] = {}
    stage = _stage_of(checkpoint)
    while stage and stage.checkpoint.parent not in stages:
        stages[stage.checkpoint.parent], run = stage, stage.run
        names = filter(None, map(run.settings.get, ("lora_adapter_path", "ckpt")))
        starts = (run.directory / Path(_as_now(name)).expanduser() for name in names)
        stage = next(filter(None, map(_stage_of, starts)), None)
    return [*stages.values()][::-1]


def _as_now(name: str) -> str:
    with suppress(ArenoError):  # the variable that it names may be unset by now
        return expanded(name)
    return name


def _stage_of(model: Path) -> _Stage | None:
    with suppress(ArenoError, OSError):
        checkpoint = checkpoint_of(model).resolve()
        if re.fullmatch(r"best|final|step_\d+", checkpoint.name):
            return _Stage(checkpoint, StoredRun(checkpoint.parent))
    return None


def _described(stage: _Stage) -> list[str]:
    checkpoint, run = stage
    shared = run.shareable_settings()
    data = _text(shared["dataset_path"] or "") or "its clients' episodes"
    metrics = {line["step"]: line for line in run.metrics}
    step = run.step_of(checkpoint.name)
    if metrics.get(step, {}).get("train/rolled_back"):  # it logged the discarded weights' result
        earlier = [line for line in metrics.values() if line["step"] < step]
        step = (run.ranking or Ranking()).best_step(earlier, with_start=True)
    ends = metrics.get(0, {}), metrics.get(step, {})
    results = [
        [key.removeprefix("eval/"), *(f"{line[key]:.3f}" for line in ends)]
        for key in _RESULTS
        if all(Ranking(key).standing(line) is not None for line in ends)
    ]
    given = [[key, _cell(shared[key])] for key in run.given if shared.get(key) is not None]
    which = "" if step is None else f" It gave the weights of step {step}."
    return [
        *("", f"The run was {_text(shared['algo'])} on {data}.{which}"),
        *_table(["Setting", "Value"], given),
        *_table(["Held-out", "Before", "After"], results),
    ]


def _table(titles: list[str], rows: list[list[str]]) -> list[str]:
    every = [titles, ["---"] * len(titles), *rows]
    return ["", *(f"| {' | '.join(row)} |" for row in every)] if rows else []


def _cell(value: Any) -> str:
    if isinstance(value, list):
        return ", ".join(map(_cell, value))
    return _text(value).replace("|", "&#124;") if isinstance(value, str) else str(value)


def _text(name: str) -> str:
    return f"<code>{html.escape(' '.join(name.split()))}</code>" if name else ""
