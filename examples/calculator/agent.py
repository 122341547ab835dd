"""A tool loop on the plain `openai` client."""

import json

from tool import TOOLS, calculator, score


async def run_episode(example, client):
    messages = [{"role": "user", "content": example["prompt"]}]
    while True:
        reply = await client.chat.completions.create(model="any", messages=messages, tools=TOOLS)
        messages.append(message := reply.choices[0].message)
        if not message.tool_calls:
            return score(message.content, example["answer"])
        for call in message.tool_calls:
            result = calculator(json.loads(call.function.arguments).get("expression"))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
