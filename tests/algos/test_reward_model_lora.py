"""A reward model trains with LoRA, into an adapter that `peft` and every command can use."""

import json
from pathlib import Path

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

from helpers import tiny
from helpers.adapters import peft_adapter
from helpers.commands import areno, lines, saved_state, succeeds, write_rows
from helpers.marks import slow
from helpers.quantized import ALIGNED

PAIRS = [{"prompt": f"question {n}", "chosen": "1234", "rejected": "none"} for n in range(12)]
TRAIN = "train --algo reward_model --dataset-path pairs.jsonl --eval-rows 4 --lr 3e-3"


@pytest.fixture(autouse=True)
def pairs(project):
    write_rows("pairs.jsonl", PAIRS)


def in_peft(folder):
    kind = peft.AutoPeftModelForSequenceClassification
    return kind.from_pretrained(folder, num_labels=1, pad_token_id=tiny.EOS)


def score(model, prompt, reply, tokenizer=None):
    chat = [{"role": "user", "content": prompt}, {"role": "assistant", "content": reply}]
    inputs = (tokenizer or tiny.tokenizer()).apply_chat_template(chat, return_tensors="pt")
    return model(**inputs).logits.item()


def assert_has_the_runs_loss(model, run, tokenizer=None):
    chosen, rejected = (
        torch.tensor([score(model, pair["prompt"], pair[side], tokenizer) for pair in PAIRS[:4]])
        for side in ("chosen", "rejected")
    )
    expected = -(chosen - rejected).sigmoid().log().mean().item()
    assert lines(f"{run}/metrics.jsonl")[-1]["eval/loss"] == pytest.approx(expected, abs=1e-5)
    assert expected < 0.6


def merged(run):
    succeeds(f"export {run}/final merged --merge")
    kind = transformers.AutoModelForSequenceClassification
    model, report = kind.from_pretrained("merged", output_loading_info=True)
    assert not any(report.values()) and type(model).__name__ == model.config.architectures[0]
    return model


@pytest.mark.parametrize(
    ("variant", "flags"),
    [
        ("qwen3", ""),
        ("llama3", "--lora-target-modules q_proj,embed_tokens --lora-modules-to-save norm"),
        ("llama", "--lora-trainable-tokens 1 --model-impl transformers"),
        slow("qwen3", "--tp-size 2"),
        slow("qwen3", "--world-size 2 --fsdp"),
    ],
)
def test_the_adapter_scores_the_same_in_peft_and_merged(checkpoints, variant, flags):
    run = f"--ckpt {checkpoints(variant)} --lora-rank 8 --max-steps 12 --save-path out"
    succeeds(f"{TRAIN} {run} {flags}")
    assert json.loads(Path("out/final/adapter_config.json").read_text())["task_type"] == "SEQ_CLS"
    assert_has_the_runs_loss(in_peft("out/final"), "out")
    assert_has_the_runs_loss(merged("out"), "out")


def test_it_trains_over_quantized_weights(tmp_path):
    base = tiny.save(tmp_path / "base", "llama3", **ALIGNED)
    succeeds(f"{TRAIN} --ckpt {base} --lora-rank 8 --quantize nf4 --max-steps 8 --save-path out")
    assert_has_the_runs_loss(merged("out"), "out")


def test_it_learns_added_tokens(ckpt):
    succeeds(f"{TRAIN} --ckpt {ckpt} --lora-rank 8 --add-tokens 1234 --max-steps 8 --save-path out")
    model = merged("out")
    assert_has_the_runs_loss(model, "out", transformers.AutoTokenizer.from_pretrained("merged"))
    assert model.config.vocab_size == tiny.VOCAB + 1


def test_it_resumes_to_the_bit_and_rewards_a_run(ckpt):
    run = f"{TRAIN} --ckpt {ckpt} --lora-rank 8 --lr-decay-steps 3 --resume --save-path"
    succeeds(f"{run} unbroken --max-steps 3")
    for steps in (1, 3):
        succeeds(f"{run} scorer --max-steps {steps}")
    ours, unbroken = (
        saved_state(name) | load_file(Path(name, "final/adapter_model.safetensors"))
        for name in ("scorer", "unbroken")
    )
    torch.testing.assert_close(ours, unbroken, rtol=0, atol=0)

    flags = "--reward-ckpt scorer/final --max-steps 1 --max-new-tokens 4 --save-path rl"
    succeeds(f"train --ckpt {ckpt} --dataset-path rows.jsonl {flags}")
    theirs = in_peft("scorer/final")
    samples = [each for each in lines("rl/samples.jsonl") if "<|" not in each["completion"]]
    expected = [score(theirs, each["prompt"], each["completion"]) for each in samples]
    assert [each["reward"] for each in samples] == pytest.approx(expected, abs=1e-5)
    assert max(expected) - min(expected) > 1e-2
    assert "is a reward model" in areno("chat --ckpt scorer").output


def test_it_goes_on_from_a_language_models_adapter_and_from_its_own(ckpt):
    peft_adapter(tiny.oracle(ckpt), "sft", target_modules=["q_proj"], modules_to_save=["lm_head"])
    succeeds(f"{TRAIN} --ckpt sft --max-steps 8 --save-path first")
    assert_has_the_runs_loss(in_peft("first/final"), "first")
    succeeds(f"{TRAIN} --ckpt first/final --max-steps 1 --save-path second")
    end, start = lines("first/metrics.jsonl")[-1], lines("second/metrics.jsonl")[0]
    assert start["eval/loss"] == end["eval/loss"]
