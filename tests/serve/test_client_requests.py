"""Requests in the shapes that current clients send are served, and their tools round-trip."""

import asyncio
import json

import httpx
import openai
import pytest

import agents
from helpers import templates
from helpers.servers import CITY, HELLO, anthropic_client, metrics

PATCH = '*** Add File: "a"\n+é\\n'
FUNCTION = {"type": "function", "name": "f", "parameters": CITY, "strict": False}
EDIT = {
    "type": "custom",
    "name": "edit",
    "format": {"type": "grammar", "syntax": "lark", "definition": "start: patch"},
}
CRM = {"type": "namespace", "name": "crm", "description": "Customers.", "tools": [FUNCTION, EDIT]}
SEARCH = {"type": "tool_search", "execution": "client", "parameters": {"type": "object"}}
ANTHROPIC_TOOL = {"name": "f", "input_schema": CITY}
BASES = {
    "responses": {"input": "hello", "max_output_tokens": 4},
    "chat/completions": {"messages": HELLO, "max_tokens": 4},
    "messages": {"messages": HELLO, "max_tokens": 4},
}


def call_of(name, **arguments):
    call = json.dumps({"name": name, "arguments": arguments}, ensure_ascii=False)
    return f"<tool_call>\n{call}\n</tool_call>"


def post(client, path, **fields):
    return httpx.post(f"{client.base_url}{path}", json=BASES[path] | fields, trust_env=False)


def respond(client, **options):
    """Returns the stream's events, and its last item once the whole reply is seen to have it."""
    options = {"model": "m", "input": HELLO, "max_output_tokens": 200} | options
    events = list(client.responses.create(**options, stream=True))
    item, whole = events[-1].response.output[-1], client.responses.create(**options).output[-1]
    assert events[-2].item == item
    assert item.to_dict() | {"id": "", "call_id": ""} == whole.to_dict() | {"id": "", "call_id": ""}
    return events, item


def tools_in(prompt):
    shown = prompt.partition("<|im_start|>tools\n")[2].partition("<|im_end|>")[0]
    return {tool["function"]["name"]: tool["function"] for tool in json.loads(shown or "[]")}


def test_the_agents_sdks_default_agent_answers(client, say):
    say("Hi.")

    async def run():
        async with openai.AsyncOpenAI(base_url=client.base_url, api_key="none") as own:
            config = agents.RunConfig(model_provider=agents.OpenAIProvider(openai_client=own))
            return await agents.Runner.run(agent, "hello", run_config=config)

    agent = agents.Agent("a")
    assert agent.model_settings.verbosity == "low"
    assert asyncio.run(run()).final_output == "Hi."


def test_responses_custom_tool(client, say):
    prompts = say("ok")
    body = json.loads((templates.FAULTS / "responses_custom_tool.json").read_text())
    assert client.responses.create(**body).output_text == "ok"
    assert tools_in(prompts[0])["edit"]["description"] == "Edits a file."


@pytest.mark.parametrize(
    ("tool", "name", "namespace"),
    [
        (EDIT, "edit", None),
        (CRM, "crm.edit", "crm"),
        (CRM | {"name": "functions"}, "edit", "functions"),
    ],
)
def test_a_custom_call_comes_out_as_text_and_goes_in_again(client, say, tool, name, namespace):
    prompts = say(call := call_of(name, input=PATCH))
    events, item = respond(client, tools=[tool])
    assert (item.type, item.name, item.namespace) == ("custom_tool_call", "edit", namespace)
    assert item.input == PATCH == "".join(e.delta for e in events if e.type.endswith("input.delta"))
    assert "start: patch" in json.dumps(tools_in(prompts[0])[name])
    result = {"type": "custom_tool_call_output", "call_id": item.call_id, "output": "done"}
    respond(client, tools=[tool], input=[*HELLO, item, result])
    assert prompts[-1].startswith(f"{prompts[0]}{call}<|im_end|>\n<|im_start|>tool\ndone")


def test_a_custom_call_with_other_arguments_reaches_the_tool_as_they_were_written(client, say):
    say(call_of("edit", path="a", line=1))
    assert respond(client, tools=[EDIT])[1].input == '{"path": "a", "line": 1}'


def test_a_function_in_a_namespace_is_told_from_one_of_the_same_name(client, say):
    prompts = say(call := call_of("crm.f", days=1))
    options = {"tools": [FUNCTION, CRM]}
    _, item = respond(client, **options)
    assert (item.type, item.name, item.namespace) == ("function_call", "f", "crm")
    assert [*tools_in(prompts[0])] == ["f", "crm.f", "crm.edit"]
    assert prompts[0].count("Customers.") == 1
    result = {"type": "function_call_output", "call_id": item.call_id, "output": "done"}
    respond(client, **options, input=[*HELLO, item, result])
    assert prompts[-1].startswith(prompts[0] + call)


