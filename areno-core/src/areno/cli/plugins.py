"""This module defines `areno plugins` and `areno plugins new`."""

import json
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import click

from areno.base.errors import ArenoError, MissingExtra
from areno.cli.scaffold import PLUGIN_KINDS, write_plugin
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


@click.group(invoke_without_command=True)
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


@plugins.command()
@click.argument("name")
@click.option("--kind", type=click.Choice(list(PLUGIN_KINDS)), required=True, help="What it adds.")
def new(name: str, kind: str) -> None:
    """Write a plugin's package, with its tests, into the new folder NAME."""
    offered = write_plugin(Path(name), kind)
    click.echo(f"Wrote {name}/, which offers the {kind} '{offered}'.")
    click.echo(f"Next: pip install -e '{Path(name).resolve()}[test]' && pytest {name}")
