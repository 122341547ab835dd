"""Settles what a run starts from: the settings that it was stopped with, and its first model."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from areno.base.errors import ArenoError
from areno.base.records import SETTINGS_FILE, checkpoint_of, read_settings
from areno.lora.adopt import find_model
from areno.run.storage.foreign import refuse_unasked
from areno.run.storage.format_1 import upgraded
from areno.settings.run import LENGTH_KEYS, RunConfig
from areno.settings.stored import stored_settings


def as_started(config: RunConfig) -> RunConfig:
    """Returns the config with each run's folder that it names replaced by one checkpoint, an
    adapter as --ckpt by its base, and under --resume with the settings that the run has stored."""
    stored = _stored_settings(config)
    for key, value in config:
        is_model = key.endswith("ckpt") or key == "lora_adapter_path"
        if is_model and value and (checkpoint := _checkpoint(value, key, stored)):
            config = config.model_copy(update={key: type(value)(checkpoint)})
    config = _with_its_adapter(config)
    return _with_stored(config, stored) if stored else config


def _stored_settings(config: RunConfig) -> dict[str, Any]:
    folder = config.save_path.expanduser() if config.resume and config.save_path else None
    if not (folder and (folder / SETTINGS_FILE).exists()):
        return {}
    stored = read_settings(folder / SETTINGS_FILE)
    # With no step saved the run starts again, and is bound to nothing.
    return upgraded(stored, config.device) if any(folder.glob("step_*")) else {}


def _checkpoint(name: str | Path, key: str, stored: dict[str, Any]) -> str | None:
    """If `name` is a run, returns its checkpoint: on a resume, the one that was taken before."""
    run = Path(name).expanduser()
    if (best := checkpoint_of(run)) == run:
        return None
    for earlier in filter(None, (stored.get(key), stored.get("lora_adapter_path"))):
        if (path := Path(stored["directory"], earlier)).parent.resolve() == run.resolve():
            return str(run / path.name)
    return str(run / best.resolve().name)  # the step's own name, since `best` may move on


def _with_its_adapter(config: RunConfig) -> RunConfig:
    base, adapter = find_model(config.ckpt, config.model_hub)
    if not adapter:
        return config
    if config.sdk_config().lora or config.add_tokens:
        raise ArenoError(
            f"{config.ckpt} is a LoRA adapter, and goes on training as it is. Drop the LoRA "
            "settings and --add-tokens, or merge it first with `areno export --merge`."
        )
    return config.model_copy(update={"ckpt": base, "lora_adapter_path": adapter})


def _with_stored(config: RunConfig, stored: dict[str, Any]) -> RunConfig:
    """Keeps what the run chose or took by default, so that new defaults change no old run."""
    fields, now, then = type(config).model_fields, config.model_fields_set, {*stored["given"]}
    if config.dtype == "auto":
        now, then = now - {"dtype"}, then - {"dtype"}
    keys = {
        key
        for key in fields.keys() & stored.keys() - now
        if (key not in then or config.is_open(key)) and not fields[key].default_factory
    }
    keys |= set() if now & {*LENGTH_KEYS} else {*LENGTH_KEYS}
    keys -= {*_outdated(config, stored)}
    present = stored_settings(config)
    keys = {key for key in keys if stored[key] != present[key] or config.is_open(key)}
    assert config.save_path
    refuse_unasked(config.save_path.expanduser(), stored, keys)
    kept = {
        key: TypeAdapter[Any](fields[key].rebuild_annotation()).validate_python(stored[key])
        for key in keys
    }
    as_given = {key: kept.pop(key) for key in then & kept.keys()}
    return config.model_copy(update=as_given).with_chosen(**kept)


def _outdated(config: RunConfig, stored: dict[str, Any]) -> Iterator[str]:
    """Yields the stored settings that were chosen to suit one that the user has now changed."""
    now, then, length = config.model_fields_set, {*stored["given"]}, {*LENGTH_KEYS}
    changed = {key for key in now & stored.keys() if getattr(config, key) != stored[key]}
    # In format version 1, a recipe's limit and a flag's both held.
    drops_a_limit = now & length and then & length - now and stored["format_version"] > 1
    if has_new_length := changed & length or drops_a_limit:
        yield from length
    spans_run = "lr_decay_steps" not in then or stored["lr_decay_steps"] == stored["max_steps"]
    if spans_run and (has_new_length or changed & {"batch_size", "lr_decay_style"}):
        yield "lr_decay_steps"
    if changed & {"lr", "lr_decay_style"} and "min_lr" not in then:
        yield "min_lr"
    if config.holds_rows_out:
        yield "eval_share"
    if config.eval_dataset_path:
        yield "eval_rows"
