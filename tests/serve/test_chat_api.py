"""The API, through the official client. The server runs here, so replies can be scripted."""

import asyncio
import json
import threading
import urllib.error
import urllib.request
from contextlib import contextmanager

import jsonschema
import openai
import pydantic
import pytest
import torch

import agents
import tiny
from areno.engine.executor import Executor
from areno.internal import choose_parser, inference_driver, open_chat
from areno_serve.app import Api
from areno_serve.callers import one_key
from areno_serve.listener import HttpThread, bind
from areno_serve.model import Model
from areno_serve.settings import ServeConfig
from servers import client_for, metrics, script

HELLO = [{"role": "user", "content": "hello"}]
CITY = {
    "type": "object",
    "properties": {
        "city": {"enum": ["Oslo", "Rome"]},
        "days": {"type": "integer", "minimum": 0, "maximum": 9},
    },
    "required": ["city", "days"],
    "additionalProperties": False,
}
TOOLS = [
    {"type": "function", "function": {"name": name, "parameters": CITY}} for name in ("f", "a.g")
]
CALL = '<tool_call>\n{"name": "f", "arguments": {"city": "🌍", "days": 2}}\n</tool_call>'
CHAIN = {
    "$ref": "#/$defs/0",
    "$defs": {n: {"items": {"$ref": f"#/$defs/{(n + 1) % 3000}"}} for n in range(3000)},
}
TOKENIZER = tiny.byte_tokenizer()


@contextmanager
def serving(path, parser=None, key=None, max_queue=64, ranks=(), fetch=False, **options):
    sizes = dict(zip(("world_size", "tp_size"), ranks, strict=False))
    driver = inference_driver(str(path), "hf", max_running_prompts=16, **sizes)
    chat, done = open_chat(driver, ServeConfig(model_path=str(path), **options)), threading.Event()
    driver.start()
    service = driver.service
    model = Model("tiny", service, chat, choose_parser(chat.template, parser), fetch)
    thread = threading.Thread(target=service.run, args=(done.is_set, True))
    thread.start()
    try:
        with HttpThread(
            Api(model, one_key(key, model, 24), max_queue).application(), bind("127.0.0.1", 0)
        ) as listener:
            yield client_for(f"{listener.url}/v1")
    finally:
        done.set()
        thread.join()
        driver.close()


@pytest.fixture(scope="module")
def client(byte_ckpt):
    with serving(byte_ckpt) as client:
        yield client


@pytest.fixture
def say(monkeypatch):
    """Sets the next replies' texts, and gives the list that their prompts will be put in."""
    replies, prompts = [], []

    def reply_to(prompt):
        prompts.append(TOKENIZER.decode(prompt))
        return [*TOKENIZER.encode(replies.pop(0) if len(replies) > 1 else replies[0]), 0]

    script(monkeypatch, reply_to)
    return lambda *texts: replies.extend(texts) or prompts


def both_ways(client, messages=HELLO, **options):
    """The whole reply, checked to be the sum of the stream."""
    options = {"model": "any", "messages": messages, "seed": 1} | options
    whole = client.chat.completions.create(**options)
    chunks = list(
        client.chat.completions.create(
            **options, stream=True, stream_options={"include_usage": True}
        )
    )
    assert chunks[-1].usage.completion_tokens == whole.usage.completion_tokens
    for choice in whole.choices:
        own = [each for chunk in chunks for each in chunk.choices if each.index == choice.index]
        for key in ("content", "reasoning_content"):
            assert "".join(getattr(each.delta, key, "") or "" for each in own) == (
                getattr(choice.message, key, "") or ""
            )
        calls = [call for each in own for call in each.delta.tool_calls or ()]
        assert [(c.index, c.function.name, c.function.arguments) for c in calls] == [
            (index, c.function.name, c.function.arguments)
            for index, c in enumerate(choice.message.tool_calls or ())
        ]
        assert [each.finish_reason for each in own if each.finish_reason] == [choice.finish_reason]
        entries = [entry for each in own if each.logprobs for entry in each.logprobs.content]
        assert entries == (choice.logprobs.content if choice.logprobs else [])
    return whole


