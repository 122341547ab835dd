"""This module defines `areno init`."""

import os
import shlex
from typing import Any

import click

from areno.internal import (
    SettingsCommand,
    examples,
    given,
    options_of,
    printable,
    stored_settings,
    validated,
    write_file,
)
from areno.plugin import ArenoError
from areno_tools.settings import NOT_FOR_INIT, InitConfig


def _init(**flags: Any) -> None:
    config = validated(InitConfig, given(flags))
    if os.path.lexists(config.output):
        raise ArenoError(f"{config.output} exists, and is left as it is. Choose another --output.")
    stored_settings(config)  # it declares the secrets, which no later error then quotes
    from areno_tools.recipe import first_files  # after the settings are checked: it needs torch

    config.output.parent.mkdir(parents=True, exist_ok=True)
    files = first_files(config, notice=lambda text: click.echo(printable(text)))
    click.echo(printable(files[config.output]))
    for path, text in files.items():
        if path.exists():
            click.echo(f"{path} exists, so the recipe uses it as it is.")
        else:
            write_file(path, text)
            click.echo(f"Wrote {path}")
    click.echo(f"Check it with `areno run {shlex.quote(str(config.output))} --dry-run`.")


init = SettingsCommand(
    "init",
    callback=_init,
    params=[*options_of(InitConfig, NOT_FOR_INIT)],
    help="Write a short recipe that suits a model, its rows and this machine.",
    epilog=examples("areno init --ckpt MODEL --dataset-path chats.jsonl", "areno run recipe.toml"),
)
