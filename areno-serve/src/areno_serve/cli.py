"""This module defines `areno serve`, whose flags are made from its settings."""

from typing import Any

import click

from areno.internal import (
    SettingsCommand,
    examples,
    given,
    ignore_if_original,
    standalone_options,
    validated,
)
from areno.plugin import ArenoError
from areno_serve.settings import ServeConfig

_ORIGINAL_FLAG = "--decode-progress-interval-s"


def _serve(decode_progress_interval_s: str | None, **flags: Any) -> None:
    if decode_progress_interval_s:
        ignore_if_original("decode_progress_interval_s", _ORIGINAL_FLAG, "")
    try:
        config = validated(ServeConfig, given(flags))
    except ArenoError as error:
        raise click.UsageError(str(error)) from error
    from areno_serve.standalone import run_server  # after the settings are checked: it needs torch

    run_server(config)


serve = SettingsCommand(
    "serve",
    callback=_serve,
    params=[
        *standalone_options(ServeConfig, {"api_key"}),
        click.Option([_ORIGINAL_FLAG], hidden=True),
    ],
    help="Serve a model over the OpenAI and Anthropic APIs.",
    epilog=examples("areno serve --ckpt runs/first --port 8000"),
)
serve.params[0].opts.append("--ckpt")  # as every other command calls the model
