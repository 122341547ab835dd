"""The HTTP server runs on a thread of its own, so that it never waits for the model."""

import asyncio
import logging
import socket
import threading
from typing import Self

from aiohttp import web

from areno.plugin import ArenoError


def _without_exception_text(record: logging.LogRecord) -> bool:
    """aiohttp's error for a malformed request quotes the line at fault, which may hold a key."""
    if record.exc_info:
        record.msg, record.exc_info = f"{record.msg}: {type(record.exc_info[1]).__name__}", None
    return True


_log = logging.getLogger("areno.serve.http")
_log.addFilter(_without_exception_text)


def bind(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        raise ArenoError(
            f"Cannot listen on {host}:{port}: {error.strerror}. Choose another --host or --port."
        ) from error


class HttpThread:
    def __init__(self, application: web.Application, bound: socket.socket) -> None:
        host, port = bound.getsockname()[:2]
        self.url = f"http://{f'[{host}]' if ':' in host else host}:{port}"
        self.loop = asyncio.new_event_loop()
        self._application, self._socket = application, bound
        self._thread = threading.Thread(target=self.loop.run_forever, name="http", daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        asyncio.run_coroutine_threadsafe(self._start(), self.loop).result()
        return self

    def __exit__(self, *_: object) -> None:
        asyncio.run_coroutine_threadsafe(self._runner.cleanup(), self.loop).result()
        self.loop.call_soon_threadsafe(self.loop.stop)
        self._thread.join()
        self.loop.close()

    async def _start(self) -> None:
        # Cancelling the handler of a client that went away is what frees its cache.
        self._runner = web.AppRunner(
            self._application,
            handler_cancellation=True,
            access_log=None,
            logger=_log,
            shutdown_timeout=1,
        )
        await self._runner.setup()
        await web.SockSite(self._runner, self._socket, backlog=2048).start()
