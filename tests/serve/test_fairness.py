"""No client can starve another, hold the server's memory, or end its process."""

import gc
import http.client
import json
import os
import signal
import socket
import threading
import time
import tracemalloc
import urllib.error
import urllib.request
from contextlib import ExitStack, contextmanager

import openai
import psutil
import pytest

from areno.engine.engine import Engine
from areno.engine.executor import Executor
from areno_serve.decoding import grammar_limits
from areno_serve.http import streams
from helpers import tiny
from helpers.marks import slow
from helpers.servers import HELLO, metrics, server_process, serving

SHORT = {
    "model": "m",
    "prompt": "hello there",
    "max_tokens": 12,
    "extra_body": {"ignore_eos": True},
}
ENDLESS = {"prompt": "x", "n": 128, "max_tokens": 30_000, "ignore_eos": True}


@pytest.fixture(scope="module")
def long_ckpt(tmp_path_factory):
    folder = tiny.save_bytes(tmp_path_factory.mktemp("long"))
    tiny.edit_json(folder / "config.json", max_position_embeddings=40_000)
    return folder


@pytest.fixture
def passes(monkeypatch):
    """Holds the count of the engine's passes, and for the short request how many it waited for."""
    counted, submit, step = {"all": 0}, Engine.submit, Engine.step

    def submitting(self, prompt, params, **options):
        request = submit(self, prompt, params, **options)
        if params.max_new_tokens == SHORT["max_tokens"]:
            counted.update(id=request, start=counted["all"])
        return request

    def stepping(self):
        counted["all"] += self.busy
        outputs = step(self)
        if any(output.result and output.request_id == counted.get("id") for output in outputs):
            counted["short"] = counted["all"] - counted["start"]
        return outputs

    monkeypatch.setattr(Engine, "submit", submitting)
    monkeypatch.setattr(Engine, "step", stepping)
    return counted


@contextmanager
def unread(client, body):
    """Sends a request, and reads nothing of its reply."""
    with socket.socket() as connection:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        connection.connect((client.base_url.host, client.base_url.port))
        content = json.dumps(body).encode()
        head = f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(content)}"
        connection.sendall(f"{head}\r\n\r\n".encode() + content)
        yield connection


def gauge(client, name):
    return metrics(str(client.base_url)[:-1])[(f"areno_{name}",)]


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


LONG = {"prompt": [20 + n % 199 for n in range(32_768)], "max_tokens": 1}


@pytest.mark.parametrize(
    "others",
    [[LONG], [LONG | {"echo": True, "logprobs": 1}], [ENDLESS], [ENDLESS | {"stream": True}] * 8],
    ids=["a long prompt", "a long prompt to score", "n=128", "eight streams"],
)
def test_a_short_request_takes_at_most_twice_its_own_passes(long_ckpt, passes, others):
    with serving(long_ckpt, max_queue=1024) as client, ExitStack() as stack:
        alone = client.completions.create(**SHORT, temperature=0).choices[0].text
        own, count = passes["short"], sum(body.get("n", 1) for body in others)
        for body in others:
            stack.enter_context(unread(client, body))
        wait_until(lambda: gauge(client, "sequences_running") == min(count, 16))
        assert client.completions.create(**SHORT, temperature=0).choices[0].text == alone
        assert own == 12 and passes["short"] <= 2 * own
        assert gauge(client, "sequences_running"), "The others had ended, so nothing was tested."


def test_a_newcomer_takes_the_next_seat_where_each_client_has_one(long_ckpt, passes):
    with serving(long_ckpt, max_queue=1024) as client, ExitStack() as stack:
        for _ in range(16):
            stack.enter_context(unread(client, ENDLESS | {"max_tokens": 200, "n": 32}))
        wait_until(lambda: gauge(client, "sequences_waiting") > 15 * 32 - 16)
        client.completions.create(**SHORT)
        assert passes["short"] <= 2 * 200 + 12


def test_streams_that_are_not_read_stop_growing_and_then_time_out(long_ckpt, passes, monkeypatch):
    def is_idle():
        before = passes["all"]
        time.sleep(0.5)
        return passes["all"] == before > 0

    with serving(long_ckpt, max_queue=1024) as client, ExitStack() as stack:
        for _ in range(8):
            stack.enter_context(unread(client, ENDLESS | {"stream": True}))
        wait_until(is_idle)
        assert gauge(client, "sequences_running") == gauge(client, "cache_pages_held") == 0
        assert passes["all"] * 16 < 8 * 4000  # of the 30 million tokens that were asked for
        tracemalloc.start()
        for _ in range(10):
            client.completions.create(**SHORT)
        gc.collect()
        grown, _ = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert passes["short"] == 12 and grown < 2 << 20

        monkeypatch.setattr(streams, "_SEND_TIMEOUT_S", 0.5)
        stack.enter_context(unread(client, ENDLESS | {"stream": True, "n": 8}))
        wait_until(
            lambda: (
                ("areno_requests_total", "/v1/completions", "499")
                in metrics(str(client.base_url)[:-1])
            )
        )


