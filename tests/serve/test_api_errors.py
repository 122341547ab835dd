"""The server refuses bad requests by name, and outlives a fault."""

import json
import threading
import urllib.error
import urllib.request

import openai
import pytest

from areno.engine.executor import Executor
from helpers.servers import CITY, HELLO, TOOLS, metrics, serving

CHAIN = {
    "$ref": "#/$defs/0",
    "$defs": {n: {"items": {"$ref": f"#/$defs/{(n + 1) % 3000}"}} for n in range(3000)},
}


def post(client, path, body, **headers):
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    with pytest.raises(urllib.error.HTTPError) as caught:
        urllib.request.urlopen(urllib.request.Request(f"{client.base_url}{path}", data, headers))
    return caught.value.code, json.load(caught.value)["error"]


@pytest.mark.parametrize(
    ("path", "fields", "param"),
    [
        ("chat/completions", {"messages": None}, "messages"),
        ("chat/completions", {"web_search_options": {}}, "web_search_options"),
        ("chat/completions", {"functions": [{"name": "f"}]}, "functions"),
        ("chat/completions", {"n": 129}, "n"),
        ("chat/completions", {"n": 65}, "n"),
        ("chat/completions", {"temperature": -1}, "temperature"),
        ("chat/completions", {"top_logprobs": 2}, "top_logprobs"),
        ("chat/completions", {"logit_bias": {"999": 1}}, "logit_bias"),
        ("chat/completions", {"tool_choice": "required"}, "tool_choice"),
        (
            "chat/completions",
            {"messages": [{"role": "user", "content": [{"type": "input_audio"}]}]},
            "messages.0.content",
        ),
        ("chat/completions", {"messages": [{"role": "user", "content": "x" * 9000}]}, "messages"),
        (
            "chat/completions",
            {"chat_template_kwargs": {"chat_template": "x"}},
            "chat_template_kwargs.chat_template",
        ),
        (
            "chat/completions",
            {"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "x"}}}},
            "response_format",
        ),
        ("chat/completions", {"messages": [{"role": "user", "contnet": "x"}]}, "messages.0"),
        (
            "chat/completions",
            {"response_format": {"json_schema": {"schema": CITY}}},
            "response_format",
        ),
        (
            "chat/completions",
            {"response_format": {"type": "json_schema", "json_schema": {"schema": CHAIN}}},
            "response_format",
        ),
        ("completions", {"prompt": "x" * 2000, "echo": True, "logprobs": 20, "n": 9}, "echo"),
        ("completions", {"prompt": ""}, "prompt"),
        ("completions", {"prompt": [1, 272]}, "prompt"),
        ("completions", {"suffix": "x"}, "suffix"),
        ("responses", {"previous_response_id": "resp_1"}, "previous_response_id"),
        ("responses", {"tools": [{"type": "file_search"}]}, "tools.0.type"),
    ],
)
def test_what_cannot_be_done_is_refused_by_name(client, path, fields, param):
    base = {
        "chat/completions": {"messages": HELLO},
        "completions": {"prompt": "x"},
        "responses": {"input": "x"},
    }
    status, error = post(client, path, base[path] | fields)
    assert (status, error["param"], error["type"]) == (400, param, "invalid_request_error")


@pytest.mark.parametrize(
    ("body", "status"),
    [
        (b"{", 400),
        (b"[]", 400),
        (b"\xff", 400),
        (b'{"prompt": "\\ud83d"}', 400),
        (b'{"prompt":' + b"[" * 10**5, 400),
        (b" " * (9 << 20), 413),
    ],
    ids=range(6),
)
def test_a_bad_body_gets_an_error_body(client, body, status):
    assert post(client, "completions", body)[0] == status


def test_a_missing_key_and_tools_that_the_template_cannot_show_are_refused(ckpt):
    with serving(ckpt, key="secret", max_queue=2) as client:
        with pytest.raises(openai.AuthenticationError):
            client.models.list()
        assert urllib.request.urlopen(str(client.base_url).replace("v1/", "health")).status == 200
        client = client.with_options(api_key="secret")
        assert [model.id for model in client.models.list()] == [client.models.retrieve("tiny").id]
        with pytest.raises(openai.BadRequestError, match="cannot show tools"):
            client.chat.completions.create(model="m", messages=HELLO, tools=TOOLS)


def test_http_answers_while_the_model_is_busy_and_a_fault_costs_only_its_batch(
    byte_ckpt, monkeypatch
):
    released = threading.Event()
    with serving(byte_ckpt, max_queue=2) as client:
        with monkeypatch.context() as patch:
            patch.setattr(Executor, "run", lambda *_: released.wait(30) / 0)
            stream = client.completions.create(model="m", prompt="x", n=2, stream=True)
            with pytest.raises(openai.RateLimitError):
                client.completions.create(model="m", prompt="x", n=2)
            assert (
                metrics(str(client.base_url)[:-1])["areno_requests_total", "/v1/completions", "429"]
                == 1
            )
            released.set()
            with pytest.raises(openai.APIError, match=r"failed: ZeroDivisionError$"):
                list(stream)
        assert client.completions.create(model="m", prompt="x").usage.completion_tokens
