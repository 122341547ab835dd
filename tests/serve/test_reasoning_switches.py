"""Each route's switch for reasoning sets the template's own, unless `--disable-thinking` is on."""

import pytest

from helpers import templates
from helpers.servers import HELLO, anthropic_client, prompts_under, serving

ASKS_TO_THINK = """
import anthropic
def run_episode(example, client):
    other = anthropic.Anthropic(base_url=str(client.base_url)[:-4], api_key=client.api_key)
    asked = {"model": "m", "messages": [user("q")], "max_tokens": 2}
    for body in ({"thinking": {"type": "adaptive"}}, {"output_config": {"effort": "high"}}):
        other.messages.create(**asked, extra_body=body)
    kwargs = {"chat_template_kwargs": {"enable_thinking": True}}
    for body in (kwargs, {"reasoning": {"effort": "high", "summary": "detailed"}}):
        client.chat.completions.create(**asked, extra_body=body)
        client.responses.create(model="m", input="q", extra_body=body)
    client.chat.completions.create(**asked, reasoning_effort="high")
    return random.random()
"""


def on_each_route(client, effort):
    asked = {"model": "m", "messages": HELLO, "max_tokens": 1}
    client.chat.completions.create(**asked, reasoning_effort=effort)
    client.responses.create(
        model="m", input=HELLO, max_output_tokens=1, reasoning={"effort": effort}
    )
    body = {"output_config": {"effort": effort}, "thinking": {"type": "adaptive"}}
    body = {"thinking": {"type": "disabled"}} if effort == "none" else body
    anthropic_client(client).messages.create(**asked, extra_body=body)


def prompt_with(tokenizer, **options):
    return tokenizer.apply_chat_template(
        HELLO, add_generation_prompt=True, tokenize=False, **options
    )


@pytest.mark.parametrize(
    ("name", "efforts"),
    [
        ("deepseekv3_v5", {"low": {"thinking": True}, "none": {"thinking": False}}),
        (
            "qwen3_8",
            {
                "high": {"reasoning_effort": "xhigh"},
                "medium": {"reasoning_effort": "medium"},
                "minimal": {"reasoning_effort": "low"},
                "none": {"enable_thinking": False},
            },
        ),
        ("gptoss", {"max": {"reasoning_effort": "high"}, "none": {"reasoning_effort": "low"}}),
        ("mistral_medium_3_5", {"low": {"reasoning_effort": "high"}, "none": {}}),
        ("nemotron_3_super", {"low": {"low_effort": True}, "high": {}}),
    ],
)
def test_an_effort_uses_the_templates_own_switch_and_nearest_effort(
    tmp_path, monkeypatch, name, efforts
):
    prompts, tokenizer = prompts_under(monkeypatch, name), templates.tokenizer_for(name)
    with serving(templates.save(tmp_path, name)) as client:
        for effort in efforts:
            on_each_route(client, effort)
    expected = [prompt_with(tokenizer, **options) for options in efforts.values()]
    assert prompts == [prompt for prompt in expected for _ in range(3)]
    assert len(set(expected)) == len(efforts)


def test_enable_thinking_stands_for_the_templates_switch_and_wins_over_an_effort(
    tmp_path, monkeypatch
):
    prompts = prompts_under(monkeypatch, name := "deepseekv3_v5")
    with serving(templates.save(tmp_path, name)) as client:
        for kwargs, effort in (
            ({"enable_thinking": True}, None),
            ({"enable_thinking": False}, "high"),
            ({"thinking": False}, "high"),
        ):
            body = {"chat_template_kwargs": kwargs, "reasoning_effort": effort}
            client.chat.completions.create(model="m", messages=HELLO, extra_body=body)
    assert [prompt.endswith("<think>") for prompt in prompts] == [True, False, False]


@pytest.mark.parametrize("name", ["qwen3_8", "deepseekv3_v5", "deepseek_r1_distill"])
def test_no_request_undoes_a_servers_disable_thinking(tmp_path, monkeypatch, name):
    prompts = prompts_under(monkeypatch, name)
    with serving(templates.save(tmp_path, name), disable_thinking=True) as client:
        on_each_route(client, "high")
        body = {"chat_template_kwargs": {"thinking": True, "enable_thinking": True}}
        client.chat.completions.create(model="m", messages=HELLO, extra_body=body)
    assert [prompt.rstrip().endswith("</think>") for prompt in prompts] == [True] * 4


@pytest.mark.parametrize("flag", ["--disable-thinking", ""])
def test_no_agent_undoes_a_runs_disable_thinking(train_agent, say, flag):
    prompts = say("ok")
    train_agent(ASKS_TO_THINK, flag)
    assert [prompt.endswith("<think></think>") for prompt in prompts] == [bool(flag)] * 14
