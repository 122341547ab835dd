"""`areno serve`."""

import logging

from areno_serve.settings import ServeConfig


def serve(config: ServeConfig, decode_progress_interval_s: str | None) -> None:
    if decode_progress_interval_s:  # the original AReno had this flag
        logging.getLogger("areno").warning(
            "--decode-progress-interval-s has no effect in this AReno, and is ignored."
        )
    from areno_serve.standalone import run_server  # after the notice: torch is slow to import

    run_server(config)
