"""The same agent on LangGraph (`pip install langgraph langchain-openai`)."""

import os

from langchain_openai import ChatOpenAI
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition
from tool import calculator, score

os.environ["LANGSMITH_TRACING"] = "false"


def run_episode(example, client):
    model = ChatOpenAI(base_url=str(client.base_url), api_key=client.api_key, temperature=0)
    model = model.bind_tools([calculator])
    graph = StateGraph(MessagesState)
    graph.add_node("model", lambda state: {"messages": [model.invoke(state["messages"])]})
    graph.add_node("tools", ToolNode([calculator]))
    graph.add_edge(START, "model").add_edge("tools", "model")
    graph.add_conditional_edges("model", tools_condition)
    state = graph.compile().invoke({"messages": [("user", example["prompt"])]})
    return score(state["messages"][-1].content, example["answer"])
