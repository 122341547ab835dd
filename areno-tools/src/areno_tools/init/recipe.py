"""Writes down the settings that a run would choose, and a reward for rows that need one."""

import json
import os
from collections.abc import Callable, Iterator
from importlib import resources
from pathlib import Path
from typing import Any

from areno.internal import (
    Source,
    checked_splits,
    choose_algorithm,
    choose_for_model,
    choose_length,
    find_model,
    installed_algorithms,
    some_rows,
    stored_settings,
    suited_algorithm,
)
from areno.plugin import ArenoError, RewardConfig, Row
from areno_tools import survey
from areno_tools.settings import NOT_FOR_INIT, InitConfig

REWARD_FILE = "reward.py"

Section = tuple[str, dict[str, Any]]  # a comment, and the settings that it explains


def first_files(config: InitConfig, notice: Callable[[str], None]) -> dict[Path, str]:
    """Returns the text of the recipe, and of any reward that goes with it."""
    given = config.model_dump(
        exclude_unset=True, exclude={"algo", "output", *NOT_FOR_INIT}, mode="json"
    )
    rows, algorithms = [*some_rows(given)], installed_algorithms()
    algo, reason = (config.algo, "") if config.algo else suited_algorithm(algorithms, given)
    if not (config.algo or reason or any("prompt" in row for row in rows)):
        raise ArenoError(
            f"No prompt, chat or text was found among the columns {', '.join(map(repr, rows[0]))}. "
            "Name them with --prompt-key, and --response-key or --answer-key."
        )
    algorithm = choose_algorithm(None, {"algo": algo} | given)
    base, adapter = find_model(config.ckpt, config.model_hub)
    source, folder = Source(base, config.model_hub), config.output.parent
    needs_lora, may_use_lora = bool(adapter or config.lora_rank), not algorithm.config.trains_scorer
    fit = survey.fit(source, needs_lora, bool(algorithm.roles()), may_use_lora)
    sections, files = [_memory(fit, needs_lora)], {}
    if isinstance(algorithm.config, RewardConfig):
        kind = survey.answer_kind(rows)
        sections += _sampling(rows, kind, source)
        if kind != "calls":
            reward = resources.files("areno_tools").joinpath(f"rewards/{kind}.py.txt")
            files[folder / REWARD_FILE] = reward.read_text("utf-8")

    own = {key: value for _, settings in sections for key, value in settings.items()}
    own |= {"lora_adapter_path": adapter} if adapter else {}
    chosen = _as_a_run_chooses({"algo": algo} | given | own, source, notice)
    stored = stored_settings(config)
    given = {key: _as_variable(key, stored[key], notice) for key in given}
    paths = ("ckpt", "dataset_path", "eval_dataset_path", "dataset_loader_fn")
    given |= {key: _seen_from(folder, given[key]) for key in paths if key in given}
    if terms := [term.rpartition("*") for term in given.get("mix", ())]:
        given["mix"] = [weight + star + _seen_from(folder, path) for weight, star, path in terms]
    sections.insert(0, (reason and f"{reason.capitalize()}.", {"algo": algo} | given))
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


def _as_a_run_chooses(
    settings: dict[str, Any], source: Source, notice: Callable[[str], None]
) -> str:
    """Returns them as comments, so that they follow when the rows, the model or LoRA change."""
    algorithm = choose_algorithm(None, settings)
    splits, sound = checked_splits(algorithm), []
    for name, surveyed, indices in splits:
        if faults := [*surveyed.faults_among(indices).values()]:
            notice(f"The run will skip {len(faults)} of the rows of {name}, such as {faults[0]}")
        sound.append(len(indices) - len(faults))
    choose_for_model(algorithm, source, len(splits[0].indices))
    choose_length(algorithm, sound[0], held_out=0, row_sequences=1)
    keys, chosen = ("eval_share", "batch_size", "epochs", "lr"), algorithm.config.chosen
    lines = _worded(("", {key: chosen[key] for key in keys if key in chosen})).splitlines()
    heading = "The run chooses these, and a schedule that spans it. To set one, uncomment it."
    return "".join(f"# {line}\n" for line in (heading, *lines))


def _memory(fit: survey.Fit, has_lora: bool) -> Section:
    settings: dict[str, Any] = {"lora_rank": 16} if fit.lora and not has_lora else {}
    settings |= {"quantize": fit.quantize} if fit.quantize else {}
    way = "QLoRA" if fit.quantize else "LoRA" if fit.lora else "Training every weight"
    free = f"{fit.available_gb:.0f} GB is free"
    return f"{way} takes {fit.needed_gb:.1f} GB or more, and {free}.", settings


def _sampling(rows: list[Row], kind: str, source: Source) -> Iterator[Section]:
    def tokens(key: str) -> int:
        lengths = sorted(len(source.tokenizer.encode(str(row.get(key, "")))) for row in rows)
        return lengths[len(lengths) * 9 // 10]

    thinks = "think" in str(source.tokenizer.chat_template)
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
    return f"# {comment}\n" * bool(comment) + "".join(f"{k} = {v}\n" for k, v in values.items())
