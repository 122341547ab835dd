"""The server as a program of its own: load, listen, and drain when told to stop."""

import signal
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import click

from areno.internal import Servable, choose_parser, launched_size, run_worker_if_launched
from areno.plugin import ArenoError
from areno_serve.app import Api
from areno_serve.callers import one_key
from areno_serve.listener import HttpThread, bind
from areno_serve.model import Model

_RUNTIME_OPTIONS = (
    "device",
    "dtype",
    "attn_backend",
    "eager_decode",
    "max_cache_tokens",
    "kv_block_size",
)


def run_server(
    *,
    model_path: str,
    name: str | None,
    host: str,
    port: int,
    api_key: str | None,
    tool_parser: str | None,
    fetch_images: bool,
    default_max_tokens: int,
    max_running_prompts: int,
    max_queue: int,
    drain_timeout_s: float,
    world_size: int | None,
    tp_size: int,
    chat_template: Path | None,
    **model_options: Any,
) -> None:
    if api_key is not None and not api_key.strip():
        raise ArenoError("--api-key is empty. Give a key, or leave the flag out.")
    runtime = {key: model_options.pop(key) for key in _RUNTIME_OPTIONS}
    run_worker_if_launched()
    with ExitStack() as stack:
        socket = stack.enter_context(bind(host, port))  # first: a taken port should fail at once
        servable = Servable.open(model_path, chat_template=chat_template, **model_options)
        parser = choose_parser(servable.chat.template, tool_parser)
        ranks = world_size or launched_size() or 1
        service = stack.enter_context(servable.load(max_running_prompts, ranks, tp_size, **runtime))
        model = Model(name or model_path, service, servable.chat, parser, fetch_images)
        api = Api(model, one_key(api_key, model, default_max_tokens), max_queue)
        deadline = float("inf")

        def stop(*_: object) -> None:
            nonlocal deadline
            deadline = 0 if api.draining else time.monotonic() + drain_timeout_s
            api.draining = True

        signal.signal(signal.SIGTERM, stop)
        signal.signal(signal.SIGINT, stop)
        with HttpThread(api.application(), socket) as listener:
            if not (api_key or listener.is_local):
                click.echo(
                    "Warning: others on the network can use this server. Set --api-key.", err=True
                )
            click.echo(f"Serving {model.name} at {listener.url}/v1")
            service.run(
                until=lambda: api.draining and (not api.in_flight or time.monotonic() > deadline),
                survive_errors=True,
            )
