"""Several columns are a JSON response, and the `fields` reward scores each of them."""

import json
import re
from pathlib import Path

import pytest

import areno
from areno.data.layouts import ColumnMapper
from areno.plugin import RewardRecord
from areno_algos.fields_reward import FIELDS
from helpers.commands import areno as command
from helpers.commands import lines, succeeds, write_rows
from helpers.rows import as_table, reply, user
from helpers.templates import FAULTS

ANSWER = {"city": "São Paulo", "count": "3", "code": "007", "note": None}


def score(text, answer=ANSWER):
    return FIELDS(RewardRecord(prompt="", completion=text, answer=json.dumps(answer)))


def test_several_columns_are_an_object_in_the_order_named():
    written = {"Message": "Hi", "Code": "007", " City": "São Paulo ", "Note": " ", "Topic": "A"}
    row = ColumnMapper({"prompt": "topic,note,message", "response": "City, Code,Note"})(written)
    assert row["prompt"] == "A\n\nHi"
    assert row["response"] == '{"City": "São Paulo", "Code": "007", "Note": null}'
    assert ColumnMapper({"response": "a, b"})({"a, b": "whole", "a": 1})["response"] == "whole"


def test_a_field_may_be_missing_nested_or_called_label_or_answer(project, ckpt):
    rows = [
        {"text": f"t{n}", "label": n % 2 == 0, "answer": "a", "to": {"n": n}} for n in range(24)
    ]
    write_rows("rows.jsonl", [*rows[1:], {"text": "last", "answer": "b"}])
    line = f"train --dry-run --ckpt {ckpt} --dataset-path rows.jsonl --prompt-key text"
    output = succeeds(f"{line} --response-key label,answer,to.n")
    assert "is sft" in output and "Skip" not in output and "--eval-reward fields" in output
    row = ColumnMapper({"response": "label,answer,to.n"}, as_questions=True)({"answer": "b"})
    assert row["answer"] == '{"label": null, "answer": "b", "to.n": null}'
    output = command(f"{line} --response-key lable,answer").output
    assert "No row has a value under 'lable' (--response-key). Did you mean" in output


def test_numbers_are_compared_by_value_and_texts_as_they_are():
    result = score(
        '{"a": 0.00001, "b": "1.1", "c": 1.1}', {"a": "0.00001", "b": "1.10", "c": "1.10"}
    )
    assert (result["a"], result["b"], result["c"]) == (1, 0, 1)


@pytest.mark.parametrize(
    "written",
    [
        {"input": "q", "output": "a"},
        {"Context": "q", "Response": "a"},
        {"inputs": "q", "targets": "a"},
        {"user": "q", "assistant": "a"},
    ],
)
def test_a_usual_pair_of_columns_is_a_prompt_and_a_response(written):
    row = ColumnMapper()(written)
    assert (row["prompt"], row["response"]) == ("q", "a")


@pytest.mark.parametrize(
    ("text", "right"),
    [
        ('{"note": "", "code": "007", "count": 3.0, "city": " São  Paulo"}', {*ANSWER}),
        ('```json\n{"city": "São Paulo", "count": 3, "code": 7}\n```', {"city", "count", "note"}),
        ('{"city": "são paulo", "count": [3], "code": "007", "note": "none"}', {"code"}),
        ("São Paulo, 3, 007", set()),
        ('{"city": "São Paulo", "count": 3', set()),
        ('{"city": ' + "[" * 900 + "]" * 900 + "}", {"note"}),
    ],
)
def test_the_score_is_the_share_of_right_fields(text, right):
    assert score(text) == {"score": len(right) / 4} | {name: name in right for name in ANSWER}


def test_nested_fields_and_one_called_score_are_scored_apart():
    answer = {"score": 5, "to": {"city": "Rome", "tags": ["a", "b"]}}
    result = score('{"score": "5", "to": {"city": "Rome", "tags": ["b", "a"]}}', answer)
    assert result == {"score": 2 / 3, "score (field)": 1, "to.city": 1, "to.tags": 0}