def test_greedy_text_and_logprobs_are_transformers(client, byte_ckpt):
    reply = both_ways(client, temperature=0, max_tokens=12, logprobs=True, top_logprobs=3)
    oracle = tiny.oracle(byte_ckpt)
    prompt = TOKENIZER.apply_chat_template(HELLO, add_generation_prompt=True)["input_ids"]
    tokens = tiny.oracle_greedy(oracle, prompt, 12)
    assert reply.choices[0].message.content == TOKENIZER.decode(tokens, skip_special_tokens=True)
    top = (
        oracle(torch.tensor([prompt + tokens]))
        .logits[0, len(prompt) - 1 : -1]
        .log_softmax(1)
        .topk(3)
    )
    ours = [
        [rival.logprob for rival in entry.top_logprobs]
        for entry in reply.choices[0].logprobs.content
    ]
    assert torch.allclose(torch.tensor(ours), top.values, atol=1e-4)
    again = client.chat.completions.create(model="m", messages=HELLO, max_completion_tokens=2).usage
    assert (again.prompt_tokens, again.completion_tokens) == (len(prompt), 2)
    assert again.prompt_tokens_details.cached_tokens == len(prompt) - 1


def test_a_seed_fixes_each_of_n_different_choices(client):
    def texts(seed):
        return [
            choice.message.content
            for choice in both_ways(client, n=3, seed=seed, top_p=0.9).choices
        ]

    assert texts(1) == texts(1) != texts(-1) and len(set(texts(1))) == 3


def test_penalties_and_bias_follow_openais_formula(client, byte_ckpt):
    oracle, tokens, bias = tiny.oracle(byte_ckpt), [9, 10, 11], {40: 9.0, 41: 8.0, 0: -100}
    for _ in range(16):
        logits = oracle(torch.tensor([tokens])).logits[0, -1].detach()
        counts = torch.bincount(torch.tensor(tokens[3:], dtype=torch.long), minlength=len(logits))
        logits[list(bias)] += torch.tensor(list(bias.values()))
        tokens.append(int((logits - 0.7 * counts - 1.5 * (counts > 0)).argmax()))
    reply = client.completions.create(
        model="m",
        prompt=tokens[:3],
        temperature=0,
        max_tokens=16,
        logit_bias=bias,
        frequency_penalty=0.7,
        presence_penalty=1.5,
    )
    assert reply.choices[0].text == TOKENIZER.decode(tokens[3:], skip_special_tokens=True)
    assert 2 < len(set(tokens[3:])) < 16


@pytest.mark.parametrize("limit", [0, 3])
def test_echo_scores_the_prompt(client, byte_ckpt, limit):
    # The client's types allow no null log-prob, which OpenAI's own first token has too.
    lenient = openai.OpenAI(base_url=client.base_url, api_key="none")
    options = {
        "model": "m",
        "prompt": ["héllo", "ab"],
        "echo": True,
        "logprobs": 1,
        "max_tokens": limit,
        "seed": 0,
    }
    first, second = lenient.completions.create(**options).choices
    expected = tiny.oracle_logprobs(tiny.oracle(byte_ckpt), TOKENIZER.encode("héllo")).tolist()
    assert first.logprobs.token_logprobs[:6] == [
        None,
        *(pytest.approx(e, abs=1e-4) for e in expected),
    ]
    assert (
        first.logprobs.text_offset[:6] == [0, 1, 2, 2, 3, 4]
        and len(second.logprobs.tokens) == 1 + limit
    )
    pieces = [
        c for chunk in lenient.completions.create(**options, stream=True) for c in chunk.choices
    ]
    assert "".join(piece.text for piece in pieces if piece.index == 0) == first.text
    assert first.text.startswith("héllo") and first.finish_reason == "length"


def test_a_stop_string_never_shows_and_characters_stay_whole(client, say):
    say("é🌍 ST STOP more")
    (choice,) = both_ways(client, stop=["STOP", "never"]).choices
    assert (choice.message.content, choice.finish_reason) == ("é🌍 ST ", "stop")


def test_a_stop_string_spares_reasoning_and_calls(client, say):
    say(f"<think>a\nb</think>{CALL}one\ntwo")
    message = both_ways(client, tools=TOOLS, stop="\n", max_tokens=200).choices[0].message
    assert (message.reasoning_content, len(message.tool_calls), message.content) == (
        "a\nb",
        1,
        "one",
    )