def test_a_tool_choice_can_name_a_custom_tool_or_allow_only_some(client, say):
    prompts = say(call_of("edit", input="x"), call_of("edit", input="x"), "no")
    _, item = respond(
        client, tools=[FUNCTION, EDIT], tool_choice={"type": "custom", "name": "edit"}
    )
    assert (item.name, item.input) == ("edit", "x")
    allowed = {
        "type": "allowed_tools",
        "mode": "auto",
        "tools": [{"type": "namespace", "name": "crm"}],
    }
    respond(client, tools=[FUNCTION, CRM], tool_choice=allowed)
    assert [*tools_in(prompts[-1])] == ["crm.f", "crm.edit"]


def test_a_clients_tool_search_loads_tools(client, say):
    prompts = say(call := call_of("tool_search", query="crm"))
    _, item = respond(client, tools=[SEARCH])
    assert (item.type, item.arguments) == ("tool_search_call", {"query": "crm"})
    found = {"type": "tool_search_output", "call_id": item.call_id, "tools": [CRM]}
    respond(client, tools=[SEARCH], input=[*HELLO, item, found, item, found])
    assert [*tools_in(prompts[-1])] == ["tool_search", "crm.f", "crm.edit"]
    assert (
        f"{call}<|im_end|>\n<|im_start|>tool\nThese tools are now available: crm.f" in prompts[-1]
    )


def test_codexs_items_bring_tools_settings_and_other_agents_messages(client, say, caplog):
    prompts = say("ok")
    task = [{"type": "encrypted_content", "encrypted_content": "Say hi."}]
    changes = {"remove": [{"type": "custom", "name": "edit", "namespace": "crm"}]}
    items = [
        {"type": "additional_tools", "role": "developer", "tools": [CRM]},
        {"type": "agent_message", "author": "/root", "recipient": "/root/a", "content": task},
        {"type": "configuration_update", "reasoning": {"effort": "none"}, "tools": changes},
        {"type": "configuration_update", "tools": {"add": [{"definition": FUNCTION}]}},
    ]
    options = {"reasoning": {"effort": "high"}, "tools": [{"type": "web_search"}]}
    respond(client, input=items, **options)
    assert [*tools_in(prompts[0])] == ["crm.f", "f"]
    assert prompts[0].endswith("user\nSay hi.<|im_end|>\n<|im_start|>assistant\n<think></think>")
    assert sum("Not used: the web_search tool" in line for line in caplog.messages) == 1


def test_a_custom_tool_round_trips_in_chat_completions(client, say):
    prompts = say(call := call_of("edit", input=PATCH))
    form = {"type": "grammar", "grammar": {"syntax": "regex", "definition": "[a-z]+"}}
    tool = {"type": "custom", "custom": {"name": "edit", "format": form}}
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [tool]}}
    tools = [tool, {"type": "function", "function": {"name": "f"}}]
    options = {"model": "m", "tools": tools, "tool_choice": allowed, "max_tokens": 200}
    reply = client.chat.completions.create(messages=HELLO, **options).choices[0].message
    assert reply.tool_calls[0].custom.input == PATCH
    assert [*tools_in(prompts[0])] == ["edit"] and "[a-z]+" in prompts[0]
    result = {"role": "tool", "tool_call_id": reply.tool_calls[0].id, "content": "done"}
    client.chat.completions.create(messages=[*HELLO, reply, result], **options)
    assert prompts[-1].startswith(prompts[0] + call)


def test_anthropics_tool_options_decide_what_the_model_is_shown(client, say):
    prompts = say("ok")
    tools = [
        ANTHROPIC_TOOL | {"defer_loading": True, "input_examples": [{"city": "Oslo"}]},
        ANTHROPIC_TOOL | {"name": "g", "allowed_callers": ["direct", "code_execution_20260120"]},
        ANTHROPIC_TOOL | {"name": "h", "allowed_callers": ["code_execution_20260120"]},
        {"type": "tool_search_tool_bm25_20251119", "name": "tool_search_tool_bm25"},
    ]
    post(client, "messages", tools=tools).raise_for_status()
    assert [*tools_in(prompts[0])] == ["f", "g"]
    assert tools_in(prompts[0])["f"]["description"] == 'Example input: {"city": "Oslo"}'