def test_a_run_and_eval_show_each_fields_accuracy(project, byte_ckpt):
    # A tiny model learns the constant field, and cannot know the other.
    rows = [{"text in": f"q{n}", "k": "x", "n": str(n * 7919)} for n in range(20)]
    Path("a.csv").write_text(as_table(rows).replace("text in", "message"))
    data = "--dataset-path a.csv --prompt-key message --response-key k --response-key n"
    output = succeeds(f"train --ckpt {byte_ckpt} {data} --lr 1e-2 --max-steps 80 --save-path run")
    assert "k 0.000, n 0.000" in output and "k 1.000, n 0.000" in output
    assert "Not used" not in output
    assert lines("run/metrics.jsonl")[-1]["eval/reward_details/fields/k"] == 1
    output = succeeds(
        f"eval --ckpt run {data} --reward fields --max-new-tokens 30 --output seen.jsonl"
    )
    replies = [line["completion"] for line in lines("seen.jsonl")]
    share = sum(bool(re.fullmatch(r'{"k": "x", "n": "\d+"}', text)) for text in replies) / 20
    assert f"  k {share:.3f}" in output and share > 0.5


def test_too_few_rows_to_hold_out_still_train_and_a_recipe_lists_columns(project, byte_ckpt):
    rows = [{"prompt": "q", "a": "1", "b": "2"}] * 3
    result = areno.train(ckpt=byte_ckpt, dataset=rows, response_key=["a", "b"], max_steps=1)
    assert result.metrics[-1]["train/loss"] > 0


def test_rows_without_an_object_are_refused_before_any_weights(project, ckpt, no_weights):
    output = command(f"eval --ckpt {ckpt} --dataset-path rows.jsonl --reward fields").output
    assert "line 1" in output and "not a JSON object" in output


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "q", "response": "WANTED"},
        {"prompt": "q", "completion": [reply("WANTED")]},
        {"chosen": [user("q"), reply("WANTED")], "rejected": [user("q"), reply("no")]},
    ],
)
def test_eval_takes_a_rows_reply_as_its_answer(project, ckpt, row):
    write_rows("rows.jsonl", [row])
    Path("check.py").write_text("def reward_fn(record): return record.answer == 'WANTED'")
    flags = "--reward exact_match --reward check.py --max-new-tokens 2"
    output = succeeds(f"eval --ckpt {ckpt} --dataset-path rows.jsonl {flags}")
    assert "Mean reward 1.000" in output and "'response'" not in output


def test_a_trl_reward_gets_none_for_a_column_that_its_row_lacks(project):
    write_rows("code.jsonl", [{"prompt": "Write it", "tests": "assert f()"}])
    Path("reward.py").write_text(
        "def reward_fn(completions, answer, tests):\n"
        "    return [(a is None) + 2 * (t is None) for a, t in zip(answer, tests)]"
    )
    succeeds(
        f"run recipe.toml --dataset-path {FAULTS}/mix_missing_columns.jsonl --mix code.jsonl "
        "--epochs 1"
    )
    seen = {(line["prompt"] == "Write it", line["reward"]) for line in lines("out/samples.jsonl")}
    assert seen == {(True, 1), (False, 2)}


def test_kto_reads_a_pair_as_a_good_row_and_a_bad_one(project, ckpt):
    pairs = lines(FAULTS / "kto_pairs.jsonl")
    labelled = [
        {"prompt": pair["prompt"], "response": pair[side], "label": side == "chosen"}
        for pair in pairs
        for side in ("chosen", "rejected")
    ]
    settings = {"algo": "kto", "ckpt": ckpt, "shuffle": False, "max_steps": 4, "lr": 3e-3}
    first = areno.train(dataset=pairs, batch_size=2, save_path="a", **settings)
    second = areno.train(dataset=labelled, batch_size=4, save_path="b", **settings)
    losses = [[line["train/loss"] for line in run.metrics] for run in (first, second)]
    assert losses[0] == losses[1] and losses[0][-1] < 0.5


@pytest.mark.slow
def test_the_tutorials_workbook_is_learned_with_no_rate(project, root, smollm):
    rows = f"--dataset-path {root}/examples/extraction/orders.xlsx --prompt-key message"
    succeeds(
        f"train --ckpt {smollm} {rows} --response-key order,item,count,city,problem --save-path a"
    )
    scores = [line["eval/rewards_mean"] for line in lines("a/metrics.jsonl") if "eval/rows" in line]
    assert scores[0] < 0.1 and scores[-1] > 0.9
