"""The same agent on the OpenAI Agents SDK (`pip install openai-agents`)."""

from tool import calculator, score

from agents import Agent, OpenAIResponsesModel, Runner, function_tool, set_tracing_disabled

set_tracing_disabled(True)
tools = [function_tool(calculator)]


async def run_episode(example, client):
    agent = Agent("Calculator", tools=tools, model=OpenAIResponsesModel("any", client))
    result = await Runner.run(agent, example["prompt"])
    return score(result.final_output, example["answer"])
