"""Ollama renders an export's chats as its own template does, and reads its reasoning."""

import json
from functools import partial
from itertools import product
from pathlib import Path

import pytest

from helpers import templates
from helpers.commands import succeeds, write_rows
from helpers.gguf_models import save
from helpers.gguf_programs import ask_ollama, llama_cpp, ollama, require
from helpers.gguf_tokenizers import byte_level, sentencepiece

PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}}
BOOK = {"name": "book", "description": "Book a trip.", "parameters": PARAMETERS}
TOOLS = [{"type": "function", "function": BOOK}]
CALL = {"function": {"name": "book", "arguments": {"city": "Oslo"}}}
BUILT_IN = {
    "qwen3_coder": ("qwen3-moe", "qwen3-coder"),
    "qwen3_5_think": ("qwen3.5", "qwen3.5"),
    "qwen3_5_nothink": ("qwen3.5", "qwen3.5"),
    "qwen3_6": ("qwen3.5", "qwen3.5"),
    "gemma4_v5": ("gemma4-e2b", "gemma4-small"),
    "gemma4_v10": ("gemma4-e2b", "gemma4-large"),
}


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save_with(template):
    """Saves a model with a published chat template, and returns its tokenizer."""
    tokenizer = templates.tokenizer_for(template, bos="<bos>")
    tokenizer.backend_tokenizer.pre_tokenizer = byte_level("qwen2").backend_tokenizer.pre_tokenizer
    # A tiny model learns a call more surely if its tags are not spelt out.
    tokenizer.add_tokens(["<function=", "</function>", "<parameter=", "</parameter>"])
    family, _ = BUILT_IN.get(template, ("qwen3", None))
    if family.startswith("gemma"):  # Ollama takes any tokenizer of theirs for SentencePiece
        specials = [token for token in tokenizer.added_tokens_decoder.values() if token.special]
        tokenizer = sentencepiece("Gemma", bos_token="<bos>", chat_template=tokenizer.chat_template)
        tokenizer.add_tokens(specials, special_tokens=True)
    return save(family, tokenizer=tokenizer, eos_token_id=templates.stop_ids(tokenizer, template))


def export_with(template):
    tokenizer = save_with(template)
    succeeds("export model out --format gguf")
    return tokenizer


def tuned_with(flags, rows=({"prompt": "a", "response": "b"},)):
    """Returns what the export says."""
    write_rows("rows.jsonl", rows)
    succeeds(f"train --algo sft --ckpt model --dataset-path rows.jsonl --save-path run {flags}")
    return succeeds("export run out --format gguf")


def chat_of(roles):
    return [{"role": role, "content": f"Text {i}."} for i, role in enumerate(roles.split())]


def shown_by_ollama(client, messages, tools=None, **more):
    answer = ask_ollama(
        client, "/api/chat", messages=messages, tools=tools, _debug_render_only=True, **more
    )
    return answer["_debug_info"]["rendered_template"]


def reply_in_llama_cpp(messages, **more):
    with llama_cpp("out/model.gguf") as client:
        body = {"messages": messages, "temperature": 0, "max_tokens": 128} | more
        answer = client.post("/v1/chat/completions", json=body)
        assert answer.is_success, answer.text
        return answer.json()["choices"][0]["message"]


def own(tokenizer, chat, tools=None, **options):
    how = {"tokenize": False, "add_generation_prompt": True}
    return tokenizer.apply_chat_template(chat, tools, **how, **options)


def test_the_modelfile_has_a_header_for_each_role_that_may_come_first():
    export_with("qwen2_5")
    written = Path("out/Modelfile").read_text()
    assert '<|im_start|>{{ if eq $first "user" }}user\n{{ end }}' in written
    assert '{{ if eq $first "assistant" }}assistant\n{{ end }}' in written
    assert '{{ if eq $first "tool" }}user\n<tool_response>\n{{ end }}' in written


@pytest.mark.slow
@pytest.mark.parametrize("template", ["qwen2_5", "qwen3", "llama3_1", "smollm2"])
def test_ollama_shows_each_message_in_its_own_role_whichever_comes_first(template):
    tokenizer = export_with(template)
    starts = "user assistant", "assistant", "tool assistant", "tool tool assistant", "tool"
    with ollama("out") as client:
        for system, start in product(("", "system"), starts):
            chat = chat_of(f"{system} {start} user")
            assert shown_by_ollama(client, chat) == own(tokenizer, chat)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("template", "tools"),
    [("mistral", None), ("llama3_1", [{"type": "function", "function": {"name": "f"}}])],
    ids=["it refuses any other start", "it takes any first message for the user's"],
)
def test_ollama_starts_with_an_empty_user_turn_where_the_template_needs_one(template, tools):
    tokenizer = export_with(template)
    chat = chat_of("assistant user")
    whole = [{"role": "user", "content": ""}, *chat]
    after_tools = own(tokenizer, whole, tools).rpartition("}")[2]
    with ollama("out") as client:
        assert shown_by_ollama(client, chat, tools).endswith(after_tools)


def without_spaces_in_json(text):
    return text.replace('": ', '":').replace(', "', ',"')


