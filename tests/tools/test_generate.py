"""`areno generate` and `areno chat` give `transformers`' replies, from a model in any form."""

import json
from pathlib import Path

import pytest
from click.testing import CliRunner
from peft import PeftModel

from areno.cli.main import main
from helpers import templates, tiny
from helpers.commands import areno, lines, succeeds, write_rows

BEST = "--n-samples 6 --reward reward.py --reward-in-process --keep-best"


@pytest.fixture
def generate(project, ckpt):
    base = f"generate --ckpt {ckpt} --dataset-path rows.jsonl --output out.jsonl"
    return lambda flags="", run=succeeds: run(f"{base} --max-new-tokens 6 {flags}")


def reply(model, *texts):
    roles = ["user", "assistant"] * len(texts)
    chat = [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]
    prompt = tiny.tokenizer().apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    tokens = [*tiny.oracle_greedy(model, prompt, 6), tiny.EOS]
    return tiny.tokenizer().decode(tokens[: tokens.index(tiny.EOS)])


def chat(model, typed):
    words = ["chat", "--ckpt", str(model), "--max-new-tokens", "6"]
    return CliRunner().invoke(main, words, input=typed, catch_exceptions=False)


def test_each_row_keeps_its_columns_and_gains_a_reply(generate, ckpt):
    rows = [{"question": f"row {n}", "id": f"00{n}", "response": "old"} for n in range(3)]
    write_rows("rows.jsonl", rows)
    generate()
    for row, line in zip(rows, lines("out.jsonl"), strict=True):
        assert (line["id"], line["original_response"]) == (row["id"], "old")
        assert line["response"] == reply(tiny.oracle(ckpt), row["question"])


def test_the_best_of_several_is_kept_and_sft_and_dpo_read_it(generate, ckpt):
    generate("--n-samples 6 --reward reward.py --reward-in-process --output all.jsonl")
    generate(BEST)
    for index, line in enumerate(lines("out.jsonl")):
        own = {s["response"]: s["reward"] for s in lines("all.jsonl") if s["row_index"] == index}
        assert own[line["chosen"]] == line["reward"] == max(own.values()) >= own[line["rejected"]]
    for algo in ("sft", "dpo"):
        succeeds(f"train --algo {algo} --ckpt {ckpt} --dataset-path out.jsonl --max-steps 1")


