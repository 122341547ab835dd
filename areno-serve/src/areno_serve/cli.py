"""This module defines `areno serve`, whose flags are made from its settings."""

from typing import Any

import click

from areno.plugin import ArenoError

_ORIGINAL_FLAG = "--decode-progress-interval-s"


class _ServeCommand(click.Command):
    def get_params(self, ctx: click.Context) -> list[click.Parameter]:
        """Makes the flags on first use, so that `areno --help` imports no pydantic."""
        if not self.params:
            from areno.internal import standalone_options
            from areno_serve.settings import ServeConfig

            self.params += standalone_options(ServeConfig, variables={"api_key"})
            self.params.append(click.Option([_ORIGINAL_FLAG], hidden=True))
        return super().get_params(ctx)


def _serve(decode_progress_interval_s: str | None, **flags: Any) -> None:
    from areno.internal import given, ignore_if_original, validated
    from areno_serve.settings import ServeConfig

    if decode_progress_interval_s:
        ignore_if_original("decode_progress_interval_s", _ORIGINAL_FLAG, "")
    try:
        config = validated(ServeConfig, given(flags))
    except ArenoError as error:
        raise click.UsageError(str(error)) from error
    from areno_serve.standalone import run_server  # after the settings are checked: it needs torch

    run_server(config)


serve = _ServeCommand(
    "serve", callback=_serve, help="Serve a model over the OpenAI and Anthropic APIs."
)
