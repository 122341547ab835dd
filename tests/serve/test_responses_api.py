"""The Responses API works through the official client and the Agents SDK."""

import asyncio

import openai
import pydantic
import pytest

import agents
from helpers.servers import (
    CALL,
    CITY,
    HELLO,
)


def test_a_response_is_the_same_whole_and_streamed(client, say):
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
