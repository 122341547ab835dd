"""Each size that a client controls has a limit, and no reply or log quotes a key."""

import json
import socket
from functools import partial

import httpx
import openai
import pytest

from areno.engine.executor import Executor
from areno.plugin import Chat, SamplingParams
from areno_serve.agents.episode import Episode
from areno_serve.errors import ApiError
from areno_serve.http.completions import CompletionBody
from areno_serve.http.messages import MessagesBody
from areno_serve.online import sessions
from areno_serve.online.sessions import RewardBody, StartBody
from helpers import servers
from helpers.servers import HELLO, serving

CHAT = "chat/completions"
KEY = "sk-planted-0123456789abcdef"
PARTS = [{"role": "user", "content": [{"type": "text", "text": ""}] * 16385}]


def post(client, path, **body):
    return httpx.post(f"{client.base_url}{path}", json=body, trust_env=False, timeout=60)


def named(count, **more):
    return [{"name": f"f{number}", **more} for number in range(count)]


@pytest.mark.parametrize(
    ("path", "fields", "words"),
    [
        (CHAT, {"messages": HELLO * 4097}, "4096"),
        ("messages", {"messages": HELLO * 4097}, "4096"),
        ("messages/count_tokens", {"messages": HELLO * 4097}, "4096"),
        ("responses", {"messages": None, "input": HELLO * 4097}, "'input"),
        (CHAT, {"messages": PARTS}, "16384"),
        (CHAT, {"tools": [{"function": each} for each in named(513)]}, "512"),
        ("messages", {"tools": named(513, input_schema={})}, "512"),
        (CHAT, {"tools": [{"function": {"name": "f" * 257}}]}, "256"),
        (CHAT, {"model": "m" * 257}, "256"),
        (CHAT, {"top_k": 10**30}, "top_k"),
        (CHAT, {"logit_bias": dict.fromkeys(range(4097), 1)}, "4096"),
        (CHAT, {"chat_template_kwargs": dict.fromkeys(range(65), 1)}, "64"),
        (CHAT, dict.fromkeys(map(str, range(129)), 1), "128 fields"),
    ],
    ids=range(13),
)
def test_a_size_past_its_limit_is_refused(client, path, fields, words):
    reply = post(client, path, **{"messages": HELLO, "max_tokens": None} | fields)
    assert reply.status_code == 400 and words in reply.text and "context" not in reply.text


@pytest.mark.parametrize(
    ("kind", "body"),
    [
        (StartBody, {"task_id": "t" * 257}),
        (StartBody, {"task_id": 10**64}),
        (StartBody, {"row": {"answer": "a" * (1 << 20)}}),
        (StartBody, {"row": {"answer": float("nan")}}),
        (StartBody, {"row": {"answer": json.loads("[" * 70 + "]" * 70)}}),
        (RewardBody, {"reward": 1, "interaction_id": "i" * 257}),
        (RewardBody, {"reward": float("nan")}),
    ],
    ids=range(7),
)
def test_a_sessions_fields_have_limits(kind, body):
    with pytest.raises(ApiError) as caught:
        kind.read(json.dumps(body).encode())
    assert caught.value.status == 400


@pytest.mark.parametrize(
    ("kind", "body"),
    [
        (CompletionBody, {"prompt": [None] * 9000}),
        (CompletionBody, {"prompt": [[None] * 99] * 99}),
        (MessagesBody, {"messages": HELLO, "system": [1] * 9000}),
    ],
    ids=range(3),
)
def test_a_long_list_of_wrong_entries_costs_a_few_errors(kind, body):
    with pytest.raises(ApiError) as caught:
        kind.read(json.dumps(body).encode())
    assert caught.value.__cause__.error_count() < 9


def test_a_session_has_a_limit_on_its_turns_and_its_text(byte_ckpt, monkeypatch):
    def authority(_, model, __):
        params = SamplingParams(max_new_tokens=1)
        callers = {
            key: sessions.Session(model, Episode(params, 2), StartBody(), print, int)
            for key in ("talks", "hoards")
        }
        return callers.get

    monkeypatch.setattr(servers, "one_key", authority)
    monkeypatch.setattr(sessions, "MAX_SESSION_BYTES", 500)
    with serving(byte_ckpt) as client:
        for key, text, answered, words in (
            ("talks", "a", 2, "2 turns"),
            ("hoards", "a" * 600, 1, "End it"),
        ):
            ask = partial(
                client.with_options(api_key=key).completions.create, model="m", prompt=text
            )
            for _ in range(answered):
                ask()
            with pytest.raises(openai.BadRequestError, match=words):
                ask()


def test_neither_a_fault_nor_a_malformed_request_shows_a_key(byte_ckpt, monkeypatch, caplog):
    def fails(*_):
        raise RuntimeError(f"refused {KEY}")

    with serving(byte_ckpt) as client:
        monkeypatch.setattr(Executor, "run", fails)
        replies = [post(client, CHAT, messages=HELLO, stream=each).text for each in (False, True)]
        monkeypatch.setattr(Chat, "check_nesting", fails)
        replies.append(post(client, CHAT, messages=HELLO).text)
        with socket.create_connection((client.base_url.host, client.base_url.port)) as connection:
            connection.sendall(f"GET /health HTTP/1.1\r\nAuthorization : {KEY}\r\n\r\n".encode())
            assert b" 400 " in connection.recv(99)
    assert all("RuntimeError" in text and "refused" not in text for text in replies)
    assert "refused <hidden>" in caplog.text and KEY not in caplog.text
    assert "Error handling request" in caplog.text
