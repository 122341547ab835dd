"""The `areno` command, with a model that follows the plans of `real_clients`.

`STALL_S` in the environment holds up the first reply, as a long prefill would.
"""

import json
import os
import re
import sys
import time

import pytest
import transformers

from areno.cli.main import main
from areno_serve.http import streams
from helpers import servers, tiny
from helpers.real_clients import CLIENTS

_CONTEXT = 65_536
# It shows the reasoning of every turn, so an episode forks if a client does not send that back.
TEMPLATE = tiny.TOOL_TEMPLATE.replace(
    "{{ m.content.split('</think>')[-1] }}",
    "{% if m.role == 'assistant' %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{{ m.content }}",
)


def save_model(folder, tokenizer_name):
    """Saves a tiny model with a real vocabulary. In bytes, these clients' prompts are too long."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(tokenizer_name, chat_template=TEMPLATE)
    tokenizer.model_max_length = _CONTEXT
    tokenizer.add_tokens(tiny.BYTE_MARKERS)
    sizes = {"num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1}
    sizes |= {"vocab_size": len(tokenizer), "max_position_embeddings": _CONTEXT}
    tiny.save(folder, "qwen3", eos_token_id=tokenizer.eos_token_id, **sizes)
    tokenizer.save_pretrained(folder)
    return folder


def reply_to(prompt):
    if not (plan := re.search(r"Follow the plan ([\w-]+)\.", prompt)):
        return "No plan."  # a sub-agent's chat
    calls = CLIENTS[plan[1]][1][prompt.count("<|im_start|>assistant") - 1 :]
    thought = "" if prompt.endswith("</think>") else f"<think>{len(calls)} calls to go.</think>"
    if calls:
        call = json.dumps({"name": calls[0][0], "arguments": calls[0][1]})
        return f"{thought}<tool_call>\n{call}\n</tool_call>"
    word = re.search(r"The word is (\w+)\.", prompt)
    return f"{thought}I found {word[1]}." if word else f"No word in: {prompt[-600:]!a}"


if __name__ == "__main__":
    tokenizer = transformers.AutoTokenizer.from_pretrained(sys.argv[sys.argv.index("--ckpt") + 1])
    stalls = []
    if seconds := os.environ.get("STALL_S"):
        stalls, streams._PING_INTERVAL_S = [float(seconds)], 0.2

    def tokens_for(prompt):
        if stalls and len(prompt) > 1:
            time.sleep(stalls.pop())
        return [*tokenizer.encode(reply_to(tokenizer.decode(prompt))), tokenizer.eos_token_id]

    servers.script(pytest.MonkeyPatch(), tokens_for)
    main()
