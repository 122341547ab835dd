"""Writes flags.md from the commands' own help, which comes from the settings' classes."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path

import click

from areno.cli.command import GROUPS, group_of
from areno.cli.main import main

PAGE = Path(__file__).with_name("flags.md")
HEAD = """# Recipes and flags

<!-- `make docs` writes this page. Edit generate.py, or the settings' docstrings. -->

Each setting of a run is a flag (`--max-steps`), a key of a TOML recipe (`max_steps`) and a
variable (`ARENO_MAX_STEPS`). A flag beats a variable, which beats the recipe. Paths in a recipe are
relative to the recipe. An unknown key, or a setting of another algorithm, is an error.
[examples/recipes](../examples/recipes) has one for each algorithm.
"""


def rows(command: click.Command) -> Iterator[tuple[str, str]]:
    """Yields each flag's group, and its row of a table."""
    context = click.Context(command, **command.context_settings)
    for option in command.get_params(context)[:-1]:  # the last is --help
        if isinstance(option, click.Option) and not option.hidden:
            spelling, text = option.get_help_record(context)
            text, notes = re.fullmatch(r"(.*?)(?:  \[([^\[]*)\])?", text).groups("")
            cells = f"`{spelling}`", text, notes
            row = " | ".join(cell.replace("|", "\\|") for cell in cells)
            yield group_of(option.name), f"| {row} |"


def meaning(row: str) -> str:
    return row.rpartition(" | ")[0]


def table(lines: Iterable[str]) -> str:
    return "\n".join(["| Flag | Meaning | Notes |", "|---|---|---|", *lines, ""])


def page() -> str:
    context, parts = click.Context(main), [HEAD, "## `areno run` and `areno train`\n"]
    of_a_run = [*rows(main.get_command(context, "run"))]
    for group in GROUPS:
        if own := [row for its_group, row in of_a_run if its_group == group]:
            parts += [f"### {group}\n", table(own)]
    known = {meaning(row) for _, row in of_a_run}
    for name in ("init", "eval", "generate", "chat", "export", "serve", "online"):
        every = [row for _, row in rows(main.get_command(context, name))]
        same = [row for row in every if meaning(row) in known]
        flags = ", ".join(f"`{re.search(r'--[a-z0-9-]+', row)[0]}`" for row in same)
        parts.append(f"## `areno {name}`\n")
        if name == "online":
            parts.append(
                "It takes a run's flags but for the dataset's and the agent's, and the server's.\n"
            )
        elif same:
            parts.append(f"As above: {flags}.\n")
        parts.append(table(row for row in every if row not in same))
        known |= {*map(meaning, every)}
    return "\n".join(parts)


if __name__ == "__main__":
    PAGE.write_text(page())
