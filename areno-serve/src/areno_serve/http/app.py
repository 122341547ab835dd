"""The HTTP application: routes, authentication, limits and error bodies."""

import asyncio
import logging
import time
import traceback
from collections.abc import AsyncGenerator, Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing
from functools import partial

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from areno.internal import EngineService, quoted_error
from areno_serve.errors import ApiError
from areno_serve.fields import Json
from areno_serve.http.callers import Authority, Caller
from areno_serve.http.chat import ChatCompletion
from areno_serve.http.completions import Completion
from areno_serve.http.exchange import Exchange
from areno_serve.http.messages import Messages, count_tokens, error_body
from areno_serve.http.metrics import Metrics
from areno_serve.http.model import Model
from areno_serve.http.origins import Origins
from areno_serve.http.responses import Response
from areno_serve.http.streams import EventStream, in_time

Route = Callable[[bytes, Caller], Exchange]
Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]

_ROUTES: dict[str, Route] = {
    "/v1/chat/completions": ChatCompletion,
    "/v1/completions": Completion,
    "/v1/responses": Response,
    "/v1/messages": Messages,
}
_UPLOAD_TIMEOUT_S = 30
_PREPARING_THREADS = 16  # so that a few slow schemas or long texts hold up nobody else
_log = logging.getLogger("areno.serve")


class Api:
    """`Api` holds the HTTP routes of one engine, and counts the sequences in flight."""

    def __init__(
        self, model: Model, authority: Authority, max_queue: int, origins: Origins | None = None
    ) -> None:
        self.draining = False
        self.models = [model]  # those that /v1/models lists
        self.why_a_key_fails = ""
        self.trouble: Callable[[], str | None] = lambda: None  # for /health, beyond the engine's
        self.in_flight = 0  # sequences
        self._requests = 0
        self._origins = origins or Origins()
        self._model, self._authority, self._max_queue = model, authority, max_queue
        self._metrics = Metrics(model.service)
        self._started = int(time.time())
        self._preparing = ThreadPoolExecutor(_PREPARING_THREADS, "prepare")

    def application(self, also_without_v1: bool = False) -> web.Application:
        application = web.Application(
            client_max_size=self._model.max_body_bytes, middlewares=[self._guard]
        )
        for v1 in ("/v1", "") if also_without_v1 else ("/v1",):
            for path, route in _ROUTES.items():
                application.router.add_post(path.replace("/v1", v1), partial(self._serve, route))
            application.router.add_post(f"{v1}/messages/count_tokens", self._count_tokens)
            application.router.add_get(f"{v1}/responses", _refuse_websocket)
            application.router.add_get(f"{v1}/models", self._models)
            application.router.add_get(f"{v1}/models/{{name:.+}}", self._models)
        application.router.add_get("/health", self._health)
        application.router.add_get("/metrics", self._show_metrics)
        application.on_response_prepare.append(self._add_cors_headers)
        application.on_cleanup.append(self._close)
        return application

    async def _add_cors_headers(self, request: web.Request, response: web.StreamResponse) -> None:
        response.headers.update(self._origins.cors_headers(request))

    async def _close(self, _: web.Application) -> None:
        for model in self.models:
            model.grammar_trials.close()

    @web.middleware
    async def _guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        status = 499
        try:
            try:
                self._origins.check(request)
                if request.method == "OPTIONS" and self._origins.cors_headers(request):
                    return web.Response(status=(status := 204))  # a browser's preflight has no key
                if request.path != "/health":
                    self._caller(request)
                response = await handler(request)
            except ConnectionError:
                return web.Response(status=status)
            except Exception as error:
                fault = _as_api_error(error, request)
                body = error_body(fault) if "/messages" in request.path else fault.body()
                response = web.json_response(body, status=fault.status, headers=fault.headers)
            status = response.status
            return response
        finally:
            self._metrics.requests.labels(
                request.path if request.path in _ROUTES else "other", status
            ).inc()

    def _caller(self, request: web.Request) -> Caller:
        if not (caller := self._authority(key_of(request))):
            raise wrong_key(self.why_a_key_fails)
        return caller

    async def _count_tokens(self, request: web.Request) -> web.Response:
        raw, caller = await read_body(request), self._caller(request)
        counted = self._preparing.submit(count_tokens, raw, caller)
        return web.json_response(await asyncio.wrap_future(counted))

    async def _serve(self, route: Route, request: web.Request) -> web.StreamResponse:
        caller = self._caller(request)
        async with caller.served():
            return await self._generate(route, request, caller)

    async def _generate(
        self, route: Route, request: web.Request, caller: Caller
    ) -> web.StreamResponse:
        if self.draining:
            raise ApiError("The server is shutting down.", status=503)
        if (request.content_length or 0) > request.client_max_size:
            raise web.HTTPRequestEntityTooLarge(
                request.client_max_size, request.content_length or 0
            )
        start, reserved = time.perf_counter(), self._reserve(1, 0)
        self._requests += 1
        try:
            raw, loop = await read_body(request), asyncio.get_running_loop()
            exchange = await loop.run_in_executor(self._preparing, route, raw, caller)
            if (wanted := len(exchange.generation.choices)) > self._max_queue:
                raise ApiError(f"This server takes {self._max_queue} choices at once.", "n")
            reserved += self._reserve(wanted, reserved)
            for choice in exchange.generation.choices:
                choice.reply_id = exchange.id
            async with aclosing(self._events(exchange, start)) as events:
                if exchange.body.stream:
                    as_api_error = partial(_as_api_error, request=request)
                    return await EventStream(request, exchange).send(events, as_api_error)
                async for _ in events:
                    pass
            response = web.json_response(exchange.whole())
            await response.prepare(request)
            await in_time(request, response.write_eof())
            return response
        finally:
            self.in_flight -= reserved
            self._requests -= 1

    def _reserve(self, wanted: int, held: int) -> int:
        """Raises a request's sequences from `held` to `wanted`, and returns the difference.

        A few large requests must not shut out the rest, so an equal share always has room.
        """
        count, requests = wanted - held, self._requests + (not held)
        if min(self.in_flight + count, wanted * requests) > self._max_queue:
            raise ApiError(
                "The queue is full. Try again soon.", code="rate_limit_exceeded", status=429
            )
        self.in_flight += count
        return count

    async def _events(self, exchange: Exchange, start: float) -> AsyncGenerator[Json, None]:
        metrics, waiting = self._metrics, True
        try:
            for event in await exchange.opening():
                yield event
            async with aclosing(exchange.deltas()) as deltas:
                async for delta in deltas:
                    if waiting:
                        metrics.first_token.observe(time.perf_counter() - start)
                        waiting = False
                    for event in exchange.events(delta):
                        yield event
            metrics.duration.observe(time.perf_counter() - start)
            for event in exchange.closing():
                yield event
        finally:
            counts = exchange.generation.token_counts()
            for kind, count in zip(("prompt", "cached", "generated"), counts, strict=False):
                metrics.tokens.labels(kind).inc(count)

    async def _models(self, request: web.Request) -> web.Response:
        card = {"object": "model", "created": self._started, "owned_by": "areno"}
        card["max_model_len"] = self._model.service.longest_sequence
        if name := request.match_info.get("name"):
            self._caller(request).of_model(name)  # it refuses a name that it does not serve
            return web.json_response({"id": name} | card)
        cards = [
            {"id": model.name} | card | ({"parent": self._model.name} if model.adapter else {})
            for model in self.models
        ]
        return web.json_response({"object": "list", "data": cards})

    async def _health(self, _: web.Request) -> web.Response:
        state = "draining" if self.draining else "failing" if self._model.service.fault else None
        state = state or self.trouble() or "ok"
        return web.json_response({"status": state}, status=200 if state == "ok" else 503)

    async def _show_metrics(self, _: web.Request) -> web.Response:
        text = generate_latest(self._metrics.registry)
        return web.Response(body=text, headers={"Content-Type": CONTENT_TYPE_LATEST})


