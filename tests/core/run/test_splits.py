"""A mix, a row limit and a held-out share choose the rows that a run trains on."""

import random
from collections import Counter

import pytest

import areno
from areno.checkpoint.source import Source
from areno.run.recipe import choose_algorithm
from areno.run.splits import checked_splits
from helpers.commands import areno as command
from helpers.commands import lines, succeeds, write_rows
from helpers.rows import reply, user

RUN = "run recipe.toml --reward-in-process --n-samples 2 --max-new-tokens 1 --epochs 1"


def prompts(split, run="out"):
    samples = (s for s in lines(f"{run}/samples.jsonl") if s["split"] == split)
    return Counter(s["prompt"] for s in samples)


@pytest.fixture(autouse=True)
def other(project):
    write_rows("other.jsonl", [{"question": f"other {number}"} for number in range(4)])


@pytest.mark.parametrize(("mix", "times"), [("", [1] * 4), ("0.2*", [1, 1]), ("1*", [2, 2, 3, 3])])
def test_a_weight_is_the_rows_for_each_of_the_main_dataset(mix, times):
    succeeds(f"{RUN} --mix {mix}other.jsonl")
    found = {prompt: count // 2 for prompt, count in prompts("train").items()}
    assert [found.pop(f"question {number}") for number in range(10)] == [1] * 10
    assert sorted(found.values()) == times


def test_held_out_rows_are_random_the_same_for_any_seed_and_never_trained():
    for seed in (1, 2):
        succeeds(f"{RUN} --mix 2*other.jsonl --eval-share 0.3 --seed {seed} --save-path {seed}")
    held, trained = {*prompts("eval", 1)}, {*prompts("train", 1)}
    assert held == {*prompts("eval", 2)} != {f"question {number}" for number in range(4)}
    assert len(held) == 4 and len(trained) == 10 and not held & trained


def pair(prompt, number):
    """Returns a pair whose replies are its own, in each of the layouts by turns."""
    good, bad = reply(f"good {number}"), reply(f"bad {number}")
    return [
        {"prompt": prompt, "chosen": good["content"], "rejected": bad["content"]},
        {"prompt": [user(prompt)], "chosen": [good], "rejected": [bad]},
        {"chosen": [user(prompt), good], "rejected": [user(prompt), bad]},
        {"messages": [user(prompt), good], "rejected": [bad]},
    ][number % 4]


def split_prompts(ckpt, asked, **settings):
    write_rows("asked.jsonl", [pair(prompt, number) for number, prompt in enumerate(asked)])
    settings |= {"algo": "dpo", "ckpt": str(ckpt), "dataset_path": "asked.jsonl"}
    splits = checked_splits(choose_algorithm(None, settings), lambda: Source(str(ckpt)))
    return [[asked[index] for index in split.indices] for split in splits]


@pytest.mark.parametrize("seed", range(10))
def test_a_held_out_prompt_takes_all_its_rows_with_it(ckpt, seed):
    draw = random.Random(seed)
    asked = [f"question {number}" for number in range(40) for _ in range(draw.randint(1, 4))]
    draw.shuffle(asked)
    most = draw.choice([None, 7])
    trained, held = split_prompts(ckpt, asked, eval_share=0.2, eval_rows=most)
    assert sorted(trained + held) == sorted(asked) and not {*trained} & {*held}
    assert 0 <= (most or round(0.2 * len(asked))) - len(held) < 4


def test_a_prompt_with_too_many_rows_to_hold_out_is_split(ckpt):
    trained, held = split_prompts(ckpt, ["Write a poem."] * 20, eval_share=0.2)
    assert (len(trained), len(held)) == (16, 4)


def test_a_row_limit_applies_to_each_dataset():
    succeeds(f"{RUN} --mix other.jsonl --max-rows 2")
    assert {*prompts("train")} == {"question 0", "question 1", "other 0", "other 1"}


def test_a_fault_in_a_mixed_file_is_named_by_that_files_line():
    write_rows("other.jsonl", [{"prompt": "a"}, {"prompt": 7.5, "messages": 3}])
    assert "other.jsonl, line 2" in succeeds(f"{RUN} --mix other.jsonl --dry-run")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--mix 0*other.jsonl", "a weight above 0"),
        ("--mix absent.jsonl", "absent.jsonl"),
        ("--eval-share 0.99", "leaves none of 10 rows"),
        ("--eval-share 0.1 --eval-dataset-path other.jsonl", "--eval-share"),
    ],
)
def test_a_split_that_cannot_be_made_is_refused(flags, cause, no_weights):
    result = command(f"{RUN} {flags}")
    assert result.exit_code and cause in result.output


def test_a_resume_refuses_another_mix():
    succeeds(f"{RUN} --mix other.jsonl --max-steps 1")
    assert "--mix" in command(f"{RUN} --mix 2*other.jsonl --resume").output


def test_a_callback_sees_every_line_and_can_stop_the_run():
    seen = []
    callbacks = [seen.append, lambda line: line["step"] == 2]
    result = areno.train("recipe.toml", eval_rows=2, max_steps=9, callbacks=callbacks)
    assert seen[:2] == result.metrics[:2] and [line["step"] for line in seen] == [0, 1, 2]
    assert result.metrics[2].items() > seen[2].items() and "eval/rewards_mean" in result.metrics[2]
    assert result.checkpoint.resolve().name == "step_000002"


def test_a_run_stops_early_once_its_evaluations_stall():
    output = succeeds(
        f"{RUN} --lr 0 --eval-rows 2 --batch-size 1 --eval-interval 1 --early-stopping-patience 2"
    )
    assert lines("out/metrics.jsonl")[-1]["step"] == 2 and "early" in output


@pytest.mark.parametrize(
    ("algo", "columns"),
    [
        ("sft", {"response": "42"}),
        ("dpo", {"chosen": "42", "rejected": "no"}),
        ("kto", {"response": "42", "label": True}),
    ],
)
def test_a_reward_scores_an_offline_runs_answers(ckpt, algo, columns):
    def starts_right(record):
        return float(record.completion[:1] == record.answer[:1])

    result = areno.train(
        **{"algo": algo, "ckpt": ckpt, "max_steps": 20, "lr": 1e-2, "eval_rows": 2},
        dataset=[{"prompt": f"question {number}"} | columns for number in range(10)],
        eval_reward=starts_right,
        eval_max_new_tokens=3,
    )
    assert [result.metrics[index]["eval/rewards_mean"] for index in (0, -1)] == [0, 1]
    assert {sample["answer"] for sample in lines(result.path / "samples.jsonl")} == {"42"}
