"""A run renders its dataset with the chat template, and a dry run shows the result."""

import json
import re
from pathlib import Path

import pytest
import transformers

from areno.chat.chat import Chat
from areno.data import dataset as data
from helpers import tiny
from helpers.commands import lines, succeeds, write_rows
from helpers.marks import slow
from helpers.rows import SHAREGPT, user


def test_a_large_file_is_not_tokenised_first_and_a_late_bad_row_costs_only_itself(
    project, monkeypatch
):
    rows = [{"prompt": f"q{n}"} for n in range(20_000)]
    rows[1] = {"prompt": "robot"}
    write_rows("rows.jsonl", rows)
    Path("t.jinja").write_text(
        "{{ raise_exception('no robots') if messages[0].content == 'robot' }}" + tiny.TEMPLATE
    )
    encoded, encode = [], Chat.encode_prompt
    monkeypatch.setattr(Chat, "encode_prompt", lambda *a: encoded.append(1) or encode(*a))
    flags = "--max-steps 2 --no-shuffle --chat-template t.jinja --eval-share 0 --batch-size 4"
    output = succeeds(f"run recipe.toml {flags}")
    assert len(encoded) < data.PROBED_ROWS + 20
    assert "skipping rows.jsonl, line 2" in output and "Skipped 1 row " in output


@pytest.mark.parametrize("lora", [False, True])
def test_the_system_prompt_and_template_go_with_the_checkpoint(project, lora):
    Path("t.jinja").write_text(tiny.TEMPLATE.replace("<|end|>", "<|stop|>"))
    system = 'say "{{ é }}" \\n\nplease'
    with Path("recipe.toml").open("a") as file:
        file.write(f"system_prompt = {json.dumps(system)}\n")
    succeeds(f"run recipe.toml --max-steps 1 --chat-template t.jinja {'--lora-rank 2' * lora}")
    if lora:
        succeeds("export out/final merged --merge")
    saved = "merged" if lora else "out/final"
    render = transformers.AutoTokenizer.from_pretrained(saved).apply_chat_template
    assert (
        render([user("q")], tokenize=False)
        == f"<|turn|>system\n{system}<|stop|>\n<|turn|>user\nq<|stop|>\n"
    )
    assert "please" not in render([{"role": "system", "content": "own"}], tokenize=False)
    assert transformers.GenerationConfig.from_pretrained(saved).eos_token_id == [0, 2]


def test_a_dry_run_shows_what_is_trained_and_writes_nothing(project, ckpt, no_weights):
    write_rows("chats.jsonl", [{"conversations": SHAREGPT}, {"prompt": "q" * 299, "response": "a"}])
    before = set(project.iterdir())
    output = succeeds(
        f"train --algo sft --ckpt {ckpt} --dataset-path chats.jsonl --dry-run --max-context-len 250"
    )
    assert re.findall("«(.*?)»", output, re.S)[1:] == [
        "?tool?call?\n??name?: ?f?, ?arguments?: ??x?: ?01???\n??tool?call?<|end|>",
        "a<|end|>",
    ]
    assert "1 are over 250" in output and "GB for weights" in output and "Peak: about" in output
    output = succeeds("run recipe.toml --dry-run --reward 2*regex=answer")
    assert "2.25 (reward 0.25, regex 1)" in output
    assert set(project.iterdir()) == before


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("gsm8k/train.jsonl", "--algo gspo --reward math --max-new-tokens 2"),
        ("gsm8k/test.jsonl", "--algo sft"),
        ("gsm8k", "--algo sft"),
        ("sft/glaive_toolcall_en_demo.json", "--algo sft"),
        ("preference/dpo_en_demo.json", "--algo dpo"),
    ],
)
@pytest.mark.parametrize("template", [None, slow("qwen3")])
def test_the_published_files_train_with_no_loader(project, own_ckpt, shared, name, flags, template):
    tiny.edit_json(own_ckpt / "config.json", max_position_embeddings=4096)
    flags += f" --chat-template {shared}/chat_templates/{template}.jinja" if template else ""
    succeeds(
        f"train --ckpt {own_ckpt} --dataset-path {shared / name} --save-path out "
        f"--max-steps 1 --batch-size 2 {flags}"
    )
    assert lines("out/metrics.jsonl")[-1]["train/sequence_tokens"] > 100
