"""Sends replies to a client, which may read slowly or give up on a stream that is silent."""

import asyncio
import json
import socket
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress

from aiohttp import web

from areno_serve.errors import ApiError
from areno_serve.fields import Json
from areno_serve.http.exchange import Exchange

_HEADERS = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache"}
_SEND_TIMEOUT_S = 60
_SEND_BUFFER_BYTES = 64 << 10
_PING_INTERVAL_S = 5  # a stream is silent for at most twice this long


async def in_time(request: web.Request, write: Awaitable[None]) -> None:
    """Awaits `write`, and drops a client that has stopped reading."""
    try:
        async with asyncio.timeout(_SEND_TIMEOUT_S):
            await write
    except TimeoutError as error:
        if request.transport:
            request.transport.abort()
        raise ConnectionError("The client stopped reading.") from error


class EventStream:
    """Server-sent events. Pings fill the silence of a queue, a prefill, a training step, or a
    tool call that is held back until it is whole."""

    def __init__(self, request: web.Request, exchange: Exchange) -> None:
        self._request, self._exchange = request, exchange
        self._response = web.StreamResponse(headers=_HEADERS)
        self._writing = asyncio.Lock()
        self._is_quiet = False  # the reply has sent nothing since the last check

    async def send(
        self, events: AsyncIterator[Json], as_api_error: Callable[[Exception], ApiError]
    ) -> web.StreamResponse:
        request, exchange = self._request, self._exchange
        await self._response.prepare(request)
        # The system would otherwise take megabytes for a client that does not read.
        if request.transport and (connection := request.transport.get_extra_info("socket")):
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SEND_BUFFER_BYTES)
        pings = asyncio.create_task(self._ping_while_quiet())
        try:
            async for event in events:
                await self._write(event)
                self._is_quiet = False
        except ConnectionError:
            raise
        except Exception as error:  # the status has gone out, so the error is an event
            await self._write(exchange.failure(as_api_error(error)))
        finally:
            pings.cancel()
        ending = b"data: [DONE]\n\n" if exchange.ends_with_done else b""
        await in_time(request, self._response.write_eof(ending))
        return self._response

    async def _ping_while_quiet(self) -> None:
        with suppress(ConnectionError):  # the lost connection cancels the request's handler
            while True:
                await asyncio.sleep(_PING_INTERVAL_S)
                if self._is_quiet and not self._writing.locked():
                    await self._write(*self._exchange.ping())
                self._is_quiet = True

    async def _write(self, *events: Json) -> None:
        data = "".join(map(_as_text, events)).encode()
        async with self._writing:
            await in_time(self._request, self._response.write(data))


def _as_text(event: Json) -> str:
    name = f"event: {event['type']}\n" if "type" in event else ""
    return f"{name}data: {json.dumps(event)}\n\n"
