"""Every algorithm trains a tiny model through the command line."""

from pathlib import Path

import pytest
import torch
import transformers

from areno.run.recipe import choose_algorithm
from helpers import tiny
from helpers.commands import areno, lines, succeeds, write_rows
from helpers.marks import slow, spawned

EVAL = "--eval-dataset-path rows.jsonl"
FAST_CRITIC = "--critic-warmup-steps 2 --critic-lr 3e-3"


@pytest.fixture
def train(project, ckpt):
    def train(flags, run=succeeds):
        return run(f"train --ckpt {ckpt} --dataset-path rows.jsonl --save-path out {flags}")

    return train


def column(name):
    return [line[name] for line in lines("out/metrics.jsonl") if name in line]


def chat(question, answer):
    return [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]


@pytest.mark.parametrize(
    "flags",
    [
        "--algo dapo",
        "--algo dr_grpo",
        spawned("--algo rloo"),
        "--algo cispo",
        f"--algo ppo {FAST_CRITIC}",
        slow(f"--algo ppo {FAST_CRITIC} --lora-rank 4"),
        "--algo grpo --lora-rank 4 --kl-loss-coef 0.01",
        "--algo gspo --adam-8bit --optimizer-state-offload cpu",
        "--algo grpo --updates-per-rollout 2 --importance-sampling truncate --entropy-coef 0.001 "
        "--off-policy-mask-threshold 1 --top-k 30",
        "--algo grpo --loss dapo --advantage centred",
    ],
)
def test_a_policy_algorithm_learns(project, flags):
    succeeds(f"run recipe.toml --max-steps 25 {flags}")
    rewards = column("rollout/rewards_mean")
    assert rewards[0] < 0.4 and sum(rewards[-3:]) / 3 > 0.75
    assert set(column("train/logprob_gap_max")) == {0}


@pytest.mark.parametrize("lora", ["", "--lora-rank 4"])
def test_sft_learns(train, lora):
    rows = [{"messages": chat("a", "42")}, {"prompt": "b", "response": "43"}, {"text": "one two"}]
    write_rows("rows.jsonl", rows)
    assert "Held-out loss" in train(f"--algo sft {EVAL} --max-steps 30 --lr 1e-2 {lora}")
    before, *_, after = column("eval/loss")
    assert column("train/loss")[0] == pytest.approx(before, rel=1e-5)
    assert after < before / 2


@pytest.mark.parametrize("flags", ["", "--lora-rank 4", "--ref-ckpt ckpt --label-smoothing 0.05"])
def test_dpo_learns(train, own_ckpt, flags):
    rows = [
        {"prompt": "a", "chosen": "yes", "rejected": "no"},
        {"chosen": chat("b", "yes"), "rejected": chat("b", "never")},
        {"prompt": "c", "chosen": chat("c", "yes")[1:], "rejected": chat("c", "no")[1:]},
    ]
    write_rows("rows.jsonl", rows)
    train(f"--algo dpo {EVAL} --max-steps 12 --batch-size 2 --lr 1e-2 {flags}")
    assert column("eval/pair_accuracy") == [0.5, 1, 1, 1]
    assert column("train/loss")[0] == pytest.approx(0.6931, abs=1e-4)
    # The short last batch is first met after an update: its reference must predate that.
    assert column("train/loss")[1] < 0.68 and column("eval/loss")[-1] < 0.35
    assert column("train/computed_tokens")[0] < 0.6 * column("train/sequence_tokens")[0]


@pytest.mark.parametrize("lora", ["", slow("--lora-rank 4")])
def test_distill_learns(train, ckpt, lora):
    teacher = tiny.oracle(ckpt)
    for layer in teacher.model.layers:
        layer.mlp.down_proj.weight.data.mul_(-1)
    teacher.save_pretrained("teacher")
    train(
        f"--algo distill --teacher-ckpt teacher {EVAL} --max-steps 40 --max-new-tokens 4 "
        f"--lr 3e-3 --n-samples 8 {lora}"
    )
    during = column("rollout/reverse_kl")
    assert sum(during[-5:]) < 0.7 * sum(during[:5]) and len(column("eval/reverse_kl")) == 5


