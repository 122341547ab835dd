"""Resolves a model, adapter or run that the user names to a base model and an adapter."""

from contextlib import suppress
from pathlib import Path

from areno.base.choices import Hub
from areno.base.errors import ArenoError
from areno.base.records import LOCK_FILE, checkpoint_of
from areno.checkpoint.hubs import download_model, may_be_on_hub
from areno.checkpoint.source import ADAPTER_FILE
from areno.lora.plan import base_of


def find_model(name: str, hub: Hub = "hf") -> tuple[str, Path | None]:
    """Returns the model and adapter for `name`, which may be a model, a LoRA adapter or a run."""
    folder = Path(name).expanduser()
    if (checkpoint := checkpoint_of(folder)) != folder:
        name = str(folder := checkpoint)
    elif (folder / LOCK_FILE).exists() and not any(folder.glob("*.safetensors")):
        raise ArenoError(f"The run {name} has not saved a checkpoint yet.")
    elif not folder.exists() and may_be_on_hub(name):
        with suppress(ArenoError):  # opening the model will say what is wrong
            folder = download_model(name, hub, ["*config.json"])
        if _is_adapter(folder):
            patterns = ["*.json", "*.jinja", "adapter_model.safetensors"]
            folder = download_model(name, hub, patterns, beside=folder)
    return (base_of(folder), folder) if _is_adapter(folder) else (name, None)


def _is_adapter(folder: Path) -> bool:
    return (folder / ADAPTER_FILE).is_file() and not (folder / "config.json").is_file()
