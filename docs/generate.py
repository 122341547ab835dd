"""Writes flags.md from the commands' own help, which comes from the settings' classes."""

import re
from collections.abc import Iterator
from pathlib import Path

import click

from areno.cli.main import main

PAGE = Path(__file__).with_name("flags.md")
HEAD = """# Recipes and flags

<!-- `make docs` writes this page. Edit generate.py, or the settings' docstrings. -->

Each setting of a run is a flag (`--max-steps`), a key of a TOML recipe (`max_steps`) and a
variable (`ARENO_MAX_STEPS`). A flag beats a variable, which beats the recipe. Paths in a recipe are
relative to the recipe. An unknown key, or a setting of another algorithm, is an error.
[examples/recipes](../examples/recipes) has one for each algorithm.
"""


def rows(command: click.Command) -> Iterator[str]:
    context = click.Context(command, **command.context_settings)
    for option in command.get_params(context)[:-1]:  # the last is --help
        if isinstance(option, click.Option) and not option.hidden:
            spelling, text = option.get_help_record(context)
            text, notes = re.fullmatch(r"(.*?)(?:  \[([^\[]*)\])?", text).groups("")
            cells = f"`{spelling}`", text, notes
            yield "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"


def page() -> str:
    context, parts = click.Context(main), [HEAD]
    shared = set(rows(main.get_command(context, "run")))
    for name, title in (("run", "run` and `areno train"), ("eval", "eval"), ("serve", "serve")):
        every = list(rows(main.get_command(context, name)))
        lines = [f"## `areno {title}`", ""]
        if name == "eval":
            meanings = {row.rpartition(" | ")[0] for row in shared}
            same = [row for row in every if row.rpartition(" | ")[0] in meanings]
            flags = ", ".join(f"`{re.search(r'--[a-z-]+', row)[0]}`" for row in same)
            lines += [f"As above: {flags}.", ""]
            every = [row for row in every if row not in same]
        parts.append("\n".join([*lines, "| Flag | Meaning | Notes |", "|---|---|---|", *every, ""]))
    return "\n".join(parts)


if __name__ == "__main__":
    PAGE.write_text(page())
