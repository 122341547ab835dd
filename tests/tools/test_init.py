"""`areno init` writes a recipe that runs as it is."""

import re
import tomllib
from functools import partial
from pathlib import Path

import pytest

from areno.run import preview
from helpers import tiny
from helpers.commands import areno, lines, succeeds, write_rows

TOOLS = [{"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}]
CHAT = [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "yes"}]


@pytest.fixture
def init(byte_ckpt, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def init(columns, flags="", run=succeeds, model=byte_ckpt):
        write_rows("rows.jsonl", [{"id": number} | columns for number in range(30)])
        return run(f"init --ckpt {model} --dataset-path rows.jsonl {flags}")

    return init


def recipe(path="recipe.toml"):
    return tomllib.loads(Path(path).read_text())


@pytest.mark.parametrize(
    ("columns", "algo", "reward"),
    [
        ({"messages": CHAT}, "sft", None),
        ({"instruction": "hi", "output": "yes"}, "sft", None),
        ({"question": "Returns?", "answer": "Send it back to us within thirty days."}, "sft", None),
        ({"text": "a story"}, "sft", None),
        ({"prompt": "hi", "chosen": "yes", "rejected": "no"}, "dpo", None),
        ({"prompt": "hi", "completion": "yes", "label": True}, "kto", None),
        ({"question": "2 + 3?", "answer": "So it is\n#### 5"}, "gspo", "reward.py"),
        ({"prompt": "The capital?", "answer": "Oslo"}, "gspo", "reward.py"),
        ({"prompt": "hi", "tools": TOOLS, "answer": [{"f": {}}]}, "gspo", "tool_call"),
    ],
)
def test_the_rows_choose_the_algorithm_and_the_recipe_runs(init, columns, algo, reward):
    init(columns)
    assert (recipe()["algo"], recipe().get("reward")) == (algo, reward)
    assert len(Path("recipe.toml").read_text().splitlines()) < 32
    short = "--max-steps 1" + " --max-new-tokens 4 --reward-in-process" * (algo == "gspo")
    succeeds(f"run recipe.toml --save-path out {short}")
    assert any(key.startswith("eval/") for key in lines("out/metrics.jsonl")[0])


def test_rows_without_answers_get_a_reward_that_must_be_written(init):
    init({"prompt": "Write a poem."})
    assert "Write your reward in reward.py" in areno("run recipe.toml --reward-in-process").output


def test_less_memory_leads_to_lora_over_int8_then_int4_then_a_refusal(init, monkeypatch):
    wider = {"hidden_size": 512, "intermediate_size": 2048, "vocab_size": 272}
    tiny.byte_tokenizer().save_pretrained(tiny.save(Path("wide"), "llama", **wider))
    needs, plan, init = [], preview.plan_worker, partial(init, model="wide")

    def noting(*given):
        needs.append((found := plan(*given)).least_bytes())
        return found

    monkeypatch.setattr(preview, "plan_worker", noting)
    monkeypatch.setattr(preview, "bytes_for_a_rank", lambda _: 1)
    assert "--fsdp" in init({"messages": CHAT}, run=areno).output
    assert not Path("recipe.toml").exists() and needs[0] > needs[1] > needs[2]
    for index, expected in enumerate([(None, None), (16, "int8"), (16, "int4")]):
        monkeypatch.setattr(preview, "bytes_for_a_rank", lambda _, i=index: needs[i] / 0.8 + 1)
        init({"messages": CHAT}, f"--output {index}.toml")
        assert (*map(recipe(f"{index}.toml").get, ("lora_rank", "quantize")),) == expected


def test_lora_on_a_cpu_is_over_int8(init):
    init({"messages": CHAT}, "--lora-rank 4")
    assert "over int8 weights" in succeeds("run recipe.toml --max-steps 1")


@pytest.mark.parametrize("quantize", ["none", "nf4"])
def test_an_adapter_keeps_the_base_that_it_was_trained_on(init, quantize):
    init({"messages": CHAT}, "--lora-rank 4")
    succeeds(f"run recipe.toml --max-steps 1 --quantize {quantize} --save-path first")
    init({"messages": CHAT}, "--output next.toml", model="first")
    found = re.findall(r"over (\w+) weights", succeeds("run next.toml --max-steps 1"))
    assert found == [quantize] * (quantize != "none")


def test_a_recipe_in_another_folder_finds_its_files(init):
    init({"q": "2 + 3?", "gold": 5}, "--output some/where.toml --prompt-key q --answer-key gold")
    assert recipe("some/where.toml")["dataset_path"] == "../rows.jsonl"
    succeeds("run some/where.toml --dry-run --reward-in-process")


def test_nothing_is_overwritten(init):
    Path("reward.py").write_text("mine")
    assert "reward.py exists" in init({"prompt": "hi"})
    assert "left as it is" in init({"messages": CHAT}, run=areno).output
    assert (Path("reward.py").read_text(), recipe()["algo"]) == ("mine", "gspo")


def test_columns_that_it_does_not_know_are_named(init):
    assert "'ask'" in init({"ask": "hi"}, run=areno).output


@pytest.mark.parametrize(
    ("columns", "flags", "cause"),
    [
        ({"messages": CHAT}, "--algo dpo", "chosen"),
        ({"messages": CHAT}, "--algo kto", "label"),
        ({"prompt": "hi"}, "--algo sft", "response"),
        ({"text": "a story"}, "--algo grpo", "prompt"),
        ({"messages": CHAT}, "--eval-dataset-path absent.jsonl", "absent.jsonl"),
    ],
)
def test_a_recipe_that_could_not_read_its_rows_is_not_written(init, columns, flags, cause):
    assert cause in init(columns, flags, run=areno).output
    assert [path.name for path in Path().iterdir()] == ["rows.jsonl"]


def test_an_algorithm_that_suits_the_rows_may_be_chosen(init):
    init({"prompt": "hi", "chosen": "yes", "rejected": "no"}, "--algo reward_model")
    succeeds("run recipe.toml --dry-run")
    assert recipe()["algo"] == "reward_model"


def test_a_row_that_the_run_will_skip_is_named(init, byte_ckpt):
    write_rows("some.jsonl", [{"messages": CHAT}] * 9)
    Path("some.jsonl").write_text(Path("some.jsonl").read_text() + '{"messages": [\n')
    said = succeeds(f"init --ckpt {byte_ckpt} --dataset-path some.jsonl")
    assert "will skip 1 of the rows of some.jsonl" in said and "10" in said.splitlines()[0]


@pytest.mark.parametrize("lora", ["", "--lora-rank 4"])
def test_the_recipe_holds_what_a_run_would_choose(init, byte_ckpt, lora):
    init({"messages": CHAT}, lora)
    bare = succeeds(f"train --ckpt {byte_ckpt} --dataset-path rows.jsonl {lora} --dry-run")
    for key in ("eval_share", "batch_size", "epochs", "lr"):
        written = re.search(rf"# {key} = (.+)", Path("recipe.toml").read_text())[1]
        assert f"--{key.replace('_', '-')} {written} " in bare
    plan = next(line for line in bare.splitlines() if "learning rate" in line)
    assert plan in succeeds("run recipe.toml --dry-run")


def test_the_recipes_rate_follows_a_flag_that_adds_lora(init):
    init({"messages": CHAT})
    assert "rate of 0.0024 " in succeeds("run recipe.toml --lora-rank 4 --dry-run")


def test_more_epochs_make_the_recipes_run_and_its_decay_longer(init):
    init({"messages": CHAT})
    said = succeeds("run recipe.toml --epochs 9 --dry-run")
    assert "36 steps" in said and "by update 36" in said
