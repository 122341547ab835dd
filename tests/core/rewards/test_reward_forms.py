"""A reward gets what its form expects, and a right answer scores as right."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers

import areno as sdk
from areno.api.roles import ModelRole
from areno.rewards.forms import form_of
from areno.rollout import collector
from areno.run import dry_run
from helpers import templates, tiny
from helpers.commands import areno, lines, succeeds, write_rows
from helpers.rows import reply, user
from helpers.templates import FAULTS

ONE_STEP = "run recipe.toml --max-steps 1 --batch-size 1 --n-samples 2 --no-shuffle"


@pytest.fixture
def reward_for(project, byte_ckpt, monkeypatch, no_weights):
    """Returns the output of a dry run in which the model is taken to have said `said`."""

    def run(said, flags, ckpt=byte_ckpt, how=succeeds):
        for module in (collector, dry_run):
            monkeypatch.setattr(module, "MADE_UP_ANSWER", said)
        return how(f"train --ckpt {ckpt} --dry-run --reward-in-process {flags}")

    return run


@pytest.mark.parametrize("key", ["", "--answer-key reward_model.ground_truth"])
@pytest.mark.parametrize("reward", ["math", "exact_match", FAULTS / "reward_verl_form.py"])
def test_verls_layout_is_read_as_it_is(reward_for, reward, key):
    flags = f"--dataset-path {FAULTS}/nested_answer.parquet --reward {reward} {key}"
    assert "': 1 (" in reward_for("1", flags) and "': 0 (" in reward_for("2", flags)


def test_an_answer_that_a_stock_reward_cannot_read_is_refused_before_training(reward_for):
    flags = f"--dataset-path {FAULTS}/nested_answer.parquet --reward math --answer-key reward_model"
    result = reward_for("1", flags, how=areno)
    assert result.exit_code == 1 and "--answer-key COLUMN.KEY" in result.output
    prose = "First we look at what is asked and then we find that nothing can be said"
    write_rows("rows.jsonl", [{"prompt": "q", "answer": prose if n == 4 else n} for n in range(9)])
    output = reward_for("1", "--dataset-path rows.jsonl --reward math")
    assert "line 5: the row's answer is not mathematics" in output and "8 rows to train" in output


def test_an_answer_that_may_be_a_decimal_or_a_list_is_a_faulty_row(reward_for):
    result = reward_for("1", f"--dataset-path {FAULTS}/decimal_comma.csv --reward math", how=areno)
    assert result.exit_code == 1 and "line 2: the row's answer is ambiguous" in result.output


def test_a_reward_can_see_the_reasoning_that_the_template_opened(reward_for, tmp_path):
    ckpt = templates.save(tmp_path / "r1", "deepseek_r1_distill")
    flags = (
        "--dataset-path rows.jsonl --reward trl.rewards:think_format_reward --reward regex=^<think>"
    )
    output = reward_for("hm\n</think>\n4", flags, ckpt)
    assert "': 2 (" in output
    assert "': 0 (" in reward_for("hm\n</think>\n4", f"{flags} --no-reward-whole-turn", ckpt)


def test_an_openrlhf_function_gets_the_query_the_prompt_and_the_label(reward_for):
    flags = f"--dataset-path rows.jsonl --reward-fn-path {FAULTS}/reward_openrlhf_form.py"
    assert "': 1 (" in reward_for("007", flags) and "': 0 (" in reward_for("008", flags)
    Path("own.py").write_text(
        "def reward_func(queries, prompts, labels):\n"
        "    assert prompts[0].endswith('assistant\\n') and queries[0] == prompts[0] + 'hi'\n"
        "    return [3] * len(queries)"
    )
    assert "': 3 (" in reward_for("hi", "--dataset-path rows.jsonl --reward own.py")


@pytest.mark.parametrize(
    "source",
    [
        "def reward_fn(record): return {'score': 2, 'why': 'short', 'n': torch.tensor(5)}",
        "def compute_score(data_source, solution_str, ground_truth, extra_info=None):\n"
        "    return {'score': 2, 'why': 'short', 'n': 5}",
        "def reward_fn(completions, **kw): return [{'score': 2, 'why': 'short', 'n': 5}] * 2",
        "def reward_func(queries, prompts, labels):\n"
        "    logs = {'why': 'short', 'n': torch.tensor([5, 5])}\n"
        "    return {'rewards': torch.tensor([2.0, 2.0]), 'extra_logs': logs}",
    ],
)
def test_fields_beside_a_score_are_logged_with_the_sample(project, source):
    Path("reward.py").write_text(f"import torch\n{source}")
    succeeds(ONE_STEP)
    logged = [(line["reward"], line["reward_details"]) for line in lines("out/samples.jsonl")]
    assert logged == [(2, {"reward": {"why": "short", "n": 5}})] * 2


@pytest.mark.parametrize(
    ("parameters", "form"),
    [
        ("record", "record"),
        ("record, ground_truth=None", "record"),
        ("episodes", "records"),
        ("example, completions, **kw", "group"),
        ("data, completions, **kw", "group"),
        ("answer, completions", "group"),
        ("answer, completions, **kw", "trl"),
        ("completions, ground_truth, **kw", "trl"),
        ("prompts, completions, answer", "trl"),
        ("predict_str, ground_truth", "verl"),
        ("data_source, solution_str, ground_truth, extra_info", "verl"),
        ("queries, prompts, labels", "openrlhf"),
    ],
)
def test_the_signature_and_the_columns_decide_the_form(parameters, form):
    assert form_of(eval(f"lambda {parameters}: 0"), "f", {"prompt", "answer"}) == form


def test_a_type_error_in_training_is_not_answered_with_another_form(project):
    Path("reward.py").write_text(
        "def reward_fn(completions, trainer_state, **kw):\n"
        "    print(type(completions[0]).__name__, file=open('calls', 'a'))\n"
        "    return [len(text) + (None if trainer_state.max_steps else 0) for text in completions]"
    )
    assert "TypeError" in areno(f"{ONE_STEP} --reward-workers 2 --batch-size 4").output
    assert set(Path("calls").read_text().split()) == {"str"}


def test_a_record_has_the_rows_tools_and_the_replys_calls(reward_for):
    function = {"name": "f", "arguments": {"x": 1}}
    tool = {"type": "function", "function": {"name": "f"}}
    chat = [user("q"), reply("") | {"tool_calls": [function]}]
    write_rows("rows.jsonl", [{"messages": chat, "tools": [tool]}])
    Path("own.py").write_text(
        f"def reward_fn(r):\n    assert r.tools == {[tool]}\n"
        "    return 10 * r.tool_calls.count({'name': 'f', 'arguments': '{\"x\": 1}'})"
    )
    flags = "--dataset-path rows.jsonl --reward own.py --reward tool_call"
    call = f"<tool_call>\n{json.dumps(function)}\n</tool_call>"
    assert "': 11 (" in reward_for(f"Let me see.\n{call}", flags)
    assert "': 10 (" in reward_for(call + call.replace('"f"', '"made_up"'), flags)
    assert "': 0 (" in reward_for(call.replace("1", "2"), flags)


def test_a_reward_model_that_pads_with_its_eos_is_read_where_transformers_reads_it(ckpt, tmp_path):
    torch.manual_seed(0)
    kind = transformers.AutoModelForSequenceClassification
    model = kind.from_pretrained(ckpt, num_labels=1, pad_token_id=tiny.EOS).eval()
    model.save_pretrained(tmp_path)
    rows = [[5, tiny.EOS, 6, 7, tiny.EOS], [5, 6, 7]]
    with sdk.Trainer(1, ckpt) as trainer:
        trainer.ensure_roles({"reward": ModelRole("reward", str(tmp_path), False)})
        scores = trainer.score_rewards("reward", rows)
    assert scores == pytest.approx([model(torch.tensor([r])).logits.item() for r in rows], abs=1e-5)


@pytest.mark.parametrize("name", ["lr=1e-5", "2*a=b.py"])
def test_a_recipe_runs_in_a_folder_of_any_name(project, name):
    Path(name).mkdir()
    for file in ("recipe.toml", "rows.jsonl", "reward.py"):
        shutil.move(file, name)
    with Path(name, "recipe.toml").open("a") as file:
        file.write('reward = ["2*reward.py:reward_fn", "regex=a=b.py"]')
    assert "0.75 (reward 0.25, reward_2 0.25, regex 0)" in succeeds(
        f"run {name}/recipe.toml --dry-run"
    )
