"""`areno online`."""

from pathlib import Path
from typing import Any

from areno.cli.flags import given
from areno.internal import choose_algorithm
from areno_serve.online.settings import online_config


def _online(recipe: Path | None, **flags: Any) -> None:
    algorithm = choose_algorithm(recipe, given(flags), extended=online_config)
    from areno.internal import Overrides, execute, run_worker_if_launched  # these import torch
    from areno_serve.online.source import OnlineSource
    from areno_serve.standalone import bind_for

    if not algorithm.config.dry_run:
        run_worker_if_launched()
    with bind_for(algorithm.config) as socket:  # a port that is taken should fail at once
        execute(
            algorithm, Overrides(feed=OnlineSource(algorithm.config, socket)), may_be_killed=True
        )
