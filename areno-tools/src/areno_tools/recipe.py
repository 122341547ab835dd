"""This module chooses a first recipe's settings, and words it."""

import json
import math
import os
from collections.abc import Callable, Iterator
from importlib import resources
from pathlib import Path
from typing import Any

from areno.internal import (
    ColumnMapper,
    Source,
    checked_splits,
    choose_algorithm,
    find_model,
    read_dataset,
)
from areno.plugin import Row
from areno_tools import survey
from areno_tools.settings import NOT_FOR_INIT, InitConfig

# These are each algorithm's learning rate for all the weights of a small model, and otherwise:
# for LoRA, or for all the weights of a large reward model.
_RATES = {
    "sft": (1e-4, 3e-4),
    "dpo": (3e-5, 1e-4),
    "kto": (3e-5, 1e-4),
    "reward_model": (1e-4, 1e-5),
    "grpo": (2e-5, 1e-4),
}
_FEWEST_STEPS, _MOST_RL_STEPS, _MOST_EPOCHS = 16, 500, 4
# A label says less than a reply to imitate, so these need more passes over a small file.
_FEWEST_STEPS_OF = {"kto": 44, "reward_model": 88}
_HELD_OUT_SHARE, _MOST_HELD_OUT, _FEWEST_TO_HOLD_OUT = 0.1, 200, 20
REWARD_FILE = "reward.py"

Section = tuple[str, dict[str, Any]]  # a comment, and the settings that it explains


def first_files(config: InitConfig, notice: Callable[[str], None]) -> dict[Path, str]:
    """Returns the text of the recipe, and of any reward that goes with it."""
    every = read_dataset(config, config.dataset_path)
    rows = survey.some_rows(every, ColumnMapper(config.column_keys()))
    algo, reason = (config.algo, "") if config.algo else survey.algorithm_for(rows)
    base, adapter = find_model(config.ckpt, config.model_hub)
    source, folder = Source(base, config.model_hub), config.output.parent
    fit = survey.fit(source, bool(adapter), algo == "kto", may_use_lora=algo != "reward_model")

    given = config.model_dump(
        exclude_unset=True, exclude={"algo", "output", *NOT_FOR_INIT}, mode="json"
    )
    held_out, trained = _held_out(config, len(every))
    sections = [*held_out, *_memory(fit, bool(adapter)), *_schedule(algo, trained, fit)]
    files = {}
    if algo == "grpo":
        kind = survey.answer_kind(rows)
        sections += _sampling(rows, kind, source)
        if kind != "calls":
            reward = resources.files("areno_tools").joinpath(f"rewards/{kind}.py.txt")
            files[folder / REWARD_FILE] = reward.read_text("utf-8")
    chosen = {key: value for _, settings in sections for key, value in settings.items()}
    splits = checked_splits(choose_algorithm(None, {"algo": algo} | given | chosen))
    for name, surveyed, indices in splits:
        if faults := [*surveyed.faults_among(indices).values()]:
            notice(f"The run will skip {len(faults)} of the rows of {name}, such as {faults[0]}")

    paths = ("ckpt", "dataset_path", "eval_dataset_path", "dataset_loader_fn")
    given |= {key: _seen_from(folder, given[key]) for key in paths if key in given}
    sections.insert(0, (reason, {"algo": algo} | given))
    return {config.output: "\n".join(map(_worded, sections))} | files


def _held_out(config: InitConfig, count: int) -> tuple[list[Section], int]:
    """Returns the settings, and the number of rows that are left to train on."""
    if config.eval_dataset_path or count < _FEWEST_TO_HOLD_OUT:
        return [], count
    held = min(round(_HELD_OUT_SHARE * count), _MOST_HELD_OUT)
    comment = f"About {held} of the {count} rows are held out. They show whether the run helped."
    most = {"eval_rows": held} if held == _MOST_HELD_OUT else {}
    return [(comment, {"eval_share": _HELD_OUT_SHARE} | most)], count - held


def _memory(fit: survey.Fit, has_adapter: bool) -> Iterator[Section]:
    settings: dict[str, Any] = {"dtype": fit.dtype}
    settings |= {"lora_rank": 16, "lora_alpha": 32} if fit.lora and not has_adapter else {}
    settings |= {"quantize": fit.quantize} if fit.quantize else {}
    way = "QLoRA" if fit.quantize else "LoRA" if fit.lora else "Training every weight"
    yield (
        f"{way} takes {fit.needed_gb:.1f} GB or more, and {fit.available_gb:.0f} GB is free.",
        settings,
    )


def _schedule(algo: str, rows: int, fit: survey.Fit) -> Iterator[Section]:
    small_batch = 4 if algo == "grpo" and rows < 1000 else 16 if algo == "kto" else 8
    batch = min(rows, small_batch if rows < 10_000 else 32)
    batch, per_epoch = max(batch, 1 + (algo == "kto")), math.ceil(rows / batch)
    usual = 2 if algo == "sft" and rows < 10_000 else 1
    fewest = _FEWEST_STEPS_OF.get(algo, _FEWEST_STEPS)
    steps = per_epoch * min(_MOST_EPOCHS, max(usual, math.ceil(fewest / per_epoch)))
    steps = min(steps, _MOST_RL_STEPS) if algo == "grpo" else steps
    yield (
        f"These steps go through the rows {steps / per_epoch:.2g} times.".replace(
            " 1 times", " once"
        ),
        {"batch_size": batch, "max_steps": steps},
    )
    rate = _RATES[algo][fit.lora or not fit.is_small]
    yield (
        "The rate falls over the run. If you change max_steps, change lr_decay_steps with it.",
        {"lr": rate, "min_lr": rate / 10, "lr_warmup_steps": steps // 20, "lr_decay_steps": steps},
    )


def _sampling(rows: list[Row], kind: str, source: Source) -> Iterator[Section]:
    def tokens(key: str) -> int:
        lengths = sorted(len(source.tokenizer.encode(str(row.get(key, "")))) for row in rows)
        return lengths[len(lengths) * 9 // 10]

    thinks = "think" in str(source.tokenizer.chat_template)
    room = 2048 if thinks else max(64, min(1024, 2 * max(tokens("answer"), tokens("prompt"))))
    longest = {"max_prompt_tokens": 2 * tokens("prompt")} if tokens("prompt") > 512 else {}
    yield (
        "Raise max_new_tokens if the report says that many responses are cut off.",
        {"n_samples": 8, "max_new_tokens": 1 << (room - 1).bit_length()} | longest,
    )
    if kind == "calls":
        yield "A reply scores 1 if it makes the row's tool calls.", {"reward": "tool_call"}
    else:
        yield "Read this file, and edit it until it rewards what you want.", {"reward": REWARD_FILE}


def _seen_from(folder: Path, name: str) -> str:
    """Returns a local path as a recipe in `folder` must write it, and any other name as it is."""
    path = Path(name.partition(":")[0]).expanduser()
    if path.is_absolute() or not path.exists():
        return name
    return os.path.relpath(path, folder) + name[len(name.partition(":")[0]) :]


def _worded(section: Section) -> str:
    comment, settings = section
    values = {
        k: f"{v:.3g}" if isinstance(v, float) else json.dumps(v, ensure_ascii=False)
        for k, v in settings.items()
    }
    return f"# {comment}\n" * bool(comment) + "".join(f"{k} = {v}\n" for k, v in values.items())
