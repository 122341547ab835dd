"""A run chooses what the user leaves open, and says what it chose."""

import json
import random
import re
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import areno
from areno.checkpoint.source import Source
from areno.run.defaults import choose_for_model, choose_length, total_steps
from areno.run.recipe import choose_algorithm
from helpers import tiny
from helpers.commands import areno as command
from helpers.commands import lines, succeeds, write_rows

CHAT = [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "yes"}]
SAMPLING = "--reward reward.py --reward-in-process --max-new-tokens 4"


def replies(count):
    return [{"prompt": f"q{n}", "response": f"a{n % 3}"} for n in range(count)]


@pytest.fixture
def train(project, ckpt):
    def train(rows, flags="", model=ckpt, how=succeeds):
        write_rows("given.jsonl", rows)
        return how(f"train --ckpt {model} --dataset-path given.jsonl --save-path out {flags}")

    return train


def chosen(output):
    line = next(line for line in output.splitlines() if line.startswith("Chosen"))
    return dict(re.findall(r"--(\S+) (\S+)", line))


def stored():
    return json.loads(Path("out/config.json").read_text())


def rates():
    return [line["train/lr"] for line in lines("out/metrics.jsonl") if "train/lr" in line]


@pytest.mark.parametrize(
    ("rows", "flags", "algo"),
    [
        (replies(4), "", "sft"),
        ([{"messages": CHAT}] * 4, "", "sft"),
        ([{"q": "a", "said": "b"}] * 4, "--prompt-key q --response-key said", "sft"),
        ([{"prompt": "q", "chosen": "a", "rejected": "b"}] * 4, "", "dpo"),
        ([row | {"label": n % 2} for n, row in enumerate(replies(4))], "", "kto"),
        (
            [{"prompt": "q", "response": r, "label": r == "Yes"} for r in ("Yes", "No")] * 2,
            "",
            "sft",
        ),
        (replies(4), SAMPLING, "gspo"),
        (replies(4), f"{SAMPLING} --grpo-clip-eps 0.1", "gspo"),
        ([{"prompt": "q"}] * 4, "--teacher-ckpt {ckpt}", "distill"),
    ],
)
def test_the_rows_and_the_reward_decide_the_algorithm(train, ckpt, rows, flags, algo):
    output = train(rows, f"--dry-run {flags.format(ckpt=ckpt)}")
    assert f"The algorithm is {algo}, since" in output


def test_prompts_with_short_answers_need_a_reward(train):
    output = train([{"prompt": "2 + 3?", "answer": 5}], how=command).output
    assert output.startswith("Error: A reward is needed")


def test_rows_from_a_generator_choose_the_algorithm_and_are_all_trained(project, ckpt):
    result = areno.train(ckpt=ckpt, dataset=(row for row in replies(16)), epochs=1)
    assert len(result.metrics) == 2


def test_the_rate_follows_the_algorithm_lora_and_the_width(train, tmp_path):
    def rate(rows, flags="", **options):
        return float(chosen(train(rows, f"--dry-run {flags}", **options))["lr"])

    wide = tiny.save(tmp_path / "wide", "llama", hidden_size=1024, num_hidden_layers=1)
    usual = rate(replies(4))
    assert rate(replies(4), model=wide) == pytest.approx(usual / 2, rel=0.05)
    assert rate(replies(4), "--lora-rank 4 --lora-alpha 32") == pytest.approx(10 * usual, rel=0.05)
    assert rate(replies(4), "--lora-rank 4") == pytest.approx(20 * usual, rel=0.05)
    assert rate(replies(4), SAMPLING) < usual / 3


@pytest.mark.parametrize(
    ("flags", "updates"),
    [
        ("--max-steps 32", 32),
        ("--epochs 3", 6),
        ("--epochs 3 --gradient-accumulation-steps 1 --mini-bs 2", 24),
        (f"--algo grpo {SAMPLING} --max-steps 5 --updates-per-rollout 3", 15),
        (f"--algo ppo {SAMPLING} --max-steps 10", 8),
    ],
)
def test_the_schedule_spans_the_run(train, flags, updates):
    train(replies(16), f"--lr 2e-3 {flags}")
    assert stored()["lr_decay_steps"] == updates
    assert max(rates()) > 1.7e-3 and 2e-4 <= rates()[-1] < 3.5e-4


