"""The command, which writes the recipe and any reward file."""

import os
import shlex

import click

from areno.internal import printable
from areno.plugin import ArenoError, write_file
from areno_tools.init.settings import InitConfig


def run(config: InitConfig) -> None:
    if os.path.lexists(config.output):
        raise ArenoError(f"{config.output} exists, and is left as it is. Choose another --output.")
    from areno_tools.init.recipe import first_files  # after that check: it needs torch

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