def test_roles_parts_and_template_options_reach_the_template(client, say):
    prompts = say("<think>kept</think>")
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    extra = {"chat_template_kwargs": {"enable_thinking": False}}
    reply = both_ways(
        client, [{"role": "developer", "content": parts}], extra_body=extra, user="me"
    )
    assert (
        prompts[0] == "<|im_start|>system\na\nb<|im_end|>\n<|im_start|>assistant\n<think></think>"
    )
    assert reply.choices[0].message.content == "<think>kept</think>"


def test_reasoning_and_parallel_calls_go_round(client, say):
    prompts = say(f"<think>\nHm.\n</think>\n\n{CALL}\n{CALL}")
    (choice,) = both_ways(client, tools=TOOLS, max_tokens=300).choices
    message = choice.message
    assert (message.reasoning_content, message.content, choice.finish_reason) == (
        "Hm.",
        None,
        "tool_calls",
    )
    assert [json.loads(call.function.arguments) for call in message.tool_calls] == [
        {"city": "🌍", "days": 2}
    ] * 2
    result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "sun"}
    (choice,) = both_ways(
        client, [*HELLO, message, result], tools=TOOLS, max_tokens=300, parallel_tool_calls=False
    ).choices
    assert f"{CALL}{CALL}<|im_end|>\n<|im_start|>tool\nsun" in prompts[-1]
    assert len(choice.message.tool_calls) == 1
    assert (
        not both_ways(client, tools=TOOLS, tool_choice="none", max_tokens=300)
        .choices[0]
        .message.tool_calls
    )


def test_p13_a_cut_call_is_never_a_finished_one(client, say):
    say(CALL)
    length = len(TOKENIZER.encode(CALL)) + 1
    for limit in range(1, length + 1):
        (choice,) = both_ways(client, tools=TOOLS, temperature=0, max_tokens=limit).choices
        assert choice.finish_reason == ("tool_calls" if limit == length else "length")
        assert bool(choice.message.tool_calls) == (limit >= length - 1)


def test_p14_held_back_text_keeps_its_logprobs(client, say):
    say(CALL)
    (choice,) = both_ways(client, tools=TOOLS, logprobs=True, top_logprobs=2, max_tokens=99).choices
    assert b"".join(bytes(entry.bytes) for entry in choice.logprobs.content).decode() == CALL


def test_p12_a_bad_call_and_its_history_are_no_error(client, say):
    say(bad := CALL.replace("2}", "2,"))
    past = {
        "role": "assistant",
        "tool_calls": [
            {"id": "1", "type": "function", "function": {"name": "f", "arguments": '{"x": 1,'}}
        ],
    }
    (choice,) = both_ways(client, [*HELLO, past], tools=TOOLS, max_tokens=99).choices
    assert (choice.message.content, choice.message.tool_calls, choice.finish_reason) == (
        bad,
        None,
        "stop",
    )


@pytest.mark.parametrize("parser", ["hermes", "llama"])
def test_a_random_model_makes_valid_calls_when_it_must(byte_ckpt, parser):
    with serving(byte_ckpt, parser, disable_thinking=True) as client:
        for asked, names in (("required", {"f", "a.g"}), (TOOLS[1], {"a.g"})):
            asked = (
                asked if asked == "required" else {"type": "function", "function": {"name": "a.g"}}
            )
            choices = both_ways(
                client, tools=TOOLS, tool_choice=asked, n=12, max_tokens=3000, temperature=2
            ).choices
            calls = [call.function for choice in choices for call in choice.message.tool_calls]
            assert {choice.finish_reason for choice in choices} == {"tool_calls"}
            assert {call.name for call in calls} == names
            for call in calls:
                jsonschema.validate(json.loads(call.arguments), CITY)


def test_a_strict_tool_is_enforced_once_a_call_begins(client):
    strict = [{"type": "function", "function": TOOLS[0]["function"] | {"strict": True}}]
    eager = {TOKENIZER.convert_tokens_to_ids("<tool_call>"): 50, 0: 20}
    (call,) = (
        both_ways(client, tools=strict, logit_bias=eager, max_tokens=99)
        .choices[0]
        .message.tool_calls
    )
    jsonschema.validate(json.loads(call.function.arguments), CITY)


