"""This module defines `areno online`."""

from pathlib import Path
from typing import Any

import click

from areno.internal import (
    RunCommand,
    choose_algorithm,
    default_note,
    examples,
    given,
    option,
    run_options,
)
from areno.plugin import RolloutConfig
from areno_serve.online.settings import NOT_ONLINE, OnlineSettings, online_config


def _options() -> list[click.Option]:
    options, usual = {each.name: each for each in run_options()}, RolloutConfig.model_fields
    for key, field in OnlineSettings.model_fields.items():
        if key not in usual or field.description != usual[key].description:
            options[key] = option(key, field, default_note(field))
    options["api_key"].envvar = "ARENO_API_KEY"
    return [each for key, each in options.items() if key not in NOT_ONLINE]


def _online(recipe: Path | None, **flags: Any) -> None:
    algorithm = choose_algorithm(recipe, given(flags), extended=online_config)
    from areno.internal import execute  # after the settings are checked: it imports torch

    execute(algorithm, may_be_killed=True)


online = RunCommand(
    "online",
    callback=_online,
    params=[
        click.Argument(["recipe"], type=click.Path(path_type=Path), required=False),
        *_options(),
    ],
    help="Serve a model, and train it on its clients' episodes. RECIPE is as for `areno run`.",
    epilog=examples("areno online --ckpt MODEL --api-key KEY --save-path runs/live"),
)
