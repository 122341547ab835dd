"""`areno plugins`, which lists the installed plugins and their load errors."""

import json
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import click

from areno.base.errors import ArenoError, MissingExtra
from areno.plugins.registry import Plugin, installed
from areno.run.recipe import load_algorithm


def plugin_reports() -> list[dict[str, Any]]:
    return [
        {
            "name": plugin.name,
            "distribution": plugin.distribution,
            "version": plugin.version,
            "offers": {kind: sorted(names) for kind, names in plugin.offers.items()},
            "errors": [*_faults(plugin)],
        }
        for plugin in installed().plugins
    ]


def _faults(plugin: Plugin) -> Iterator[str]:
    """Yields a plugin's errors. It loads every name, as a lazy loader can fail after import."""
    if plugin.error:
        yield plugin.error
    for kind, names in plugin.offers.items():
        load = load_algorithm if kind == "algorithms" else partial(installed().load, kind)
        for name in names:
            try:
                with suppress(MissingExtra):
                    load(name)
            except ArenoError as error:
                yield str(error)


class _Subcommands(click.Group):
    """Finds `areno plugins new` among the plugins' commands."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return ["new"] if "plugins new" in installed().names("commands") else []

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return installed().load("commands", "plugins new") if cmd_name == "new" else None


@click.group(cls=_Subcommands, invoke_without_command=True)
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def plugins(as_json: bool) -> None:
    """List the installed plugins, what each offers, and what failed to load."""
    if click.get_current_context().invoked_subcommand:
        return
    reports = plugin_reports()
    if as_json:
        click.echo(json.dumps(reports, indent=2))
        return
    if not reports:
        click.echo("No plugins are installed.")
    for report in reports:
        click.echo(f"{report['distribution']} {report['version']}")
        for kind, names in report["offers"].items():
            click.echo(f"  {kind.replace('_', ' ')}: {', '.join(names)}")
        for error in report["errors"]:
            click.echo(f"  FAILED: {error}")
