"""The text of a first recipe, and of a reward for rows that need one."""

import json
import os
from collections.abc import Callable, Iterator
from importlib import resources
from pathlib import Path
from typing import Any

from areno.internal import RunPreview, stored_settings
from areno.plugin import RewardConfig, Row
from areno_tools.init import inspection
from areno_tools.init.settings import NOT_FOR_INIT, InitConfig

REWARD_FILE = "reward.py"

Section = tuple[str, dict[str, Any]]  # a comment, and the settings that it explains


def first_files(config: InitConfig, notice: Callable[[str], None]) -> dict[Path, str]:
    """Returns the text of the recipe, and of any reward that goes with it."""
    given = config.model_dump(
        exclude_unset=True, exclude={"algo", "output", *NOT_FOR_INIT}, mode="json"
    )
    preview, folder = RunPreview(given, config.algo), config.output.parent
    rows, adapter, reason = preview.rows, preview.adapter, preview.reason
    needs_lora = bool(adapter or config.lora_rank)
    fit = inspection.fit(preview, needs_lora)
    sections, files = [_memory(fit, needs_lora)], {}
    if isinstance(preview.algorithm.config, RewardConfig):
        kind = inspection.answer_kind(rows)
        sections += _sampling(rows, kind, preview.source.tokenizer)
        if kind != "calls":
            reward = resources.files("areno_tools.init").joinpath(f"rewards/{kind}.py.txt")
            files[folder / REWARD_FILE] = reward.read_text("utf-8")

    own = {key: value for _, settings in sections for key, value in settings.items()}
    own |= {"lora_adapter_path": adapter} if adapter else {}
    chosen = _as_comments(preview.chosen(own, notice))
    stored = stored_settings(config)
    given = {key: _as_variable(key, stored[key], notice) for key in given}
    paths = ("ckpt", "dataset_path", "eval_dataset_path", "dataset_loader_fn")
    given |= {key: _seen_from(folder, given[key]) for key in paths if key in given}
    if terms := [term.rpartition("*") for term in given.get("mix", ())]:
        given["mix"] = [weight + star + _seen_from(folder, path) for weight, star, path in terms]
    sections.insert(
        0, (reason and f"{reason.capitalize()}.", {"algo": preview.settings["algo"]} | given)
    )
    return {config.output: "\n".join([*map(_worded, sections), chosen])} | files


def _as_variable(key: str, value: Any, notice: Callable[[str], None]) -> Any:
    """Returns a stored setting, with a variable's name in place of each text that is hidden."""
    if isinstance(value, list):
        return [_as_variable(f"{key}_{n}", each, notice) for n, each in enumerate(value, 1)]
    if value != "<hidden>":
        return value
    notice(
        f"The recipe reads '{key}' from the variable {key.upper()}, as it may hold a key. Set it."
    )
    return f"${{{key.upper()}}}"


def _as_comments(chosen: dict[str, Any]) -> str:
    """Comments out the run's own choices, so that they follow a change of rows, model or LoRA."""
    keys = "eval_share", "batch_size", "epochs", "lr"
    lines = _worded(("", {key: chosen[key] for key in keys if key in chosen})).splitlines()
    heading = "The run chooses these, and a schedule that spans it. To set one, uncomment it."
    return "".join(f"# {line}\n" for line in (heading, *lines))


def _memory(fit: inspection.Fit, has_lora: bool) -> Section:
    settings: dict[str, Any] = (
        {"lora_rank": inspection.LORA_RANK} if fit.lora and not has_lora else {}
    )
    settings |= {"quantize": fit.quantize} if fit.quantize else {}
    over = f" over {fit.quantize} weights" if fit.quantize else ""
    way = f"LoRA{over}" if fit.lora else "Training every weight"
    free = f"{fit.available_gb:.0f} GB is free"
    return f"{way} takes {fit.needed_gb:.1f} GB or more, and {free}.", settings


def _sampling(rows: list[Row], kind: str, tokenizer: Any) -> Iterator[Section]:
    def tokens(key: str) -> int:
        lengths = sorted(len(tokenizer.encode(str(row.get(key, "")))) for row in rows)
        return lengths[len(lengths) * 9 // 10]

    thinks = "think" in str(tokenizer.chat_template)
    room = 2048 if thinks else max(64, min(1024, 2 * max(tokens("answer"), tokens("prompt"))))
    longest = {"max_prompt_tokens": 2 * tokens("prompt")} if tokens("prompt") > 512 else {}
    yield (
        "Raise max_new_tokens if the report says that many responses are cut off.",
        {"max_new_tokens": 1 << (room - 1).bit_length()} | longest,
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
    heading = f"# {comment}\n" if comment else ""
    return heading + "".join(f"{k} = {v}\n" for k, v in values.items())
