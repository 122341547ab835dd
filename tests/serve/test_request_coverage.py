"""What a request holds reaches the model, or the request is refused."""

import json

import anthropic
import openai
import pytest

from helpers import templates
from helpers.servers import HELLO, TOOLS, anthropic_client, prompts_under, serving

CALLS = [
    {"id": name, "type": "function", "function": {"name": "f", "arguments": "{}"}} for name in "ab"
]
# It shows the tools only in a chat of one message, one call a turn, and no system message or reply.
LOSSY = (
    "{% if tools and messages | length == 1 %}{{ tools | tojson }}{% endif %}"
    "{% for m in messages %}{% if m.role in ('user', 'tool') %}{{ m.content }}"
    "{% elif m.tool_calls %}{{ m.tool_calls[0] | tojson }}{% endif %}{% endfor %}"
)


@pytest.mark.parametrize(
    "name", ["qwen3_vl", "gptoss", "cohere", "deepseek_r1_distill", "qwen3_5_think", "mistral"]
)
def test_late_system_message(tmp_path, monkeypatch, name):
    body = json.loads((templates.FAULTS / "late_system_message.json").read_text())
    prompts = prompts_under(monkeypatch, name)
    with serving(templates.save(tmp_path, name)) as client:
        anthropic_client(client).messages.create(**body)
    assert "You help." in prompts[0] and "Hi\n\nNo helpers are on offer." in prompts[0]


def test_a_request_that_the_template_would_cut_is_refused(byte_ckpt, tmp_path):
    (tmp_path / "lossy.jinja").write_text(LOSSY)
    called = {"role": "assistant", "tool_calls": CALLS}
    cases = {
        "a 'system' message": {"messages": [{"role": "system", "content": "S"}, *HELLO]},
        "the text of a reply": {
            "messages": [*HELLO, {"role": "assistant", "content": "A"}, *HELLO]
        },
        "all its tool calls": {"messages": [*HELLO, called, {"role": "tool", "content": "1"}]},
        "a tool's schema": {"messages": HELLO * 2, "tools": TOOLS},
    }
    with serving(byte_ckpt, "hermes", chat_template=tmp_path / "lossy.jinja") as client:
        client.chat.completions.create(model="m", messages=HELLO, tools=TOOLS, max_tokens=1)
        for what, body in cases.items():
            with pytest.raises(openai.BadRequestError) as refusal:
                client.chat.completions.create(model="m", **body)
            assert f"does not show {what}" in refusal.value.body["message"]


def test_a_lesser_loss_is_logged_once_and_past_reasoning_is_not(byte_ckpt, caplog):
    reply = {"role": "assistant", "content": "A", "reasoning_content": "R"}
    failed = {"role": "tool", "content": "no", "is_error": True}
    messages = [*HELLO, reply, failed, {"role": "user", "content": "B", "name": "ann"}]
    body = {"chat_template_kwargs": {"colour": "red"}}
    with serving(byte_ckpt) as client:
        for _ in range(2):
            client.chat.completions.create(model="m", messages=messages, extra_body=body)
    option, flag, name = (message for message in caplog.messages if "Not used" in message)
    assert "'colour'" in option and "'is_error'" in flag and "'name'" in name


def test_a_document_in_a_tool_result_is_read_or_refused_by_name(client, say):
    def send(**source):
        result = {"type": "tool_result", "content": [{"type": "document", "source": source}]}
        messages = [{"role": "user", "content": [result]}]
        anthropic_client(client).messages.create(model="m", max_tokens=1, messages=messages)

    prompts = say("ok")
    send(type="text", media_type="text/plain", data="The minutes.")
    with pytest.raises(anthropic.BadRequestError, match=r"document.*application/pdf"):
        send(type="base64", media_type="application/pdf", data="JVBERi0=")
    assert len(prompts) == 1 and "tool\nThe minutes.<|im_end|>" in prompts[0]
