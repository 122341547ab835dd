"""The server parses tool calls, and constrains calls and JSON to their schemas."""

import json

import jsonschema
import pytest

from helpers import templates, tiny
from helpers.servers import CALL, CITY, HELLO, TOKENIZER, TOOLS, both_ways, serving


def test_a_stop_string_spares_reasoning_and_calls(client, say):
    say(f"<think>a\nb</think>{CALL}one\ntwo")
    message = both_ways(client, tools=TOOLS, stop="\n", max_tokens=200).choices[0].message
    assert (message.reasoning_content, len(message.tool_calls), message.content) == (
        "a\nb",
        1,
        "one",
    )


def test_reasoning_and_parallel_calls_survive_a_round_trip(client, say):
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


def test_a_cut_call_is_never_a_finished_one(client, say):
    say(CALL)
    length = len(TOKENIZER.encode(CALL)) + 1
    for limit in range(1, length + 1):
        (choice,) = both_ways(client, tools=TOOLS, temperature=0, max_tokens=limit).choices
        assert choice.finish_reason == ("tool_calls" if limit == length else "length")
        assert bool(choice.message.tool_calls) == (limit >= length - 1)


def test_held_back_text_keeps_its_logprobs(client, say):
    say(CALL)
    (choice,) = both_ways(client, tools=TOOLS, logprobs=True, top_logprobs=2, max_tokens=99).choices
    assert b"".join(bytes(entry.bytes) for entry in choice.logprobs.content).decode() == CALL


def test_a_bad_call_and_its_history_are_no_error(client, say):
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


@pytest.mark.parametrize(
    "parser",
    ["hermes", "llama", "mistral", "mistral_list", "deepseek_v3", "deepseek_v31", "gpt_oss"],
)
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


@pytest.mark.parametrize("opening", ["<|channel|>", "<|start|>"])
def test_no_channel_of_gpt_oss_escapes_a_schema(tmp_path, opening):
    words = templates.tokenizer_for("gptoss", eos="<|return|>")
    words.save_pretrained(
        folder := tiny.save(
            tmp_path,
            "qwen3",
            vocab_size=len(words),
            eos_token_id=words.eos_token_id,
            max_position_embeddings=4096,
        )
    )
    bias = dict(
        zip(words.convert_tokens_to_ids([opening, "<|end|>", '"', "}"]), (8, 6, 6, 6), strict=True)
    )
    schema = {"type": "json_schema", "json_schema": {"name": "c", "schema": CITY, "strict": True}}
    with serving(folder) as client:
        reply = both_ways(client, response_format=schema, logit_bias=bias, n=4, max_tokens=900)
    for choice in reply.choices:
        assert choice.finish_reason == "stop"
        jsonschema.validate(json.loads(choice.message.content), CITY)