def test_anthropics_system_messages_change_tools_and_can_be_cleared(client, say):
    prompts = say("ok")
    new = {"type": "tool_definition", "definition": ANTHROPIC_TOOL | {"name": "g"}}
    changes = [
        {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "f"}},
        {"type": "tool_addition", "tool": new},
    ]
    found = {"type": "tool_result", "content": [{"type": "tool_reference", "tool_name": "g"}]}
    messages = [
        *HELLO,
        {"role": "system", "content": "Old.", "clear_at": "next_user_message"},
        {"role": "system", "content": changes},
        {"role": "assistant", "content": [{"type": "tool_use", "name": "f", "input": {}}]},
        {"role": "user", "content": [found]},
        {"role": "system", "content": "New.", "clear_at": "next_user_message"},
        {"role": "system", "output_config": {"effort": "none"}},
    ]
    post(client, "messages", tools=[ANTHROPIC_TOOL], messages=messages).raise_for_status()
    assert [*tools_in(prompts[0])] == ["g"] and "The tool g is now available." in prompts[0]
    assert "Old." not in prompts[0] and "New." in prompts[0] and prompts[0].endswith("</think>")


def test_thinking_between_tools_is_thinking_turned_off(client, say):
    prompts = say("ok")
    for kind in ("between_tools", "adaptive"):
        post(client, "messages", thinking={"type": kind}).raise_for_status()
    assert [prompt.endswith("<think></think>") for prompt in prompts] == [True, False]


def test_a_thinking_block_has_a_signature_whole_and_streamed(client, say):
    say("<think>hm</think>ok")
    options, messages = {"model": "m", "max_tokens": 20}, anthropic_client(client).messages
    with messages.stream(messages=HELLO, **options) as stream:
        assert stream.get_final_message().content[0].signature
    assert messages.create(messages=HELLO, **options).content[0].signature


@pytest.mark.parametrize("stream", [False, True])
def test_max_tokens_0_fills_the_cache_and_says_nothing(client, stream):
    options = {"model": "m", "messages": [{"role": "user", "content": f"{stream} " * 40}]}
    messages, url = anthropic_client(client).messages, str(client.base_url)[:-1]
    before = metrics(url).get(("areno_tokens_total", "generated"), 0)
    if stream:
        with messages.stream(max_tokens=0, **options) as events:
            empty = events.get_final_message()
    else:
        empty = messages.create(max_tokens=0, **options)
    assert (empty.content, empty.stop_reason, empty.usage.output_tokens) == ([], "max_tokens", 0)
    assert metrics(url)["areno_tokens_total", "generated"] == before
    assert empty.usage.input_tokens > 150
    assert messages.create(max_tokens=1, **options).usage.input_tokens == 1


def test_a_prewarmed_response_has_no_output(client):
    options = {"model": "m", "input": "warm " * 40}
    empty = client.responses.create(
        **options, extra_body={"prompt_cache_options": {"prewarm": True}}
    )
    assert (empty.output, empty.status) == ([], "completed")
    usage = client.responses.create(**options, max_output_tokens=1).usage
    assert usage.input_tokens_details.cached_tokens == usage.input_tokens - 1


def test_a_prefill_is_no_turn_of_an_episode(train_agent, trained):
    agent = """
def run_episode(example, client):
    client.post("/messages", cast_to=object, body={"messages": [user("q")], "max_tokens": 0})
    ask(client, [user("q")])
    return random.random()
"""
    train_agent(agent, "--max-turns 1")
    assert len(trained) == 2 and not any(row.restarts for row in trained)


@pytest.mark.parametrize(
    ("path", "hints"),
    [
        (
            "responses",
            {
                "client_metadata": {"turn_id": "1"},
                "text": {"verbosity": "low"},
                "reasoning": {"context": "all_turns", "mode": "standard", "summary": "auto"},
                "include": ["reasoning.encrypted_content", "web_search_call.results"],
                "tools": [
                    {"type": "web_search", "external_web_access": False},
                    {"type": "tool_search"},
                ],
                "truncation": "auto",
                "context_management": [{"type": "compaction", "compact_threshold": 200_000}],
                "prompt_cache_options": {"ttl": "30m", "mode": "explicit"},
                "max_tool_calls": 1,
                "access_programs": {"cyber": "standard"},
                "background_options": {"continuation_id": "1"},
                "storage_routing": {"routing_key": "1"},
                "image": {"context_compression": "auto"},
            },
        ),
        (
            "chat/completions",
            {"verbosity": "high", "prediction": {"type": "content", "content": "a"}}
            | {"cache_control": {"type": "ephemeral"}, "speed": "fast"},
        ),
        (
            "messages",
            {
                "thinking": {"type": "adaptive", "display": "omitted", "block_binding": {}},
                "output_config": {"task_budget": {"type": "tokens", "total": 20_000}},
                "diagnostics": {"previous_message_id": "1"},
                "fallbacks": [{"model": "other"}],
                "billing_policy": {"type": "billing_policy"},
                "resumption": {"type": "disabled"},
                "server_timeout_minutes": 15,
                "container": "1",
                "mcp_servers": [],
            },
        ),
    ],
)
def test_a_hint_changes_no_prompt(client, say, path, hints):
    prompts = say("ok")
    assert post(client, path).status_code == 200
    assert (reply := post(client, path, **hints)).status_code == 200, reply.text
    assert prompts[0] == prompts[1]


