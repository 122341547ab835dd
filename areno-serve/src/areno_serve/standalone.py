"""The server as a program: it loads the model, listens, and drains on a stop signal."""

import ipaddress
import signal
import time
from contextlib import ExitStack
from socket import socket as Socket

import click

from areno.internal import declare_secret, run_worker_if_launched
from areno.plugin import ArenoError, InferenceModel
from areno_serve.adapters.modules import (
    load_modules,
    open_modules,
    refuse_unshared,
    with_shared_format,
)
from areno_serve.http.app import Api
from areno_serve.http.callers import one_key
from areno_serve.http.listener import HttpThread, bind
from areno_serve.http.model import Model
from areno_serve.http.origins import Origins
from areno_serve.settings import ListenerSettings, ServeConfig


def bind_for(config: ListenerSettings) -> Socket:
    if config.api_key is not None and not config.api_key.strip():
        raise ArenoError("--api-key is empty. Give a key, or leave the flag out.")
    declare_secret(config.api_key or "")
    return bind(config.host, config.port)


def origins_for(config: ListenerSettings, socket: Socket) -> Origins:
    is_local = ipaddress.ip_address(socket.getsockname()[0]).is_loopback
    if not (config.api_key or is_local):
        click.echo("Warning: others on the network can use this server. Set --api-key.", err=True)
    return Origins(config.allow_origin, config.allow_host, is_local and not config.api_key)


def run_server(config: ServeConfig) -> None:
    run_worker_if_launched()
    with ExitStack() as stack:
        # This comes first, because a port that is taken should fail at once.
        socket = stack.enter_context(bind_for(config))
        sizes = config.model_dump(include={"world_size", "tp_size", "max_running_prompts"})
        name = config.served_model_name or config.model_path
        modules = open_modules(config, name)
        config = with_shared_format(config, modules)
        opened = InferenceModel(config.model_path, config, config.lora_adapter_path, **sizes)
        refuse_unshared(opened, modules)
        chats = {name: opened.chat} | {each.name: each.alone.chat for each in modules}
        parsers = [chat.tool_parser(config.tool_parser) for chat in chats.values()]
        service = stack.enter_context(opened.loaded())
        load_modules(opened, modules)
        service.probe()  # a server that cannot generate should not start
        model, *adapted = (
            Model(
                name,
                service,
                chat,
                parsers[number],
                config.fetch_images,
                number,
                config.max_body_mb,
            )
            for number, (name, chat) in enumerate(chats.items())
        )
        authority = one_key(config.api_key, model, config.default_max_tokens, adapted)
        api = Api(model, authority, config.max_queue, origins_for(config, socket))
        api.models += adapted
        deadline = float("inf")

        def stop(*_: object) -> None:
            nonlocal deadline
            deadline = 0 if api.draining else time.monotonic() + config.drain_timeout_s
            api.draining = True

        signal.signal(signal.SIGTERM, stop)
        signal.signal(signal.SIGINT, stop)
        with HttpThread(api.application(), socket) as listener:
            click.echo(f"Serving {', '.join(chats)} at {listener.url}/v1")
            service.run(
                until=lambda: api.draining and (not api.in_flight or time.monotonic() > deadline),
                survive_errors=True,
            )