def test_a_slow_reader_gets_what_a_fast_one_does(long_ckpt, passes):
    body = {"prompt": "x", "n": 4, "max_tokens": 1500, "ignore_eos": True, "seed": 1}
    with serving(long_ckpt) as client:
        expected = [
            choice.text
            for choice in client.completions.create(model="m", prompt="", extra_body=body).choices
        ]
        with unread(client, body | {"stream": True}) as connection:
            wait_until(lambda: passes["all"] > 1600 and not gauge(client, "sequences_running"))
            assert passes["all"] < 2900
            (reply := http.client.HTTPResponse(connection)).begin()
            chunks = [
                json.loads(line[6:])["choices"][0] for line in reply if line[:7] == b"data: {"
            ]
    assert ["".join(c["text"] for c in chunks if c["index"] == n) for n in range(4)] == expected


def chain(length):
    links = {f"d{n}": {"$ref": f"#/$defs/d{n + 1}"} for n in range(length)}
    return {"$defs": links | {f"d{length}": {}}, "$ref": "#/$defs/d0"}


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "object", "required": [f"n{n}" for n in range(40_000)]},
        {"type": "object", "required": [f"n{n}" for n in range(20_000)]},
        {"enum": [f"value {n}" for n in range(100_000)]},
        chain(5000),
    ],
)
def test_a_huge_schema_is_refused_before_it_is_compiled(client, monkeypatch, schema):
    monkeypatch.setattr(grammar_limits.ProcessPool, "call", lambda *_: pytest.fail("compiled"))
    as_format = {"type": "json_schema", "json_schema": {"name": "s", "schema": schema}}
    with pytest.raises(openai.BadRequestError, match=r"over \d+"):
        client.chat.completions.create(model="m", messages=HELLO, response_format=as_format)


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "object", "required": [f"n{n}" for n in range(40_000)]},
        slow({"type": "array", "minItems": 10**9}),
        slow({"type": "string", "pattern": "(" * 30_000 + ")" * 30_000}),
        slow({"type": "string", "minLength": 10**9, "pattern": "((a{999}){999}){999}"}),
    ],
)
def test_a_schema_that_passes_the_limits_still_cannot_end_the_server(
    byte_ckpt, monkeypatch, schema
):
    for name in ("MAX_SCHEMA_BYTES", "MAX_REQUIRED_NAMES"):
        monkeypatch.setattr(grammar_limits, name, 1 << 30)
    options = {"model": "m", "messages": HELLO, "max_tokens": 4}
    with serving(byte_ckpt) as client:
        try:
            as_format = {"type": "json_schema", "json_schema": {"name": "s", "schema": schema}}
            client.chat.completions.create(**options, response_format=as_format)
        except openai.BadRequestError as error:
            assert "schema" in error.message
        reply = client.chat.completions.create(**options, response_format={"type": "json_object"})
        assert "{" in reply.choices[0].message.content or reply.choices[0].message.reasoning_content


def status(url, headers=None, method=None, body=None):
    request = urllib.request.Request(
        url, body and json.dumps(body).encode(), headers or {}, method=method
    )
    try:
        with urllib.request.urlopen(request) as reply:
            return reply.status, reply.headers
    except urllib.error.HTTPError as error:
        return error.code, error.headers


def test_health_fails_while_the_engine_does_and_recovers_with_no_request(byte_ckpt, monkeypatch):
    with serving(byte_ckpt) as client:
        health = str(client.base_url).replace("v1/", "health")
        with monkeypatch.context() as patch:
            patch.setattr(Executor, "run", lambda *_: 1 / 0)
            with pytest.raises(openai.InternalServerError):
                client.completions.create(**SHORT)
            assert status(health)[0] == 503
        wait_until(lambda: status(health)[0] == 200)

        released = threading.Event()
        monkeypatch.setattr("areno.engine.service._STUCK_AFTER_S", 0.2)
        monkeypatch.setattr(Executor, "run", lambda *_: released.wait(60) / 0)
        with unread(client, ENDLESS | {"n": 1}):
            wait_until(lambda: status(health)[0] == 503)
            released.set()


def test_a_keyless_server_refuses_foreign_origins_and_hosts(byte_ckpt):
    allowed = "--allow-origin", "https://app.example", "--allow-host", "proxy.example"
    with server_process("--model-path", byte_ckpt, *allowed) as server:
        body, url = {"prompt": "x", "max_tokens": 1}, f"{server.url}/completions"
        for headers, expected in [
            ({"Origin": "https://other.example"}, 403),
            ({"Origin": "null"}, 403),
            ({"Origin": "http://localhost.other.example"}, 403),
            ({"Host": "other.example:8000"}, 403),
            ({"Host": "localhost:8000", "Origin": "http://localhost:3000"}, 200),
            ({"Host": "[::1]:8000"}, 200),
            ({"Host": "0.0.0.0:8000"}, 200),
            ({"Host": "proxy.example:443"}, 200),
            ({"Origin": "https://app.example"}, 200),
        ]:
            assert status(url, headers | {"Content-Type": "text/plain"}, body=body)[0] == expected
            assert status(f"{server.url}/models", headers)[0] == expected
        code, headers = status(url, {"Origin": "https://app.example"}, "OPTIONS")
        assert (code, headers["Access-Control-Allow-Origin"]) == (204, "https://app.example")

        # The processes that try grammars end with the server.
        server.client.chat.completions.create(
            model="m", messages=HELLO, max_tokens=1, response_format={"type": "json_object"}
        )
        process = psutil.Process(server.process.pid)
        family = process.children(recursive=True)
        assert family and process.ppid() == os.getpid()
        process.send_signal(signal.SIGTERM)
        assert server.process.wait(30) == 0
    alive = psutil.wait_procs(family, timeout=5)[1]
    assert not [each for each in alive if each.status() != psutil.STATUS_ZOMBIE]
