"""The `areno` command group. Commands are imported only when run, so `--help` is quick."""

import io
import sys
from contextlib import suppress
from pkgutil import resolve_name
from typing import Any

import click

from areno.base.errors import ArenoError
from areno.base.secrets import quoted_error, without_secrets
from areno.base.text import printable
from areno.cli.repeats import without_repeats
from areno.plugins.registry import hints, installed

_COMMANDS = {
    "run": ("areno.cli.train:run", "Train a model from a recipe file."),
    "train": ("areno.cli.train:train", "Train a model from flags alone."),
    "plugins": ("areno.cli.plugins:plugins", "List the installed plugins, or start a new one."),
}


def _plugin_commands() -> list[str]:
    """Leaves out subcommands, which are registered under two words, as "plugins new" is."""
    return [name for name in installed().names("commands") if " " not in name]


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return [*_COMMANDS, *_plugin_commands()]

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        command: click.Command | None = None
        if cmd_name in _COMMANDS:
            command = resolve_name(_COMMANDS[cmd_name][0])
        elif any(
            cmd_name in names for names in (self.list_commands(ctx), *hints()["commands"].values())
        ):
            command = installed().load("commands", cmd_name)
        return command

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        name, command, rest = super().resolve_command(ctx, args)
        return name, command, without_repeats(command, rest) if command else rest

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        rows = [(name, summary) for name, (_, summary) in _COMMANDS.items()]
        for name in _plugin_commands():
            with suppress(ArenoError):  # a broken command reports its error when it is run
                rows.append((name, installed().load("commands", name).get_short_help_str(70)))
        with formatter.section("Commands"):
            formatter.write_dl(rows)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise  # click ends quietly when a pager closes
        except OSError as error:  # it may be from users' code
            raise click.ClickException(printable(quoted_error(str(error)))) from error
        except ArenoError as error:
            raise click.ClickException(printable(without_secrets(str(error)))) from error
        except MemoryError as error:
            advice = "Lower --max-cache-tokens or --micro-batch-tokens, or free some."
            raise click.ClickException(f"Memory ran out. {advice} {error}") from error


@click.group(
    cls=_Commands,
    context_settings={"help_option_names": ["-h", "--help"]},
    epilog="To begin, `areno train --ckpt MODEL --dataset-path ROWS` chooses the rest.",
)
@click.version_option(package_name="areno-core")
def main() -> None:
    """Post-train language models."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # a model may write what the locale cannot
        sys.stdout.reconfigure(errors="backslashreplace")