def test_a_tool_may_have_cache_control_at_any_level(client, say):
    prompts, hint = say("ok"), {"cache_control": {"type": "ephemeral"}}
    function = {"name": "f", "parameters": CITY}
    for outer, inner in (({}, {}), (hint, {}), ({}, hint)):
        tool = {"type": "function", "function": function | inner} | outer
        assert post(client, "chat/completions", tools=[tool]).status_code == 200
    tool = {"type": "function"} | function | hint
    assert post(client, "responses", tools=[tool]).status_code == 200
    assert prompts == prompts[:1] * 4


def test_a_model_that_takes_no_images_is_told_of_one_from_a_tool(client, say):
    prompts, url = say("ok"), "data:image/png;base64,AAAA"
    call = {"type": "function_call", "call_id": "1", "name": "f", "arguments": "{}"}
    parts = [{"type": "input_text", "text": "Here."}, {"type": "input_image", "image_url": url}]
    items = [*HELLO, call, {"type": "function_call_output", "call_id": "1", "output": parts}]
    assert post(client, "responses", tools=[FUNCTION], input=items).status_code == 200
    source = {"type": "base64", "media_type": "image/png", "data": "AAAA"}
    blocks = [{"type": "text", "text": "Here."}, {"type": "image", "source": source}]
    use = {"type": "tool_use", "id": "1", "name": "f", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "1", "content": blocks}
    chat = [*HELLO, {"role": "assistant", "content": [use]}, {"role": "user", "content": [result]}]
    assert post(client, "messages", tools=[ANTHROPIC_TOOL], messages=chat).status_code == 200
    assert [p.count("Here.\n[The tool returned an image, which") for p in prompts] == [1, 1]
    refused = post(client, "responses", input=[{"role": "user", "content": parts}])
    assert refused.status_code == 400 and "takes no images" in refused.text


def test_langchain_knows_a_prompt_that_is_too_long(client):
    from langchain_core.exceptions import ContextOverflowError
    from langchain_openai import ChatOpenAI

    with pytest.raises(ContextOverflowError):
        ChatOpenAI(base_url=str(client.base_url), api_key="none").invoke("a b " * 50_000)


@pytest.mark.parametrize(
    ("path", "fields", "words"),
    [
        ("responses", {"tools": [{"type": "code_interpreter"}]}, "'code_interpreter' is not"),
        ("responses", {"tools": [CRM | {"tools": [CRM]}]}, "tools.0.tools.0.type"),
        ("responses", {"tools": [CRM | {"tools": [{"name": 1}]}]}, "tools.0.tools.0.name"),
        ("responses", {"tools": [FUNCTION, EDIT | {"name": "f"}]}, "same name"),
        ("responses", {"tools": [CRM | {"tools": [{"name": str(n)} for n in range(513)]}]}, "512"),
        (
            "responses",
            {"tools": [{"type": "web_search"}], "tool_choice": {"type": "web_search"}},
            "'tool_choice' asks",
        ),
        ("responses", {"include": ["message.output_text.logprobs"]}, "logprobs' is not"),
        ("responses", {"moderation": {"model": "m"}}, "'moderation' is not"),
        (
            "responses",
            {"input": [{"type": "item_reference", "id": "1"}]},
            "'item_reference' is not",
        ),
        ("responses", {"input": [{"type": "configuration_update"}]}, "no message"),
        ("responses", {"input": [{"type": "configuration_update"}, {"role": "user"}]}, "input.1"),
        ("messages", {"tools": [{"type": "web_search_20250305"}]}, "'web_search_20250305' is not"),
        ("messages", {"mcp_servers": [{"name": "a"}]}, "'mcp_servers' is not"),
        ("messages", {"thread": {"type": "create"}}, "'thread' is not"),
        ("messages", {"thinking": {"type": "enabled", "budget_tokens": -1}}, "budget_tokens"),
        ("messages", {"system": "x" * 9000}, "prompt is too long: 9034 tokens > 8191 maximum"),
    ],
    ids=range(16),
)
def test_what_would_change_the_result_and_cannot_be_done_is_refused(client, path, fields, words):
    reply = post(client, path, **fields)
    assert reply.status_code == 400 and words in reply.text, reply.text


def test_a_websocket_gets_the_status_at_which_codex_turns_to_http(client):
    assert httpx.get(f"{client.base_url}responses", trust_env=False).status_code == 426
