"""A program for each client library, as its users write one. The environment has the address."""

import asyncio
import json
import sys
from pathlib import Path


def read_word() -> str:
    """Reads the word."""
    return Path("word.txt").read_text()


def with_agents_sdk(task):
    from agents import Agent, Runner, function_tool

    return Runner.run_sync(Agent("reader", tools=[function_tool(read_word)]), task).final_output


def with_langchain(task, api):
    from langchain.agents import create_agent
    from langchain.chat_models import init_chat_model

    if api == "anthropic":
        model = init_chat_model("anthropic:any", streaming=True)
    else:
        model = init_chat_model("openai:any", streaming=True, use_responses_api=api == "responses")
    state = asyncio.run(create_agent(model, [read_word]).ainvoke({"messages": [task]}))
    return state["messages"][-1].text


def with_litellm(task, provider):
    import litellm

    function = {"name": "read_word", "parameters": {"type": "object", "properties": {}}}
    options = {"model": f"{provider}/any", "tools": [{"type": "function", "function": function}]}
    messages = [{"role": "user", "content": task}]
    while True:
        chunks = list(litellm.completion(messages=messages, stream=True, **options))
        reply = litellm.stream_chunk_builder(chunks).choices[0].message
        if not reply.tool_calls:
            return reply.content
        (call,) = reply.tool_calls
        result = read_word(**json.loads(call.function.arguments))
        messages += [reply, {"role": "tool", "tool_call_id": call.id, "content": result}]


if __name__ == "__main__":
    library, *variant = sys.argv[1].split("-")
    run = {"agents": with_agents_sdk, "langchain": with_langchain, "litellm": with_litellm}[library]
    print(run(sys.argv[2], *variant))