@settings(max_examples=50)
@given(st.integers(1, 10**6), st.integers(1, 64), st.sampled_from(["sft", "dpo", "gspo", "ppo"]))
def test_any_length_gets_a_schedule_that_holds_together(rows, batch, algo):
    flags = {"algo": algo, "ckpt": "any", "dataset_path": "any", "batch_size": batch}
    choose_length(algorithm := choose_algorithm(None, flags), rows, rows // 10, 1)
    config, steps = algorithm.config, total_steps(algorithm.config, rows)
    algorithm.check_length(steps)
    assert 1 <= config.epochs <= 10 and (config.epochs == 1 or rows < 1500)
    assert config.lr_warmup_steps < config.sdk_config().optimizer.lr_decay_steps <= steps


@pytest.mark.parametrize(
    ("rows", "flags", "batch"),
    [(30, "", 8), (5000, "", 16), (30, "--world-size 3", 9), (30, "--world-size 12", 12)],
)
def test_the_batch_follows_the_rows_and_the_replicas(train, rows, flags, batch):
    assert int(chosen(train(replies(rows), f"--dry-run {flags}"))["batch-size"]) == batch


@pytest.mark.parametrize(
    ("algo", "rows", "gpus", "batch"),
    [
        ("gspo", 100, 1, 4),
        ("gspo", 100, 8, 8),
        ("gspo", 1100, 1, 16),
        ("gspo", 7473, 1, 32),
        ("gspo", 7473, 8, 64),
        ("gspo", 10**6, 8, 256),
        ("sft", 3000, 1, 8),
        ("sft", 3000, 8, 32),
    ],
)
def test_gpus_get_full_batches_if_enough_steps_remain(ckpt, algo, rows, gpus, batch):
    flags = {"algo": algo, "ckpt": "any", "dataset_path": "any", "world_size": gpus}
    algorithm = choose_algorithm(None, flags | {"plan_gpu_gb": 80, "dry_run": True})
    choose_for_model(algorithm, Source(ckpt), rows)
    assert algorithm.config.batch_size == batch


def test_online_takes_the_rate_of_any_other_run_and_keeps_it_constant(train, ckpt):
    rate = chosen(train(replies(4), f"{SAMPLING} --lora-rank 2 --dry-run"))["lr"]
    output = succeeds(f"online --ckpt {ckpt} --lora-rank 2 --port 0 --dry-run")
    assert f"Steps of 16 episodes, at a learning rate of {rate}." in output


@pytest.mark.slow
def test_a_real_model_learns_to_extract_fields_with_no_flags(project, smollm):
    rng, rows = random.Random(0), []
    for _ in range(128 + 20):
        name, city = (
            rng.choice(["Ana", "Ben", "Chen", "Dara"]),
            rng.choice(["Oslo", "Lima", "Rome"]),
        )
        record = {"name": name, "city": city, "order": rng.randrange(100, 1000)}
        message = "Hi, {name} here from {city}. Where is order {order}?".format(**record)
        rows.append({"prompt": message, "response": json.dumps(record)})
    run = areno.train(ckpt=smollm, dataset=rows[:128])
    write_rows("new.jsonl", [row | {"answer": row["response"]} for row in rows[128:]])
    flags = "--dataset-path new.jsonl --reward exact_match --max-new-tokens 32 --json"
    assert json.loads(command(f"eval --ckpt {run.path} {flags}").stdout)["rewards_mean"] >= 0.9


def test_a_run_with_no_flags_learns_is_scored_and_stores_what_it_chose(train):
    output = train(replies(128))
    losses = [line["eval/loss"] for line in lines("out/metrics.jsonl") if "eval/loss" in line]
    assert len(losses) == 5 and losses == sorted(losses, reverse=True)
    assert "Warning" not in output and "13 held-out rows" in output
    assert len([*Path("out").glob("step_*")]) == 2
    assert stored()["format_version"] == 2
    assert stored()["given"] == ["algo", "ckpt", "dataset_path", "save_path"]
    assert chosen(output).keys() >= {"lr", "epochs", "batch-size", "dtype", "lr-decay-steps"}
    for name, value in chosen(output).items():
        assert str(stored()[name.replace("-", "_")]) == value


@pytest.mark.parametrize(
    ("rows", "flags", "held_out"),
    [(19, "", 0), (40, "--eval-share 0", 0), (9000, "", 200), (9000, "--max-steps 2", 8)],
)
def test_few_rows_or_steps_hold_few_out(train, rows, flags, held_out):
    assert f"and {held_out} held out" in train(replies(rows), f"--dry-run {flags}")


def test_held_out_rows_that_are_all_too_long_do_not_stop_a_run_that_asked_for_none(train):
    rows = [{"prompt": f"q{n}", "response": "a" * (1 if n == 0 else 99)} for n in range(20)]
    assert "and 0 held out" in train(rows, "--max-context-len 50 --dry-run")


@pytest.mark.parametrize(
    ("recipe", "flags", "steps"),
    [
        ("max_steps = 4\nlr_decay_steps = 4", "--epochs 9", 18),
        ("epochs = 1", "--max-steps 7", 7),
        ("", "--epochs 1 --max-steps 7", 2),
    ],
)
def test_the_length_that_was_given_last_wins(project, ckpt, recipe, flags, steps):
    write_rows("given.jsonl", replies(16))
    Path("r.toml").write_text(f'ckpt = "{ckpt}"\ndataset_path = "given.jsonl"\n{recipe}')
    output = succeeds(f"run r.toml {flags} --dry-run")
    assert f"\n{steps} steps" in output and f"by update {steps}." in output


def test_a_resume_with_more_epochs_goes_on_and_decays_to_its_new_end(train):
    train(replies(16), "--max-steps 4")
    succeeds("train --resume --save-path out --epochs 6")
    assert len(rates()) == stored()["lr_decay_steps"] == 12 and rates()[4] > rates()[3]


def test_a_resume_that_gives_no_length_keeps_the_runs_own(train):
    train(replies(16), "--max-steps 3")
    assert "\n3 steps" in train(replies(16), "--resume --dry-run")


def test_a_resume_that_repeats_one_of_two_limits_drops_the_other(train):
    train(replies(16), "--epochs 1 --max-steps 9")
    assert "9 steps" in succeeds("train --resume --save-path out --max-steps 9 --dry-run")


def test_a_resume_that_starts_a_decay_gets_a_whole_one(train):
    train(replies(16), "--max-steps 3 --lr 0.1 --lr-decay-style constant")
    output = succeeds("train --resume --save-path out --lr-decay-style cosine --dry-run")
    assert "falling to 0.01 by update 3" in output


def test_a_run_resumes_though_the_one_that_it_started_from_has_gone_on(train, ckpt):
    parent = f"train --ckpt {ckpt} --dataset-path rows.jsonl --algo sft --save-path parent --resume"
    succeeds(f"{parent} --max-steps 1")
    train(replies(16), "--lora-rank 2 --max-steps 1", model="parent")
    succeeds(f"{parent} --max-steps 5 --save-interval 1")
    assert [path.name[-1] for path in sorted(Path("parent").glob("step_*"))] == ["1", "4", "5"]
    assert "Resumed" in train(replies(16), "--lora-rank 2 --max-steps 2 --resume", model="parent")


@pytest.mark.parametrize("flag", ["--ckpt", "--lora-adapter-path"])
def test_a_saved_adapter_gets_the_rate_for_its_own_alpha(train, flag):
    first = chosen(train(replies(4), "--lora-rank 2 --lora-alpha 128 --max-steps 1"))
    assert chosen(train(replies(4), f"{flag} out --dry-run"))["lr"] == first["lr"]


def test_rows_that_are_mixed_in_by_weight_are_not_held_out(train):
    write_rows("more.jsonl", [{"prompt": f"m{n}", "response": "b"} for n in range(2000)])
    output = train(replies(40), "--mix 0.25*more.jsonl --dry-run")
    assert "45 rows to train on, and 4 held out" in output


def test_a_flag_replaces_a_recipes_share_with_its_limit(project, ckpt):
    write_rows("given.jsonl", replies(40))
    recipe = f'ckpt = "{ckpt}"\ndataset_path = "given.jsonl"\neval_share = 0.1\neval_rows = 2'
    Path("r.toml").write_text(recipe)
    assert "and 0 held out" in succeeds("run r.toml --eval-share 0 --dry-run")


def test_a_resume_keeps_what_was_chosen_though_the_rule_has_changed(train, monkeypatch):
    train(replies(40), "--max-steps 2")
    before = stored()
    monkeypatch.setattr("areno.run.defaults._REFERENCE_WIDTH", 1)
    monkeypatch.setattr("areno.run.defaults._HELD_OUT_SHARE", 0.5)
    assert "Changed" not in train(replies(40), "--max-steps 2 --resume")
    assert stored() == before


def test_long_rows_are_counted_before_training(project, own_ckpt, shared):
    tiny.edit_json(own_ckpt / "config.json", max_position_embeddings=4096)
    rows = shared / "sft/glaive_toolcall_en_demo.json"
    flags = f"--chat-template {shared}/chat_templates/qwen2_5.jinja --eval-share 0"
    output = succeeds(
        f"train --ckpt {own_ckpt} --dataset-path {rows} {flags} --max-context-len 1500 --epochs 1"
    )
    before, after = (re.search(rf"{verb} (\d+) rows", output) for verb in ("Skipping", "Skipped"))
    assert 100 < int(before[1]) == int(after[1]) and before.start() < output.index("step 1/")
    assert "'tools'" not in output


@pytest.mark.parametrize(("rows", "said"), [(3000, "1000 rows"), (30_000, "about 1")])
def test_the_long_rows_of_a_larger_file_are_counted_or_estimated(train, rows, said):
    given = [{"prompt": f"q{n}", "response": "a" * (1 if n % 3 else 99)} for n in range(rows)]
    assert f"Skipping {said}" in train(given, "--max-context-len 50 --eval-share 0 --dry-run")
