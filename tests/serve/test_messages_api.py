"""Anthropic's own client gets replies that fit its types, and its agents train exactly."""

import anthropic
import pytest

from helpers.commands import lines
from helpers.servers import CALL, CITY, HELLO, TOKENIZER, anthropic_client, serving

TOOLS = [{"name": "f", "description": "Books a trip.", "input_schema": CITY}]


def both_ways(client, messages=HELLO, **options):
    """Returns the whole reply's blocks, once the stream has been seen to add up to them."""
    options = {"model": "any", "max_tokens": 200, "messages": messages} | options
    whole = anthropic_client(client).messages.create(**options)
    with anthropic_client(client).messages.stream(**options) as stream:
        streamed = stream.get_final_message()

    def gist(message):
        keys = {"type", "text", "thinking", "name", "input"}
        blocks = [block.model_dump(include=keys) for block in message.content]
        return blocks, message.stop_reason, message.stop_sequence, message.usage.output_tokens

    assert gist(whole) == gist(streamed)
    return whole, gist(whole)[0]


def test_thinking_text_and_a_call_come_back_as_blocks_and_go_in_again(client, say):
    prompts = say(f"<think>\nhm\n</think>\n\nSure.{CALL}")
    whole, blocks = both_ways(
        client, tools=TOOLS, thinking={"type": "enabled", "budget_tokens": 99}
    )
    assert whole.stop_reason == "tool_use" and blocks == [
        {"type": "thinking", "thinking": "hm"},
        {"type": "text", "text": "Sure."},
        {"type": "tool_use", "name": "f", "input": {"city": "🌍", "days": 2}},
    ]
    result = {"type": "tool_result", "tool_use_id": whole.content[2].id, "content": "booked"}
    history = [
        *HELLO,
        {"role": "assistant", "content": whole.content},
        {"role": "user", "content": [result]},
    ]
    both_ways(client, history, tools=TOOLS)
    assert all(text in prompts[-1] for text in ("Books a trip.", "Sure.", '"days": 2', "booked"))


@pytest.mark.parametrize(
    ("options", "text", "reason", "stop"),
    [
        ({}, "one two", "end_turn", None),
        ({"max_tokens": 2}, "on", "max_tokens", None),
        ({"stop_sequences": ["wo", " t"]}, "one", "stop_sequence", " t"),
    ],
)
def test_a_reply_says_why_it_ended(client, say, options, text, reason, stop):
    say("one two")
    whole, _ = both_ways(client, **options)
    assert (whole.content[0].text, whole.stop_reason, whole.stop_sequence) == (text, reason, stop)


def test_the_count_is_the_prompts_and_a_billing_line_changes_no_prompt(client, say):
    prompts = say("ok")
    for number in range(2):
        system = [
            {"type": "text", "text": text}
            for text in (f"x-anthropic-billing-header: {number}", "Be brief.")
        ]
        whole, _ = both_ways(client, system=system)
    count = anthropic_client(client).messages.count_tokens(
        model="any", messages=HELLO, system="Be brief."
    )
    assert len({*prompts}) == 1 and "Be brief." in prompts[0]
    assert count.input_tokens == len(TOKENIZER.encode(prompts[0]))
    assert count.input_tokens == whole.usage.input_tokens + whole.usage.cache_read_input_tokens


def test_a_last_assistant_message_is_continued_and_a_named_tool_is_enforced(client):
    whole, _ = both_ways(
        client, tools=TOOLS, tool_choice={"type": "tool", "name": "f"}, extra_body={"seed": 1}
    )
    assert whole.content[-1].input["city"] in ("Oslo", "Rome")
    begun = [*HELLO, {"role": "assistant", "content": "Well"}]
    counts = [
        anthropic_client(client).messages.count_tokens(model="m", messages=m)
        for m in (HELLO, begun)
    ]
    assert counts[1].input_tokens - counts[0].input_tokens == len("Well")


def test_errors_have_anthropics_form(byte_ckpt):
    with serving(byte_ckpt, key="secret") as client:
        for key, options, kind in (
            ("wrong", {}, "authentication_error"),
            (
                "secret",
                {"tools": [{"type": "bash_20250124", "name": "bash"}]},
                "invalid_request_error",
            ),
        ):
            with pytest.raises(anthropic.APIStatusError) as raised:
                anthropic_client(client, key).messages.create(
                    model="m", max_tokens=1, messages=HELLO, **options
                )
            assert (raised.value.body["type"], raised.value.body["error"]["type"]) == (
                "error",
                kind,
            )


def test_an_agent_on_anthropics_client_trains_in_one_context_with_no_gap(train_agent):
    agent = f"""
import anthropic, random
TOOLS = {TOOLS!r}
def run_episode(example, client):
    url = str(client.base_url).removesuffix("/v1/")
    create = anthropic.Anthropic(base_url=url, api_key=client.api_key).messages.create
    messages = [user("Book a trip.")]
    for choice in ("any", "auto"):
        system = f"x-anthropic-billing-header: {{random.random()}}\\nBe brief."
        one = {{"type": choice, "disable_parallel_tool_use": True}}
        how = dict(tools=TOOLS, tool_choice=one, max_tokens=99 if choice == "any" else 5)
        reply = create(model="m", system=system, messages=messages, **how)
        call = getattr(reply.content[-1], "id", "")
        result = {{"type": "tool_result", "tool_use_id": call, "content": "done"}}
        messages += [{{"role": "assistant", "content": reply.content}}, user([result])]
    return random.random()
"""
    train_agent(agent, "--max-new-tokens 99")
    assert lines("out/metrics.jsonl")[0]["train/logprob_gap_max"] == 0.0
    # This template drops reasoning, so a history that has some must fork.
    samples = [
        s for s in lines("out/samples.jsonl") if not s["messages"][2].get("reasoning_content")
    ]
    assert samples
    for sample in samples:
        assert (
            " ".join(m["role"] for m in sample["messages"])
            == "system user assistant tool assistant"
        )
        assert len(sample["contexts"]) == 1