@pytest.mark.parametrize("flags", ["", "--n-samples 3", BEST])
def test_a_file_that_was_cut_anywhere_is_finished_alike(generate, flags):
    generate(flags)
    whole = Path("out.jsonl").read_bytes()
    for size in (0, 10, len(whole) // 2, len(whole) - 1, len(whole)):
        Path("out.jsonl").write_bytes(whole[:size])
        generate(flags)
        assert Path("out.jsonl").read_bytes() == whole


@pytest.mark.parametrize("text", ["notes", '{"prompt": "question 0"}\n', "[1]\n"])
def test_another_file_is_left_alone(generate, text):
    Path("out.jsonl").write_text(text)
    assert "Choose another --output" in generate(run=areno).output
    assert Path("out.jsonl").read_text() == text


def test_a_file_is_not_continued_with_other_settings(generate):
    generate()
    assert "Wrote 0 rows" in generate()
    for flags in ("--system-prompt A", "--reward reward.py", "--temperature 1", "--dtype bfloat16"):
        assert "Choose another --output" in generate(flags, run=areno).output


def test_a_file_is_not_continued_with_another_reward(generate):
    generate(BEST)
    assert "Choose another" in generate(BEST.replace("reward.py", "math"), run=areno).output


def test_no_row_has_a_key_a_prompts_text_or_a_path(generate, ckpt, project):
    Path("judge.py").write_text(
        "class Judge:\n    def __init__(self, key): pass\n    def __call__(self, record): return 1"
    )
    flags = f"--reward-in-process --system-prompt private --reward {project}/judge.py:Judge="
    generate(f"{flags}sk-first-key")
    text, first = Path("out.jsonl").read_text(), lines("out.jsonl")[0]
    assert not any(each in text for each in ("sk-first", "private", str(project.parent)))
    assert first["generated_by"] == ckpt.name and "judge.py:Judge" in first["generated_with"]
    assert "Wrote 0 rows" in generate(f"{flags}sk-second-key")  # so nothing is made from the key


@pytest.mark.parametrize("flag", ["--system-prompt", "--chat-template"])
def test_a_file_is_not_continued_with_other_text(generate, flag):
    for name in "ab":
        Path(name).write_text(tiny.TEMPLATE)
    generate(f"{flag} a")
    assert "Wrote 0 rows" in generate(f"{flag} a")
    assert "Choose another --output" in generate(f"{flag} b", run=areno).output


@pytest.mark.parametrize("loader", ["", "--dataset-loader-fn load.py"])
def test_outputs_in_the_datasets_folder_are_not_read_as_rows(project, ckpt, loader):
    Path("load.py").write_text(
        "def load_training_dataset(path, default_loader, **_): return default_loader(path)"
    )
    flags = f"--ckpt {ckpt} --dataset-path . {loader} --max-new-tokens 1"
    succeeds(f"generate {flags} --output out.jsonl")
    whole = Path("out.jsonl").read_bytes()
    for size in (10, len(whole)):
        Path("out.jsonl").write_bytes(whole[:size])
        succeeds(f"generate {flags} --output out.jsonl")
        assert Path("out.jsonl").read_bytes() == whole
    command = f"eval {flags} --reward length=1 --reward-in-process"
    for output in ("--output a.jsonl", "--output b.jsonl", ""):
        assert "10 samples of 10 rows" in succeeds(f"{command} {output}")


@pytest.mark.parametrize("second", ["generate", "eval --reward length=1"])
def test_a_second_command_is_refused_an_output_that_is_being_written(generate, ckpt, second):
    other = f"{second} --ckpt {ckpt} --dataset-path rows.jsonl --output out.jsonl"
    Path("load.py").write_text(
        "from helpers.commands import areno\n"
        "def load_training_dataset(path, default_loader, **_):\n"
        f"    assert 'Another command is writing' in areno({other!r}).output\n"
        "    return default_loader(path)"
    )
    generate("--dataset-loader-fn load.py")
    assert [line["row_index"] for line in lines("out.jsonl")] == [*range(10)]


def test_a_refused_command_leaves_no_output(generate):
    assert "does not exist" in generate("--reward missing.py", run=areno).output
    assert not Path("out.jsonl").exists()


def test_a_file_is_continued_however_the_model_is_spelt(generate, ckpt):
    generate()
    assert "Wrote 0 rows" in generate(f"--ckpt {ckpt}/")


@pytest.mark.parametrize("flags", ["", "--lora-rank 4"])
def test_a_file_is_not_continued_after_more_training(generate, flags):
    train = f"run recipe.toml --save-path run --reward-in-process {flags}"
    succeeds(f"{train} --max-steps 1")
    generate("--ckpt run")
    assert "Wrote 0 rows" in generate("--ckpt run")
    succeeds(f"{train} --max-steps 3 --resume")
    assert "Choose another --output" in generate("--ckpt run", run=areno).output


def test_rows_whose_samples_tie_are_counted(generate):
    Path("reward.py").write_text(
        "def reward_fn(record):\n"
        "    return 0.0 if 'question 0' in record.prompt else sum(record.completion.encode())\n"
    )
    assert "In 1 of them, no sample was worse" in generate(BEST)
    assert (first := lines("out.jsonl")[0])["chosen"] == first["rejected"]


@pytest.mark.parametrize("label", [False, 0, "true"])
def test_generating_from_an_output_loses_no_earlier_reply(generate, label):
    judged = {"prompt": "a", "response": "old", "original_response": "older", "label": label}
    chat = [{"role": "user", "content": "b"}, {"role": "assistant", "content": "old"}]
    rows = [judged, {"messages": chat, "label": label}, {"prompt": "c", "label": label}]
    write_rows("rows.jsonl", rows)
    generate()
    written = lines("out.jsonl")
    assert {"old", "older"} <= {*written[0].values()}
    assert ["label" in line for line in written] == [False, False, True]


@pytest.mark.parametrize(
    ("template", "texts"),
    [
        ("qwen2_5", {"content": "I look."}),
        ("qwen3", {"content": "I look.", "reasoning_content": "Hm."}),
        ("qwen3_5_think", {"content": "I look.", "reasoning_content": "Hm."}),  # opens <think>
        ("qwen2_5", {"content": ""}),
    ],
)
def test_a_reply_with_tool_calls_keeps_its_text(project, template, texts):
    call = {"name": "f", "arguments": {"x": "y"}}
    taught = {"role": "assistant", **texts, "tool_calls": [{"type": "function", "function": call}]}
    write_rows("rows.jsonl", [{"prompt": "q", "response": [taught]}])
    templates.save(Path("model"), template)
    flags = "--lr 0.01 --epochs 80 --max-steps 80 --save-path run"
    succeeds(f"train --algo sft --ckpt model --dataset-path rows.jsonl {flags}")
    succeeds("generate --ckpt run --dataset-path rows.jsonl --output out.jsonl")
    call["arguments"] = json.dumps(call["arguments"])
    assert lines("out.jsonl")[0]["response"] == [taught]


@pytest.mark.parametrize("template", ["gptoss", "cohere2"])
def test_a_reply_is_written_without_the_templates_frame(project, template):
    write_rows("rows.jsonl", [{"prompt": "q", "response": "Yes."}])
    templates.save(Path("model"), template)
    flags = "--lr 0.01 --max-steps 40 --save-path run"
    succeeds(f"train --ckpt model --dataset-path rows.jsonl {flags}")
    succeeds("generate --ckpt run --dataset-path rows.jsonl --output out.jsonl")
    assert lines("out.jsonl")[0]["response"] == "Yes."


def test_a_chat_remembers_until_it_is_cleared(checkpoints):
    model = tiny.oracle(ckpt := checkpoints("llama3"))
    first = reply(model, "one")
    expected = [first, reply(model, "one", first, "two"), reply(model, "two")]
    assert expected[1] != expected[2]
    assert chat(ckpt, "one\n\ntwo\n/clear\ntwo\n").stdout == "".join(f"{e}\n" for e in expected)


def test_a_message_past_the_context_does_not_end_the_chat(ckpt):
    result = chat(ckpt, "a" * 300 + "\none\n")
    assert "/clear" in result.stderr and result.stdout == reply(tiny.oracle(ckpt), "one") + "\n"


@pytest.mark.parametrize("name", ["run", "run/final"])
def test_a_lora_run_is_a_model_to_every_command(generate, ckpt, name):
    succeeds("run recipe.toml --lora-rank 4 --max-steps 3 --save-path run --reward-in-process")
    expected = reply(PeftModel.from_pretrained(tiny.oracle(ckpt), "run/final"), "question 0")
    assert expected != reply(tiny.oracle(ckpt), "question 0")
    generate(f"--ckpt {name}")
    assert lines("out.jsonl")[0]["response"] == expected
    assert chat(name, "question 0").stdout == f"{expected}\n"
    succeeds(f"run recipe.toml --ckpt {name} --eval-rows 1 --max-steps 1 --reward-in-process")
    assert lines("out/samples.jsonl")[0]["completion"] == expected[:4]
    assert Path("out/final/adapter_config.json").exists()
    succeeds(f"init --ckpt {name} --dataset-path rows.jsonl --output next.toml")
    succeeds("run next.toml --dry-run --reward-in-process --max-new-tokens 4")