def test_the_research_examples_are_short_and_learn(project, root):
    folder = root / "examples/research"
    assert all(len(path.read_text().splitlines()) < 25 for path in folder.glob("*.py"))
    with Path("recipe.toml").open("a") as recipe:
        recipe.write(f'loss = "{folder}/loss.py:soft_clip"\n[loss_params]\nbonus = 0.001\n')
    advantage = f'--advantage {folder}/advantage.py:fading --advantage-params {{"decay":0.9}}'
    succeeds(f"run recipe.toml --max-steps 20 {advantage}")
    assert column("rollout/rewards_mean")[-1] > 0.75
    assert column("train/entropy")[-1] < column("train/entropy")[0]


def test_dpo_evaluates_the_loss_that_it_trains(train):
    write_rows("rows.jsonl", [{"prompt": "a", "chosen": "yes", "rejected": "no"}])
    train(f"--algo dpo {EVAL} --max-steps 2 --eval-interval 1 --lr 1e-2 --label-smoothing 0.3")
    assert column("eval/loss")[:2] == pytest.approx(column("train/loss"), abs=1e-4)


def test_dpo_keeps_its_reference_when_resumed_with_smaller_batches(train, ckpt):
    write_rows("rows.jsonl", [{"prompt": "a", "chosen": "yes", "rejected": "no"}] * 20)
    train("--algo dpo --max-steps 2 --batch-size 8 --lr 1e-2")
    train("--algo dpo --max-steps 3 --batch-size 1 --lr 1e-2 --resume")
    assert column("train/loss")[2] < 0.68  # against itself, it would be log 2


def test_dpo_refuses_chats_that_ask_different_things(train):
    write_rows("rows.jsonl", [{"chosen": chat("a", "yes"), "rejected": chat("b", "no")}])
    assert "line 1: the chats must start alike" in train("--algo dpo", areno).output


@pytest.mark.parametrize("result", ["dict(enumerate(s))", "[1]", "[[1, 2, 3, 4, 5]] * len(s)"])
def test_advantages_of_the_wrong_shape_are_refused(project, result):
    Path("mine.py").write_text(f"def mine(s): return {result}")
    assert "Error: An advantage" in areno("run recipe.toml --advantage mine.py:mine").output


def test_the_reference_stays_where_the_run_began(project):
    succeeds("run recipe.toml --max-steps 3 --use-kl-loss --temperature 0.7 --lora-rank 2")
    first, *later = column("train/kl")
    assert first == 0 < min(later)


def test_ppo_warms_the_critic_up_first(project):
    succeeds(
        "run recipe.toml --algo ppo --max-steps 7 --critic-warmup-steps 6 --critic-lr 3e-3 "
        "--lr-warmup-steps 9"
    )
    assert set(column("critic/lr")) == {3e-3}
    assert len(column("train/loss")) == 1 and column("train/kl") == [0]
    values = column("critic/value_mean")
    assert values[0] == 0 and values[-1] == pytest.approx(0.22, abs=0.15)


