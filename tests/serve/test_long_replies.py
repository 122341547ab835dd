"""A reply with no limit may fill the context, and a stream that has to wait sends pings."""

import json
import threading
import time

import httpx
import openai
import pytest

from areno.engine.engine import Engine
from areno.engine.executor import Executor
from areno_serve.http import generation, streams
from areno_serve.settings import ServeConfig
from helpers import tiny
from helpers.servers import HELLO, anthropic_client, serving

DEFAULT = ServeConfig(model_path="any").default_max_tokens


def with_context(folder, tokens):
    tiny.edit_json(tiny.save_bytes(folder) / "config.json", max_position_embeddings=tokens)
    return folder


def text_stream(client, **options):
    """The client's own type for these chunks requires a finish reason, so it cannot be strict."""
    lenient = openai.OpenAI(base_url=client.base_url, api_key="none")
    return (chunk.choices[0].text for chunk in lenient.completions.create(**options, stream=True))


def test_a_reply_with_no_limit_runs_to_the_end_of_the_context(tmp_path):
    with serving(with_context(tmp_path, 1200), default_max_tokens=DEFAULT) as client:
        reply = client.responses.create(model="m", input="hi", extra_body={"ignore_eos": True})
    assert reply.usage.output_tokens > 1024 and reply.usage.total_tokens == 1200
    assert (reply.status, reply.usage.input_tokens_details.cached_tokens) == ("incomplete", 0)


def test_a_reply_with_no_limit_claims_little_and_gives_way(tmp_path, monkeypatch):
    ended, step = [], Engine.step

    def stepping(self):
        if 2 not in ended and not self.load().waiting:
            time.sleep(0.05)  # so that the long reply is still running when the short one comes
        outputs = step(self)
        ended.extend(len(output.result.resp_tokens) for output in outputs if output.result)
        return outputs

    monkeypatch.setattr(generation, "_STRETCH", 16)
    body = {"ignore_eos": True, "frequency_penalty": 0.5}
    options = {"model": "m", "prompt": "x", "temperature": 0, "extra_body": body}
    with serving(with_context(tmp_path, 400), default_max_tokens=None, seats=1) as client:
        in_one_go = client.completions.create(**options, max_tokens=399).choices[0].text
        monkeypatch.setattr(Engine, "step", stepping)
        chunks = text_stream(client, **options)
        first = next(chunks)
        client.completions.create(**options, max_tokens=2)
        assert "".join([first, *chunks]) == in_one_go
    assert max(ended) == 16 and 2 in ended[:-1]


@pytest.fixture
def resume(monkeypatch):
    """Holds up the model, until the function that this gives is called."""
    released, run = threading.Event(), Executor.run
    monkeypatch.setattr(streams, "_PING_INTERVAL_S", 0.02)
    monkeypatch.setattr(Executor, "run", lambda *arguments: released.wait(20) and run(*arguments))
    yield released.set
    released.set()


def test_a_waiting_response_repeats_that_it_is_in_progress(client, say, resume):
    say("ok")
    with client.responses.stream(model="m", input="hi") as stream:
        events = [next(stream) for _ in range(5)]
        resume()
        events += stream
    assert {event.type for event in events[1:5]} == {"response.in_progress"}
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert events[-1].response.output_text == "ok"


def test_waiting_completions_send_empty_chunks(client, say, resume):
    say("ok")
    chat = client.chat.completions.create(model="m", messages=HELLO, stream=True)
    plain = text_stream(client, model="m", prompt="hi")
    assert [next(chat).choices[0].delta.content for _ in range(4)] == [""] * 4
    assert [next(plain) for _ in range(3)] == [""] * 3
    resume()
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chat) == "ok"
    assert "".join(plain) == "ok"


def test_a_waiting_message_sends_anthropics_ping(client, say, resume):
    say("ok")
    body, url = {"model": "m", "messages": HELLO, "max_tokens": 9}, f"{client.base_url}messages"
    with (
        anthropic_client(client).messages.stream(**body) as stream,
        httpx.stream("POST", url, json=body | {"stream": True}, trust_env=False) as reply,
    ):
        data = (json.loads(line[6:]) for line in reply.iter_lines() if line.startswith("data:"))
        assert [next(data)["type"] for _ in range(3)] == ["message_start", "ping", "ping"]
        resume()
        assert stream.get_final_text() == "ok"


@pytest.mark.parametrize(
    ("thinking", "reply", "blocks"),
    [("adaptive", "<think>hm</think>ok", ["thinking", "text"]), ("disabled", "ok", ["text"])],
)
def test_a_message_that_waits_long_sends_empty_deltas(client, say, resume, thinking, reply, blocks):
    say(reply)
    options = {"model": "m", "messages": HELLO, "max_tokens": 9, "thinking": {"type": thinking}}
    with anthropic_client(client).messages.stream(**options) as stream:
        deltas = (event.delta for event in stream if event.type == "content_block_delta")
        assert [getattr(next(deltas), blocks[0]) for _ in range(2)] == ["", ""]
        resume()
        content = stream.get_final_message().content
    assert [block.type for block in content] == blocks and content[-1].text == "ok"
