"""Each family's tool parser reads back the calls that its chat template writes."""

import re
from importlib.util import find_spec
from pathlib import Path

import pytest

from areno.batch.tokens import shared_length
from areno.chat.chat import Chat
from areno.chat.tool_parsers import choose_parser
from helpers import tiny
from helpers.commands import lines
from helpers.marks import slow
from helpers.replies import read, splits


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            '<|python_tag|>{"name": "f", "parameters": {}}; {"name": "g", "parameters": {}}',
            ("", [("f", {}), ("g", {})]),
        ),
        ('Say {"name": "f", "parameters": {}}', None),
        ('{"city": {"name": "f"}}', None),
    ],
)
def test_llama_calls_open_the_reply(text, expected):
    for pieces in splits(text):
        assert read(pieces, "llama")[1:] == (expected or (text, []))


ANALYSIS = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"


@pytest.mark.parametrize(
    ("parser", "text", "expected"),
    [
        ("gpt_oss", f"{ANALYSIS}<|channel|>final<|message|>Yes.", ("Hm.", "Yes.", [])),
        ("gpt_oss", "<|channel|>final<|message|>Yes.", ("", "Yes.", [])),
        (
            "gpt_oss",
            f"{ANALYSIS * 2}<|channel|>final <|constrain|>json<|message|>1",
            ("Hm.Hm.", "1", []),
        ),
        ("gpt_oss", "<|channel|>analysis to=functions.f<|message|>{}", ("", "", [("f", {})])),
        (
            "gpt_oss",
            f"{ANALYSIS}<|channel|>commentary to=functions.f "
            '<|constrain|>json<|message|>{"a": 1}',
            ("Hm.", "", [("f", {"a": 1})]),
        ),
        (
            "gpt_oss",
            "<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant "
            "to=functions.f<|channel|>commentary json<|message|>{}",
            ("", "Wait.", [("f", {})]),
        ),
        (
            "mistral",
            "[THINK]Hm.[/THINK]So[TOOL_CALLS]f[CALL_ID]a1[ARGS]{}",
            ("Hm.", "So", [("f", {})]),
        ),
        (
            "mistral_list",
            '[TOOL_CALLS] [{"name": "f", "arguments": {"a": "]"}, "id": "x"}, '
            '{"name": "g", "arguments": {}}]',
            ("", "", [("f", {"a": "]"}), ("g", {})]),
        ),
        ("mistral_list", "One, [two]", ("", "One, [two]", [])),
    ],
)
def test_replies_as_the_models_write_them(parser, text, expected):
    for pieces in splits(text):
        assert read(pieces, parser) == expected


def bfcl_value(value):
    """An answer lists the accepted values of each argument, with "" for leaving it out."""
    if isinstance(value, dict):
        accepted = {key: each if isinstance(each, list) else [each] for key, each in value.items()}
        return {
            key: bfcl_value(each[0]) for key, each in accepted.items() if each and each[0] != ""
        }
    return [*map(bfcl_value, value)] if isinstance(value, list) else value


PARSERS = {
    "qwen2_5": "Hermes",
    "qwen3": "Hermes",
    "ling2": "Hermes",
    "llama3_1": "LlamaTools",
    "llama3_2": "LlamaTools",
    "qwen3_5_nothink": "QwenXml",
    "minicpmv4_6": "QwenXml",
    "ling3": "Ling3Calls",
    "gemma4_e2b": "Gemma4Calls",
}
# TRL ships these published templates.
IN_TRL = {
    "mistral_large_4": "MistralCalls",
    "mistral_medium_3_5": "MistralCalls",
    "deepseekv3_v4": "DeepseekCalls",
    "deepseekv3_v5": "DeepseekCalls",
    "glm4moe": "GlmCalls",
    "glm4_7": "GlmCalls",
    "gptoss": "Harmony",
}
PARSERS |= IN_TRL
ONE_FOR_EACH_PARSER = ["qwen3", "llama3_1", "qwen3_5_nothink", "ling3", "gemma4_e2b"]
ONE_FOR_EACH_PARSER += ["mistral_large_4", "deepseekv3_v4", "gptoss"]
TRL_TEMPLATES = Path(find_spec("trl").origin).with_name("chat_templates")
END_OF_TURN = re.compile(
    r"(<\|(\w+_end|eot_id|call|tool_response)\|?>|<\|im_end\|>|<.end.of.sentence.>)\s*$"
)


@pytest.mark.parametrize(
    ("template", "stride"),
    [*((name, 16) for name in ONE_FOR_EACH_PARSER), *(slow(name, 1) for name in PARSERS)],
)
def test_every_bfcl_answer_parses_back(shared, template, stride):
    """Each reply is read whole, by characters, and cut in two at every `stride`-th point."""
    tokenizer = tiny.byte_tokenizer()
    folder = TRL_TEMPLATES if template in IN_TRL else shared / "chat_templates"
    tokenizer.chat_template, tokenizer.bos_token = (
        (folder / f"{template}.jinja").read_text(),
        "<|im_start|>",
    )
    chat, found = Chat(tokenizer), choose_parser(tokenizer.chat_template)
    assert type(found).__name__ == PARSERS[template]
    checked = 0
    for name in ("BFCL_v4_simple_python.json", "BFCL_v4_parallel.json"):
        answers = lines(shared / "bfcl/possible_answer" / name)
        for task, answer in zip(lines(shared / "bfcl" / name), answers, strict=True):
            calls = [(n, bfcl_value(a)) for each in answer["ground_truth"] for n, a in each.items()]
            tools = [{"type": "function", "function": function} for function in task["function"]]
            schemas = {function["name"]: function["parameters"] for function in task["function"]}
            for turn in [calls] if found.call_separator is not None else [[each] for each in calls]:
                written = [
                    {"type": "function", "function": {"name": n, "arguments": a}} for n, a in turn
                ]
                asked = task["question"][0]
                prompt = chat.render(asked, tools)
                whole = chat.render(
                    [*asked, {"role": "assistant", "content": "", "tool_calls": written}],
                    tools,
                    add_generation_prompt=False,
                )
                reply = END_OF_TURN.sub("", whole[shared_length(prompt, whole) :])
                is_thinking = prompt.rstrip().endswith("<think>")
                if (
                    template == "glm4_7"
                ):  # with no reasoning, it drops the marker that the prompt wrote
                    reply = f"<{reply}"
                for pieces in splits(reply, 1 + checked % stride, stride):
                    assert read(pieces, found, schemas, is_thinking) == ("", "", turn)
            checked += 1
    assert checked == 600
