"""These helpers hold small agents' source, and script the replies that an episode gets."""

from helpers import tiny
from helpers.servers import script

TOKENIZER = tiny.byte_tokenizer()
CALL = '<tool_call>\n{"name": "f", "arguments": {"x": 1}}\n</tool_call>'
HEAD = """
import asyncio, json, os, random, subprocess, time, zlib
import openai
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": {"type": "object",
    "properties": {"x": {"enum": [1, 2]}}, "required": ["x"], "additionalProperties": False}}}]
def user(text): return {"role": "user", "content": text}
def ask(client, messages, **options):
    return client.chat.completions.create(model="gpt-4o", messages=messages, **options)
def noise(value): return zlib.crc32(repr(value).encode()) % 100 / 100
"""
CHAT = """
def run_episode(example, client):
    messages = [user(example["prompt"])]
    for _ in range(3):
        text = ask(client, messages, temperature=0).choices[0].message.content
        messages += [{"role": "assistant", "content": text}, user("more")]
    return noise(messages)
"""
TOOL_LOOP = """
def run_episode(example, client):
    messages = [user("q")]
    while (message := ask(client, messages, tools=TOOLS).choices[0].message).tool_calls:
        messages += [message, {"role": "tool", "tool_call_id": "1", "content": "r"}]
    return random.random()
"""


def replies(monkeypatch, *texts):
    """An episode's replies in turn. They are spelt a character at a time: "a", "b" and not "ab"."""

    def spelt(text):
        pieces = [p for chunk in text.split("a") for p in (chunk, "a")][:-1]
        return [token for piece in pieces for token in TOKENIZER.encode(piece)]

    script(
        monkeypatch,
        lambda prompt: [*spelt(texts[TOKENIZER.decode(prompt).count(">assistant") - 1]), 0],
    )


def trained_text(row):
    return TOKENIZER.decode([row.tokens[index] for index in row.trained_indices()])
