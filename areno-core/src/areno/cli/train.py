"""`areno run` and `areno train` get their flags from the installed algorithms' settings."""

import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import click

from areno.base.errors import ArenoError
from areno.cli.command import SettingsCommand, examples
from areno.cli.flags import default_note, given, option, required_first
from areno.plugins.registry import hints
from areno.run.recipe import choose_algorithm, config_types, read_recipe
from areno.settings.groups import flag
from areno.settings.original_flags import WITHOUT_EFFECT
from areno.settings.run import RunConfig


def run_options() -> Iterator[click.Option]:
    fields = dict(required_first(RunConfig.model_fields))
    users: dict[str, list[str]] = {}
    types = config_types()
    known = {name for names in hints()["algorithms"].values() for name in names}
    # The first algorithm with a key defines its flag, so a new plugin changes no stock flag.
    for algo in sorted(types, key=lambda name: name not in known):
        for key, field in types[algo].model_fields.items():
            if key not in RunConfig.model_fields:
                fields.setdefault(key, field)
                users.setdefault(key, []).append(algo)

    for key, field in fields.items():
        notes = (
            [_scope(users[key], list(types))] if 0 < len(users.get(key, ())) < len(types) else []
        )
        if any(t.model_fields.get(key, field).default != field.default for t in types.values()):
            notes.append(_defaults(key, types))
        elif key != "algo":
            notes += default_note(field)
        yield option(key, field, notes)
    for key, is_switch in WITHOUT_EFFECT.items():
        yield click.Option([flag(key)], is_flag=is_switch, default=None, hidden=True)


def _defaults(key: str, types: dict[str, type[RunConfig]]) -> str:
    """Returns the setting's usual default, and then each algorithm that has another."""
    users: dict[str, list[str]] = {}
    for algo, kind in types.items():
        if field := kind.model_fields.get(key):
            users.setdefault("none" if field.default is None else str(field.default), []).append(
                algo
            )
    usual, *others = sorted(users, key=lambda default: -len(users[default]))
    exceptions = (f"{default} for {', '.join(users[default])}" for default in others)
    return "; ".join([f"default: {usual}", *exceptions])


def _scope(users: list[str], every: list[str]) -> str:
    others = [algo for algo in every if algo not in users]
    return f"not {', '.join(others)}" if 0 < len(others) < len(users) else ", ".join(users)


def _start(recipe: Path | None = None, **flags: Any) -> None:
    algorithm = choose_algorithm(recipe, given(flags))
    from areno.run.loop import execute  # after the settings are checked: this imports torch

    execute(algorithm, may_be_killed=True)


class RunCommand(SettingsCommand):
    def applicable(self, args: list[str]) -> Collection[str] | None:
        """Returns the settings of the algorithm that --algo or the recipe names."""
        named = re.findall(r"--algo[= ](\S+)", " ".join(args))
        with suppress(ArenoError):
            for recipe in (word for word in args[:1] if word.endswith(".toml")):
                named.insert(0, read_recipe(Path(recipe)).get("algo"))
        types = config_types()
        if not (own := types.get(str(named[-1]).lower()) if named else None):
            return None
        others = {key for each in types.values() for key in each.model_fields} - {*own.model_fields}
        return [str(each.name) for each in self.params if each.name not in others]

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if self.name == "train" and args and args[0].endswith(".toml"):
            raise click.UsageError(f"For a recipe, use `areno run {args[0]}`.", ctx)
        return super().parse_args(ctx, args)


_NARROWER = "With --algo NAME, --help lists only that algorithm's settings."
run = RunCommand(
    "run",
    callback=_start,
    params=[click.Argument(["recipe"], type=click.Path(path_type=Path)), *run_options()],
    help="Train a model from RECIPE, a TOML file whose keys are these flags with underscores. "
    f"A flag beats an ARENO_* variable, which beats the recipe. {_NARROWER}",
    epilog=examples(
        "areno init --ckpt MODEL --dataset-path rows.jsonl",
        "areno run recipe.toml --dry-run",
        "areno run recipe.toml --save-path runs/first --resume",
    ),
)
train = RunCommand(
    "train",
    callback=_start,
    params=run.params[1:],
    help=f"`areno run` without a recipe. {_NARROWER}",
    epilog=examples(
        "areno train --ckpt MODEL --dataset-path sums.jsonl --reward math --max-new-tokens 256",
        "areno train --ckpt MODEL --dataset-path chats.jsonl --lora-rank 16",
    ),
)
