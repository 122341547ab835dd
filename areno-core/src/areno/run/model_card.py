"""This module writes a model card, from the run that a checkpoint belongs to if there is one."""

import html
import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from areno.base.errors import ArenoError
from areno.base.hubs import may_be_on_hub
from areno.base.records import METRICS_FILE, PROGRESS_FILE, SETTINGS_FILE, read_lines, read_settings
from areno.checkpoint.source import read_json

CARD_FILE = "README.md"


def model_card(checkpoint: Path, output: Path, is_adapter: bool) -> str:
    """A card gets published, so it holds no text of the user's but the names of files."""
    run, settings = checkpoint.parent, {}
    with suppress(ArenoError):
        settings = read_settings(run / SETTINGS_FILE)
    head: dict[str, Any] = {"library_name": "peft" if is_adapter else "transformers"}
    head["tags"] = ["areno", *filter(None, [settings.get("algo")])]
    lines = [f"# {_text(output.name)}", "", "This model was exported with AReno."]
    if settings:
        base = re.sub(r"/(best|final|step_\d+)$", "", settings["ckpt"])
        if may_be_on_hub(base) and "/" in base:
            head["base_model"] = base.partition("@")[0]
        step = read_json(checkpoint / PROGRESS_FILE).get("step")
        data = _text(Path(settings["dataset_path"]).name) or "its clients' episodes"
        lines[-1] = (
            f"This is {_text(head.get('base_model', Path(base).name))}, trained with AReno's "
            f"{_text(settings['algo'])} on {data}{f', for {step} steps' if step else ''}."
        )
        numbers = {k: v for k in settings["given"] if isinstance(v := settings[k], int | float)}
        lines += _table(["Setting", "Value"], [[key, f"{value}"] for key, value in numbers.items()])
        metrics = {line["step"]: line for line, _ in read_lines(run / METRICS_FILE)}
        before, after = metrics.get(0, {}), metrics.get(step, {})
        wanted = ("eval/rewards_mean", "eval/loss", "eval/pair_accuracy", "eval/reverse_kl")
        results = [
            [key[5:], f"{before[key]:.3f}", f"{after[key]:.3f}"]
            for key in wanted
            if key in before and key in after
        ]
        lines += _table(["Held-out", "Before", "After"], results)
    fields = (f"{key}: {json.dumps(value)}" for key, value in head.items())  # JSON is YAML too
    return "\n".join(["---", *fields, "---", "", *lines, ""])


def _table(titles: list[str], rows: list[list[str]]) -> list[str]:
    every = [titles, ["---"] * len(titles), *rows]
    return ["", *(f"| {' | '.join(row)} |" for row in every)] if rows else []


def _text(name: str) -> str:
    return f"<code>{html.escape(' '.join(name.split()))}</code>" if name else ""
