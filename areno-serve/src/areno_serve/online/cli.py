"""This module defines `areno online`."""

from pathlib import Path
from typing import Any

import click


class _OnlineCommand(click.Command):
    def get_params(self, ctx: click.Context) -> list[click.Parameter]:
        """Makes the flags on first use, so that `areno --help` imports no pydantic."""
        if not self.params:
            from areno.internal import default_note, option, run_options
            from areno.plugin import RolloutConfig
            from areno_serve.online.settings import NOT_ONLINE, OnlineSettings

            usual = RolloutConfig.model_fields
            options = {each.name: each for each in run_options()}
            for key, field in OnlineSettings.model_fields.items():
                if key not in usual or field.description != usual[key].description:
                    options[key] = option(key, field, default_note(field))
            options["api_key"].envvar = "ARENO_API_KEY"
            recipe = click.Argument(["recipe"], type=click.Path(path_type=Path), required=False)
            self.params += [
                recipe,
                *(each for key, each in options.items() if key not in NOT_ONLINE),
            ]
        return super().get_params(ctx)


def _online(recipe: Path | None, **flags: Any) -> None:
    from areno.internal import choose_algorithm, given
    from areno_serve.online.settings import online_config

    algorithm = choose_algorithm(recipe, given(flags), extended=online_config)
    from areno.internal import Overrides, execute, run_worker_if_launched  # these import torch
    from areno_serve.online.feed import Traffic
    from areno_serve.standalone import bind_for

    if not algorithm.config.dry_run:
        run_worker_if_launched()
    with bind_for(algorithm.config) as socket:  # a port that is taken should fail at once
        execute(algorithm, Overrides(feed=Traffic(algorithm.config, socket)), may_be_killed=True)


online = _OnlineCommand(
    "online", callback=_online, help="Serve a model, and train it on the episodes of its clients."
)
