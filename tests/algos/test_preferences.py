"""KTO and reward models learn from labelled replies, and their results can be used."""

import pytest
import torch
import transformers

import areno
from helpers import tiny
from helpers.commands import areno as command
from helpers.commands import lines, succeeds, write_rows
from helpers.marks import slow
from helpers.templates import FAULTS

QUESTIONS = [f"question {number}" for number in range(12)]
PAIRS = [{"prompt": each, "chosen": "1234", "rejected": "none"} for each in QUESTIONS]
LABELLED = [
    {"prompt": pair["prompt"], "completion": pair[side], "label": side == "chosen"}
    for pair in PAIRS
    for side in ("chosen", "rejected")
]


@pytest.mark.parametrize("lora", [{}, {"lora_rank": 4}])
def test_kto_raises_good_replies_and_lowers_bad_ones(project, ckpt, lora):
    settings = {"eval_rows": 4, "max_steps": 10, "lr": 3e-3} | lora
    result = areno.train(algo="kto", ckpt=ckpt, dataset=LABELLED, **settings)
    first, last = result.metrics[0]["eval/loss"], result.metrics[-1]["eval/loss"]
    assert first == pytest.approx(0.5) and last < 0.4


@pytest.mark.parametrize(
    ("label", "cause"), [(None, "Name it with --label-key"), ("maybe", "must be true or false")]
)
def test_kto_names_a_label_that_it_cannot_read(project, ckpt, label, cause, no_weights):
    write_rows("rows.jsonl", [row | {"label": label} for row in LABELLED])
    assert cause in command(f"train --algo kto --ckpt {ckpt} --dataset-path rows.jsonl").output


@pytest.mark.parametrize("ranks", [{}, slow({"world_size": 2, "tp_size": 2})])
def test_a_reward_model_loads_in_transformers_and_rewards_a_run(project, ckpt, ranks):
    settings = {"eval_rows": 4, "max_steps": 12, "lr": 3e-3, "save_path": "scorer"} | ranks
    last = areno.train(algo="reward_model", ckpt=ckpt, dataset=PAIRS, **settings).metrics[-1]
    assert last["eval/pair_accuracy"] == 1 and last["eval/loss"] < 0.3

    scorer = transformers.AutoModelForSequenceClassification.from_pretrained("scorer/final")

    def score(prompt, reply):
        chat = [{"role": "user", "content": prompt}, {"role": "assistant", "content": reply}]
        return scorer(
            **tiny.tokenizer().apply_chat_template(chat, return_tensors="pt")
        ).logits.item()

    margins = torch.tensor([score(each, "1234") - score(each, "none") for each in QUESTIONS[:4]])
    assert -margins.sigmoid().log().mean().item() == pytest.approx(last["eval/loss"], abs=1e-4)

    flags = "--reward-ckpt scorer --max-steps 1 --max-new-tokens 4 --save-path rl"
    succeeds(f"train --ckpt {ckpt} --dataset-path rows.jsonl {flags}")
    assert len({sample["reward"] for sample in lines("rl/samples.jsonl")}) > 1
    assert "reward model" in command("chat --ckpt scorer").output


def test_a_reward_model_resumes_to_the_same_weights(project, ckpt):
    settings = {"algo": "reward_model", "ckpt": ckpt, "dataset": PAIRS, "lr": 1e-3}
    whole = areno.train(**settings, max_steps=3, save_path="whole")
    areno.train(**settings, max_steps=1, save_path="cut")
    resumed = areno.train(**settings, max_steps=3, save_path="cut", resume=True)
    files = [(each.checkpoint / "model.safetensors").read_bytes() for each in (whole, resumed)]
    assert files[0] == files[1]


def test_a_kto_step_of_one_row_does_not_estimate_the_kl_on_its_own_reply(project, ckpt):
    flags = "--batch-size 4 --epochs 4 --lr 1e-2 --no-shuffle --save-path out"
    succeeds(f"train --ckpt {ckpt} --dataset-path {FAULTS / 'kto_one_row_step.jsonl'} {flags}")
    kl = [line["train/kl"] for line in lines("out/metrics.jsonl")]
    assert kl[2::3] == kl[1::3] and max(kl[1::3]) > 0