def test_json_follows_any_reasoning(client):
    think = dict(zip(TOKENIZER.encode("<think></think>"), (50, 4), strict=True))
    schema = {"type": "json_schema", "json_schema": {"name": "c", "schema": CITY, "strict": True}}
    once = {"presence_penalty": 2, "frequency_penalty": 2, "max_tokens": 2000, "n": 3}
    for choice in both_ways(client, response_format=schema, logit_bias=think, **once).choices:
        assert choice.message.reasoning_content
        jsonschema.validate(json.loads(choice.message.content), CITY)
    brief = dict.fromkeys(TOKENIZER.encode('"}'), 6) | dict.fromkeys(think, -100)
    for choice in both_ways(
        client, response_format={"type": "json_object"}, logit_bias=brief, max_tokens=2000, n=4
    ).choices:
        assert isinstance(json.loads(choice.message.content), dict)


def test_responses_whole_and_streamed(client, say):
    prompts = say(f"<think>Hm.</think>Wait.{CALL}")
    options = {
        "model": "m",
        "input": "hello",
        "instructions": "Be brief.",
        "max_output_tokens": 200,
    }
    options["tools"] = [{"type": "function", "name": "f", "parameters": CITY, "strict": False}]
    whole = client.responses.create(**options)
    assert [item.type for item in whole.output] == ["reasoning", "message", "function_call"]
    assert (whole.output_text, whole.status) == ("Wait.", "completed")
    with client.responses.stream(**options) as stream:
        events = list(stream)
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert "".join(e.delta for e in events if e.type == "response.output_text.delta") == "Wait."
    assert events[-1].response.output[2].arguments == whole.output[2].arguments
    result = {"type": "function_call_output", "call_id": whole.output[2].call_id, "output": "sun"}
    cut = client.responses.create(
        **options | {"input": [*HELLO, *whole.output, result], "max_output_tokens": 2}
    )
    assert f"assistant\nWait.{CALL}<|im_end|>\n<|im_start|>tool\nsun" in prompts[-1]
    assert (cut.status, cut.incomplete_details.reason) == ("incomplete", "max_output_tokens")


def test_the_clients_own_parsing_gives_an_object(client):
    class Answer(pydantic.BaseModel):
        sure: bool

    extra = {"model": "m", "extra_body": {"chat_template_kwargs": {"enable_thinking": False}}}
    assert isinstance(
        client.responses.parse(input="?", text_format=Answer, **extra).output_parsed, Answer
    )
    reply = client.chat.completions.parse(messages=HELLO, response_format=Answer, **extra)
    assert isinstance(reply.choices[0].message.parsed, Answer)


@pytest.mark.parametrize("streamed", [False, True])
def test_the_agents_sdk_runs_a_tool(client, say, streamed):
    prompts = say(CALL, "Sunny.")

    @agents.function_tool
    def f(city: str, days: int) -> str:
        return f"sun over {city} for {days}"

    async def run():
        async with openai.AsyncOpenAI(base_url=client.base_url, api_key="none") as own:
            settings = agents.ModelSettings(max_tokens=99)
            agent = agents.Agent(
                "a", tools=[f], model=agents.OpenAIResponsesModel("m", own), model_settings=settings
            )
            if not streamed:
                return await agents.Runner.run(agent, "weather?")
            result = agents.Runner.run_streamed(agent, "weather?")
            assert [event async for event in result.stream_events()]
            return result

    assert asyncio.run(run()).final_output == "Sunny."
    assert "sun over 🌍 for 2" in prompts[-1]


def post(client, path, body, **headers):
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    with pytest.raises(urllib.error.HTTPError) as caught:
        urllib.request.urlopen(urllib.request.Request(f"{client.base_url}{path}", data, headers))
    return caught.value.code, json.load(caught.value)["error"]


@pytest.mark.parametrize(
    ("path", "fields", "param"),
    [
        ("chat/completions", {"messages": None}, "messages"),
        ("chat/completions", {"reasoning_effort": "low"}, "reasoning_effort"),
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
        ("responses", {"tools": [{"type": "web_search"}]}, "tools.0.type"),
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


def test_the_key_the_queue_and_a_template_without_tools(ckpt):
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
                client.completions.create(model="m", prompt="x")
            assert (
                metrics(str(client.base_url)[:-1])["areno_requests_total", "/v1/completions", "429"]
                == 1
            )
            released.set()
            with pytest.raises(openai.APIError, match="division"):
                list(stream)
        assert client.completions.create(model="m", prompt="x").usage.completion_tokens