def test_dapo_tries_a_bounded_number_of_batches(project):
    Path("reward.py").write_text(
        "def reward_fn(row, texts): return [n * ('5' in row['prompt']) for n in range(len(texts))]"
    )
    succeeds(
        "run recipe.toml --algo dapo --epochs 1 --batch-size 1 --no-shuffle --max-sampling-tries 4"
    )
    steps = [sample["step"] for sample in lines("out/samples.jsonl")]
    assert [steps.count(step) // 8 for step in (1, 2, 3)] == [4, 2, 4]
    assert column("rollout/kept_groups") == [0, 1, 0]


def test_dapos_penalty_grows_over_the_buffer(project):
    flags = {"algo": "dapo", "max_new_tokens": 20}
    config = choose_algorithm(project / "recipe.toml", flags).config
    assert [config.length_penalty(n) for n in (1, 16, 17, 20)] == [0, 0, 0.25, 1]


def test_a_reward_model_scores_the_rendered_chat(train, ckpt):
    torch.manual_seed(0)
    reward_model = transformers.AutoModelForSequenceClassification.from_pretrained(
        ckpt, num_labels=1
    )
    reward_model.save_pretrained("reward_model")
    tiny.tokenizer().save_pretrained("reward_model")
    train(
        "--algo ppo --reward-ckpt reward_model --critic-ckpt reward_model --critic-warmup-steps 0 "
        "--max-steps 1 --max-new-tokens 3"
    )
    # A marker that the model has sampled is shown to the reward model as plain text.
    sample = next(each for each in lines("out/samples.jsonl") if "<|" not in each["completion"])
    inputs = tiny.tokenizer().apply_chat_template(chat(sample["prompt"], sample["completion"]))
    expected = reward_model(torch.tensor([inputs["input_ids"]])).logits.item()
    assert sample["reward"] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("algo", "answers"),
    [("sft", {"response": "yes"}), ("dpo", {"chosen": "yes", "rejected": "no"})],
)
def test_over_long_rows_are_dropped_and_counted_and_none_left_is_an_error(train, algo, answers):
    long, flags = {"prompt": "x" * 100, **answers}, f"--algo {algo} --max-context-len 64 --epochs 1"
    write_rows("rows.jsonl", [long, long])
    result = train(flags, areno)
    assert result.exit_code == 1 and "Every row" in result.output
    write_rows("rows.jsonl", [long, {"prompt": "x", **answers}])
    assert "Skipped 1 rows" in train(flags)
    assert column("train/loss")[0] > 0.5


REWARD = "--reward-fn-path reward.py"
WARMING_UP = f"--algo ppo {REWARD} --critic-warmup-steps 20"


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--algo dpo --reward math", "--reward does not apply to dpo"),
        (f"--algo ppo {REWARD} --advantage centred", "--advantage does not apply to ppo"),
        (
            f"{REWARD} --importance-sampling none --importance-cap 3",
            "--importance-cap has no effect",
        ),
        (f'{REWARD} --loss grpo --loss-params {{"eps":1}}', "unexpected keyword argument 'eps'"),
        (f"{REWARD} --loss none.py:mine", "loss file none.py does not exist"),
        (f"{REWARD} --loss dpo", "reads pairs"),
        (f"{REWARD} --advantage centered", "Did you mean 'centred'?"),
        (f"{REWARD} --lora-alpha 8", "--lora-rank"),
        (f"{REWARD} --lora-rank 2 --lora-target-modules q_proj,v_prj", "Did you mean 'v_proj'?"),
        (f"{REWARD} --lora-adapter-path .", "not a LoRA adapter"),
        (f"{WARMING_UP} --max-steps 5", "warm-up"),
        (f"{WARMING_UP} --max-steps 5 --dry-run", "warm-up"),
        (f"{WARMING_UP} --epochs 2", "All 6 steps"),
        (f"--algo dr_grpo {REWARD} --loss dr_grpo", "max_new_tokens"),
        (f"{REWARD} --advantage centred --n-samples 1", "at least 2"),
        (f"--algo dapo {REWARD} --overlong-buffer 0 --overlong-penalty 2", "has no effect"),
        ("--algo distill --teacher-ckpt ckpt --top-p 0.5", "whole distribution"),
        ("--algo grpo", "A reward is needed"),
        ("--algo grpo --reward-ckpt ckpt", "is no reward model"),
        ("--algo distill", "--teacher-ckpt is required"),
        ("--algo distill --teacher-ckpt HuggingFaceTB/SmolLM2-135M-Instruct", "another tokenizer"),
        ("--algo sft --prompt-key answer --text-key text", "no value under 'text'"),
        ("--algo dpo", "line 1: no 'chosen' key"),
    ],
)
def test_what_cannot_work_is_refused_by_name(train, own_ckpt, no_weights, flags, words):
    result = train(flags, areno)
    assert result.exit_code == 1 and words in result.output
