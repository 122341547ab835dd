"""Opens the adapters that --lora-modules names, and checks that they can share one base."""

from dataclasses import dataclass
from pathlib import Path

import click

from areno.internal import RoleSource, find_model, frozen_weights, read_plan
from areno.plugin import ArenoError, InferenceModel, ModelRole
from areno_serve.adapters.rows import mix_adapters
from areno_serve.fields import MAX_NAME
from areno_serve.settings import ServeConfig


@dataclass(frozen=True)
class Module:
    name: str
    folder: Path
    alone: InferenceModel  # as --ckpt would open it, with its own chat template


def open_modules(config: ServeConfig, base_name: str) -> list[Module]:
    if not config.lora_modules:
        return []
    base, its_adapter = find_model(config.model_path, config.model_hub)
    if its_adapter or config.lora_adapter_path:
        raise ArenoError(
            f"--lora-modules needs a base with no adapter. Give --ckpt {base}, and each adapter as "
            "--lora-modules NAME=PATH."
        )
    modules: dict[str, Module] = {}
    for given in config.lora_modules:
        name, _, path = given.partition("=")
        if not (0 < len(name.strip()) == len(name) <= MAX_NAME and path):
            raise ArenoError(f"--lora-modules takes NAME=PATH, and not {given!r:.300}.")
        if name in modules or name == base_name:
            raise ArenoError(f"Two models are named '{name}'. Give --lora-modules another NAME.")
        trained_on, folder = find_model(path, config.model_hub)
        if not folder:
            raise ArenoError(f"{path} is no LoRA adapter here or on the hub, nor a run with one.")
        if Path(trained_on).expanduser().resolve() != Path(base).expanduser().resolve():
            click.echo(f"Warning: '{name}' was trained on {trained_on}, not on {base}.", err=True)
        modules[name] = Module(name, folder, InferenceModel(config.model_path, config, folder))
    return [*modules.values()]


def with_shared_format(config: ServeConfig, modules: list[Module]) -> ServeConfig:
    """Without --quantize, keeps the base as the adapters were trained over it."""
    formats = {each.name: each.alone.driver.source.quantize for each in modules}
    if config.quantize or not any(formats.values()):
        return config
    if len({*formats.values()}) > 1:
        each = ", ".join(f"{name}: {kind or 'none'}" for name, kind in formats.items())
        raise ArenoError(f"The adapters differ in their base ({each}). Give --quantize.")
    click.echo(f"The base is kept in {formats[modules[0].name]}, as for its adapters.", err=True)
    return config.model_copy(update={"quantize": formats[modules[0].name]})


def refuse_unshared(base: InferenceModel, modules: list[Module]) -> None:
    source, config = base.driver.source, base.driver.config
    for each in modules:
        is_same = frozen_weights(each.alone.driver.source, config) == frozen_weights(source, config)
        if not is_same or read_plan(each.folder).copied:
            raise ArenoError(
                f"The adapter '{each.name}' adds tokens or trains whole modules, so it cannot "
                f"share a base. Serve it by itself, with --ckpt {each.folder}."
            )


def load_modules(base: InferenceModel, modules: list[Module]) -> None:
    driver, roles = base.driver, [f"adapter '{each.name}'" for each in modules]
    for role, each in zip(roles, modules, strict=True):
        driver.ensure_role(
            ModelRole(role, str(each.folder)), RoleSource(driver.source, each.folder)
        )
    if roles:
        driver.workers.on_all(mix_adapters, roles)
