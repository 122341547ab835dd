"""The command group. A command's module is imported only when it runs, so `--help` is quick."""

from pkgutil import resolve_name
from typing import Any

import click

from areno.errors import ArenoError

_COMMANDS = {
    "run": ("areno.cli.train:run", "Train a model from a recipe file."),
    "train": ("areno.cli.train:train", "Train a model from flags alone."),
    "eval": ("areno.cli.evaluate:command", "Score a model on a dataset."),
    "report": ("areno.cli.report:report", "Write an HTML page about runs."),
    "export": ("areno.cli.export:export", "Merge a LoRA adapter into its base model."),
    "check": ("areno.cli.diagnose:check", "Say whether this install works, and what is slow."),
    "env": ("areno.cli.diagnose:env", "Report versions and hardware."),
    "plugins": ("areno.cli.diagnose:plugins", "List the installed plugins and what they offer."),
}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        command: click.Command = resolve_name(_COMMANDS[cmd_name][0])
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl([(name, summary) for name, (_, summary) in _COMMANDS.items()])

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise  # click ends quietly when a pager closes
        except (ArenoError, OSError) as error:
            raise click.ClickException(str(error)) from error


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="areno-core")
def main() -> None:
    """Post-train language models."""