def key_of(request: web.Request) -> str:
    """Returns the request's bearer token, or else the key as Anthropic's clients send it."""
    token = request.headers.get("Authorization", "").partition(" ")[2].strip()
    return token or request.headers.get("x-api-key", "")


def wrong_key(why: str = "") -> ApiError:
    return ApiError(f"Incorrect API key. {why}".strip(), code="invalid_api_key", status=401)


async def read_body(request: web.Request) -> bytes:
    try:
        return await asyncio.wait_for(request.read(), _UPLOAD_TIMEOUT_S)
    except TimeoutError as error:
        raise ApiError(
            f"The body took over {_UPLOAD_TIMEOUT_S} s to arrive.", status=408
        ) from error


async def _refuse_websocket(_: web.Request) -> web.Response:
    """Codex tries a WebSocket first. At this status alone, it turns to HTTP without retrying."""
    raise ApiError("This server has no WebSocket transport. Send a POST.", status=426)


def _as_api_error(error: Exception, request: web.Request) -> ApiError:
    if isinstance(error, web.HTTPRequestEntityTooLarge):
        return ApiError(
            f"The body is over {request.client_max_size >> 20} MiB (--max-body-mb).", status=413
        )
    if isinstance(error, web.HTTPException):
        return ApiError(f"{error.reason}: {request.method} {request.path}", status=error.status)
    if isinstance(error, web.RequestPayloadError):
        return ApiError("The body cannot be read. Check its Content-Encoding and its length.")
    fault = (
        error
        if isinstance(error, ApiError)
        else ApiError(f"The server failed: {type(error).__name__}", status=500)
    )
    if fault.status == 500 and not isinstance(error.__cause__, EngineService.Stopped):
        text = quoted_error("".join(traceback.format_exception(error)))
        _log.error("%s failed\n%s", quoted_error(request.path), text)
    return fault
