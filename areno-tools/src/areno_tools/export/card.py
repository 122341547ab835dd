"""A model's card, from the runs that trained it. It has only the settings that may be shared."""

import html
import re
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from huggingface_hub import ModelCard, ModelCardData

from areno.base.errors import ArenoError
from areno.base.hubs import may_be_on_hub
from areno.base.records import (
    METRICS_FILE,
    PROGRESS_FILE,
    SETTINGS_FILE,
    checkpoint_of,
    read_lines,
    read_settings,
)
from areno.base.secrets import expanded
from areno.checkpoint.source import read_json
from areno.run.storage.best_checkpoint import Ranking
from areno.settings.stored import shared_settings

CARD_FILE = "README.md"
_TEMPLATE = "---\n{{ card_data }}\n---\n\n{{ text }}"
_CHECKSUM = b"\n\n<!-- AReno replaces this card unless it is edited. Checksum: %08x -->\n"
_RESULTS = ("eval/rewards_mean", "eval/loss", "eval/pair_accuracy", "eval/reverse_kl")


class _Stage(NamedTuple):
    checkpoint: Path
    settings: dict[str, Any]


def model_card(checkpoint: Path, output: Path, is_adapter: bool) -> bytes:
    stages, base = _stages(checkpoint), None
    algos = dict.fromkeys(stage.settings["algo"] for stage in stages)
    lines = [f"# {_text(output.resolve().name)}", "", "This model was exported with AReno."]
    if stages:
        first = stages[0].settings
        name = shared_settings(first)["ckpt"]
        is_local = Path(first["directory"], first["ckpt"].partition("/")[0]).exists()
        if name == first["ckpt"] and "/" in name and may_be_on_hub(name) and not is_local:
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
        stages[stage.checkpoint.parent], settings = stage, stage.settings
        names = filter(None, map(settings.get, ("lora_adapter_path", "ckpt")))
        starts = (Path(settings["directory"], Path(_as_now(name)).expanduser()) for name in names)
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
            return _Stage(checkpoint, read_settings(checkpoint.parent / SETTINGS_FILE))
    return None


def _described(stage: _Stage) -> list[str]:
    checkpoint, settings = stage
    shared = shared_settings(settings)
    data = _text(shared["dataset_path"] or "") or "its clients' episodes"
    metrics = {line["step"]: line for line, _ in read_lines(checkpoint.parent / METRICS_FILE)}
    step = read_json(checkpoint / PROGRESS_FILE).get("step")
    if metrics.get(step, {}).get("train/rolled_back"):  # it logged the discarded weights' result
        earlier = [line for line in metrics.values() if line["step"] < step]
        step = Ranking(*settings.get("ranked_by", ())).best_step(earlier, with_start=True)
    ends = metrics.get(0, {}), metrics.get(step, {})
    results = [
        [key.removeprefix("eval/"), *(f"{line[key]:.3f}" for line in ends)]
        for key in _RESULTS
        if all(Ranking(key).standing(line) is not None for line in ends)
    ]
    given = [[key, _cell(shared[key])] for key in settings["given"] if shared.get(key) is not None]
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