@pytest.mark.slow
@pytest.mark.parametrize("template", ["qwen3", "qwen3_thinking_2507", "qwen2_5", *BUILT_IN])
def test_ollama_renders_reasoning_and_tools_as_the_template_does(template):
    tokenizer = export_with(template)
    chat = chat_of("system user assistant user assistant tool tool")
    chat[4]["tool_calls"] = [CALL, CALL]
    cases = [(chat[1:4], None), (chat[:2], TOOLS)]
    if template not in BUILT_IN:  # Ollama's own formats part from the published ones in tool loops
        cases.append((chat, TOOLS))
    can_think = template not in ("qwen2_5", "qwen3_coder")
    with ollama("out") as client:
        for think in (True, False) if can_think else (False,):
            for reply in chat[2:5:2] if think else ():
                reply["thinking"] = reply["reasoning_content"] = "Hm."
            for messages, tools in cases:
                shown = shown_by_ollama(client, messages, tools, think=think)
                expected = own(tokenizer, messages, tools, enable_thinking=think)
                assert without_spaces_in_json(shown) == without_spaces_in_json(expected)


@pytest.mark.slow
@pytest.mark.parametrize("template", ["qwen3", "qwen3_thinking_2507", "qwen3_5_think", "gemma4_v5"])
def test_the_programs_part_a_tuned_models_thinking_from_its_answer(template):
    require("ollama", "llama-server")
    save_with(template)
    question = chat_of("user")
    reply = {"role": "assistant", "reasoning_content": "Hm.", "content": "Yes."}
    tuned_with("--lr 5e-3 --max-steps 60", [{"messages": [*question, reply]}])
    with ollama("out") as client:
        for asked in ({"think": True}, {}):
            found = ask_ollama(client, "/api/chat", messages=question, **asked)["message"]
            assert (found["thinking"].strip(), found["content"]) == ("Hm.", "Yes.")
    found = reply_in_llama_cpp(question, chat_template_kwargs={"enable_thinking": True})
    assert (found["reasoning_content"].strip(), found["content"]) == ("Hm.", "Yes.")


@pytest.mark.slow
@pytest.mark.parametrize("template", ["qwen3_coder", "qwen3_5_nothink", "gemma4_v5"])
def test_a_tuned_model_calls_a_tool_in_a_built_in_format_from_the_tokens_it_knows(template):
    require("ollama", "llama-server")
    tokenizer, question = save_with(template), chat_of("user")
    reply = {"role": "assistant", "content": "", "tool_calls": [CALL]}
    tuned_with("--lr 3e-3 --max-steps 80", [{"messages": [*question, reply], "tools": TOOLS}])
    with ollama("out") as client:
        ask = partial(ask_ollama, client, "/api/chat", messages=question, think=False)
        (call,) = ask(tools=TOOLS)["message"]["tool_calls"]
        assert CALL["function"].items() <= call["function"].items()
        expected = tokenizer.encode(own(tokenizer, question), add_special_tokens=False)
        assert ask({"num_predict": 1})["prompt_eval_count"] == len(expected)
    options = {"enable_thinking": False}
    (call,) = reply_in_llama_cpp(question, tools=TOOLS, chat_template_kwargs=options)["tool_calls"]
    assert json.loads(call["function"]["arguments"]) == CALL["function"]["arguments"]


@pytest.mark.slow
def test_ollama_does_ignore_a_template_for_gemma_4():
    save_with("gemma4_v5")
    Path("model/chat_template.jinja").write_text("Hark! " + templates.text_of("gemma4_v5"))
    succeeds("export model out --format gguf")
    with Path("out/Modelfile").open("a") as modelfile:
        modelfile.write('TEMPLATE """Hark! {{ .Prompt }}"""')
    with ollama("out") as client:
        assert "Hark!" not in shown_by_ollama(client, chat_of("user"))


@pytest.mark.parametrize("template", BUILT_IN)
def test_a_format_that_ollama_has_built_in_is_chosen_by_name(template):
    save_with(template)
    said = succeeds("export model out --format gguf")
    assert f"RENDERER {BUILT_IN[template][1]}\nPARSER " in Path("out/Modelfile").read_text()
    assert ("--think=false" in said) == template.startswith(("gemma4", "qwen3_5_nothink"))


def test_a_built_in_format_keeps_the_system_prompt_of_the_run():
    save_with("qwen3_5_think")
    tuned_with("--max-steps 1 --system-prompt Pirate.")
    assert 'PARSER qwen3.5\nSYSTEM """Pirate."""' in Path("out/Modelfile").read_text()


@pytest.mark.parametrize("template", ["qwen3_5_think", "gemma4_v5"])
def test_a_built_in_format_is_not_chosen_for_an_edited_template(template):
    save_with(template)
    Path("model/chat_template.jinja").write_text("Hark! " + templates.text_of(template))
    said = succeeds("export model out --format gguf")
    assert "RENDERER" not in (written := Path("out/Modelfile").read_text())
    assert ("Hark!" in written) != ("Ollama ignores this chat template" in said)
    assert ("Ollama ignores this chat template" in said) == template.startswith("gemma4")


def test_a_model_tuned_not_to_think_is_not_made_to_by_ollama():
    export_with("qwen3")
    assert ".IsThinkSet" in Path("out/Modelfile").read_text()
    Path("out").rename("thinking")
    assert "does not offer it" in tuned_with("--max-steps 1 --disable-thinking")
    assert "{{ .Thinking }}</think>" not in Path("out/Modelfile").read_text()
