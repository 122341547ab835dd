"""`--disable-thinking` is written into the chat template, in that template's own terms."""

import json
import zlib
from types import SimpleNamespace

import pytest
import transformers

from areno.chat.chat import Chat, as_chat
from areno.chat.replies import opens_reasoning
from areno.checkpoint.chat import disable_thinking
from helpers import templates
from helpers.commands import succeeds, write_rows
from helpers.marks import slow

QUESTION = as_chat("Why?")
QUICK = {"deepseekv4_1_flash", "glm5_3", "qwen3_thinking_2507", "smollm2"}


def prompt_of(tokenizer, **options):
    return tokenizer.apply_chat_template(
        QUESTION, add_generation_prompt=True, tokenize=False, **options
    )


def disabled(tokenizer):
    source = SimpleNamespace(tokenizer=tokenizer, side_files={}, has_custom_template=False)
    source.side_json = lambda _: {}
    disable_thinking(source)
    return tokenizer


@pytest.mark.parametrize("flags", ["", "--lora-rank 2"])
def test_disable_thinking_is_saved_with_checkpoints_and_exports(project, flags):
    templates.save(project / "model", "qwen3_5_think")
    write_rows("rows.jsonl", [{"prompt": "Why?", "response": "So."}])
    train = "train --algo sft --dataset-path rows.jsonl --max-steps 1 --batch-size 1"
    succeeds(f"{train} --ckpt model --save-path out --disable-thinking {flags}")
    succeeds("export out exported" + " --merge" * bool(flags))
    succeeds(f"{train} --ckpt out --save-path later")

    original = templates.tokenizer_for("qwen3_5_think")
    for folder in ("out/final", "exported", "later/final"):
        saved = transformers.AutoTokenizer.from_pretrained(folder)
        assert prompt_of(saved) == prompt_of(original, enable_thinking=False) != prompt_of(original)
        assert prompt_of(saved, enable_thinking=True) == prompt_of(original)
    succeeds(f"{train} --ckpt out --save-path again --no-disable-thinking")
    assert prompt_of(transformers.AutoTokenizer.from_pretrained("again/final")) == prompt_of(
        original
    )
    # A run is known by the template that it was given, as it was in format version 1.
    inputs = json.loads((project / "out/config.json").read_text())["inputs"]
    assert inputs["--chat-template"] == zlib.crc32(original.chat_template.encode())


@pytest.mark.parametrize(
    ("name", "off"),
    [
        ("qwen3", {"enable_thinking": False}),
        ("deepseekv3_v5", {"thinking": False}),
        ("deepseekv4_1_flash", {"thinking_mode": "chat"}),
        ("inkling", {"reasoning_effort": "none"}),
        ("gptoss", {"reasoning_effort": "low"}),
    ],
)
def test_it_sets_the_templates_own_switch_or_else_its_lowest_effort(name, off):
    expected = prompt_of(templates.tokenizer_for(name), **off)
    assert prompt_of(disabled(templates.tokenizer_for(name))) == expected


def test_a_template_that_always_opens_the_reasoning_closes_it():
    tokenizer = templates.tokenizer_for("deepseek_r1_distill")
    opened = prompt_of(tokenizer)
    assert prompt_of(disabled(tokenizer)) == opened + "</think>\n\n"
    assert prompt_of(tokenizer, enable_thinking=True) == opened


@pytest.mark.parametrize("name", [n if n in QUICK else slow(n) for n in templates.PUBLISHED])
def test_no_template_opens_the_reasoning_until_an_effort_asks_for_it(name):
    before = templates.chat_for(name)
    high = before.with_options(before.chat_template.thinking_options.for_effort("high"))
    tokenizer = disabled(templates.tokenizer_for(name))
    once, after = tokenizer.chat_template, Chat(tokenizer)
    markers = after.chat_template.thinking
    assert not (markers and opens_reasoning(after.render(QUESTION), markers))
    asked = after.with_options(after.chat_template.thinking_options.for_effort("high"))
    assert asked.render(QUESTION) == high.render(QUESTION)
    assert disabled(tokenizer).chat_template == once


def test_a_server_without_the_flag_leaves_a_saved_switch_alone(ckpt, monkeypatch):
    configs = []
    monkeypatch.setattr("areno_serve.standalone.run_server", configs.append)
    succeeds(f"serve --ckpt {ckpt}")
    assert "disable_thinking" not in configs[0].model_fields_set
