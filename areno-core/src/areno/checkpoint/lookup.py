"""This module works out which model and adapter a name from the user stands for."""

from pathlib import Path

from areno.checkpoint.peft import base_of
from areno.checkpoint.source import ADAPTER_FILE


def find_model(name: str) -> tuple[str, Path | None]:
    """Returns the model and adapter for `name`, which may be a model, a LoRA adapter or a run."""
    folder = Path(name).expanduser()
    if (folder / "final").is_dir():
        name = str(folder := folder / "final")
    is_adapter = (folder / ADAPTER_FILE).is_file() and not (folder / "config.json").is_file()
    return (base_of(folder), folder) if is_adapter else (name, None)
