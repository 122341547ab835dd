"""The vision families see images as `transformers` does, and learn from them."""

from pathlib import Path

import pytest
import torch
import transformers
from PIL import Image

import areno
from areno.api import SamplingParams, TrainSequence, grpo_loss_fn
from areno.batch.tokens import ids_of
from areno.checkpoint.chat import chat_of
from areno.checkpoint.source import Source
from areno_models_common.vision import Vision
from helpers import families
from helpers.commands import lines, succeeds, write_rows
from helpers.marks import slow
from helpers.pictures import asking, noise

SEEING = ["qwen3.5", "qwen3.5-moe", "gemma4-e2b", "gemma4-26b", "minicpm", "qwen2.5-vl", "qwen3-vl"]


def transformers_logprobs(folder, name, tokens, pictures):
    oracle = getattr(transformers, families.FAMILIES[name][0]).from_pretrained(folder)
    inputs = dict(families.PROCESSORS[name.split("-")[0]]()(pictures, return_tensors="pt"))
    inputs = {
        k: v
        for k, v in inputs.items()
        if k not in ("num_soft_tokens_per_image", "grids", "num_patches_per_image")
    }
    ids = torch.tensor([ids_of(tokens)])
    kinds = (
        {}
        if name == "minicpm"
        else {"mm_token_type_ids": (ids == oracle.config.image_token_id).int()}
    )
    logits = oracle(input_ids=ids, **inputs, **kinds).logits[0, :-1]
    return logits.log_softmax(1).gather(1, ids[0, 1:, None])[:, 0].tolist()


@pytest.mark.parametrize("name", SEEING)
def test_sampling_and_training_see_what_transformers_sees(with_template, monkeypatch, name):
    folder, encoded = with_template(name), []
    known = Vision._embeddings
    monkeypatch.setattr(
        Vision,
        "_embeddings",
        lambda v, i, x: encoded.append(i.digest not in v._known) or known(v, i, x),
    )
    monkeypatch.setattr("areno.trainer.memory_plan._CPU_PASS", 20)
    # The same text and sizes, so only the pixels keep the two prompts' caches apart.
    pairs = [[noise(0), noise(1, 24, 32)], [noise(0), noise(2, 24, 32)]]
    with areno.Trainer(1, folder) as trainer:
        params = SamplingParams(max_new_tokens=5, ignore_eos=True, seed=3)
        results = trainer.rollout_batch([asking(*pair) for pair in pairs], 3, params)
        rows = [
            TrainSequence.from_rollout(r.prompt_tokens, s, 1) for r in results for s in r.sequences
        ]
        assert trainer.train(rows, grpo_loss_fn)["logprob_gap_max"] < 1e-4
    assert sum(encoded) == 3
    for row, pictures in zip(rows[::3], pairs, strict=True):
        expected = transformers_logprobs(folder, name, row.tokens, pictures)[-5:]
        assert row.logprobs[-5:] == pytest.approx(expected, abs=2e-4)


def test_minicpms_slices_are_laid_out_as_its_processor_does(with_template):
    chat = chat_of(Source(with_template("minicpm")))
    kind, processor = transformers.MiniCPMV4_6Processor, families.PROCESSORS["minicpm"]()
    names = {
        f"{k}_{edge}_token": f"<{slash}{k}>"
        for k in ("image", "slice")
        for edge, slash in (("start", ""), ("end", "/"))
    }
    theirs = type("Stand", (), names | {"image_token": "<|image_pad|>", "slice_mode": True})
    text = kind.replace_image_token(
        theirs, processor([noise(0)], return_tensors="pt"), 0, image_token_divisor=16
    )
    assert "<slice>" in text and f"<image_id>0</image_id>{text}" in chat.decode(
        chat.encode_prompt(asking(noise(0)))
    )


@pytest.mark.parametrize("flags", ["", slow("--unfreeze-mm-tower"), slow("--world-size 2")])
def test_rl_learns_a_task_that_needs_the_image(project, with_template, flags):
    Path("data").mkdir()
    for colour in ("red", "blue"):
        Image.new("RGB", (32, 32), colour).save(f"data/{colour}.png")
    rows = [
        {"prompt": "Which?", "image": f"{colour}.png", "answer": n}
        for n, colour in enumerate(("red", "blue"))
    ]
    write_rows("data/rows.jsonl", rows)
    # No answer passes both rows, so without the image, a half is the most there is.
    Path("reward.py").write_text("def reward_fn(r): return r.tokens[-1] % 2 == r.answer")
    folder = with_template("qwen3.5")
    succeeds(
        f"run recipe.toml --ckpt {folder} --dataset-path data/rows.jsonl "
        "--reward-in-process --algo grpo "
        f"--max-new-tokens 1 --n-samples 64 --temperature 0.3 --lr 3e-3 --max-steps 40 {flags}"
    )
    rewards = [line["rollout/rewards_mean"] for line in lines("out/metrics.jsonl")]
    assert rewards[0] < 0.65 and sum(rewards[-3:]) / 3 > 0.9
    towers = [
        transformers.AutoModelForImageTextToText.from_pretrained(p).model.visual.merger
        for p in (folder, "out/final")
    ]
    assert torch.equal(*(tower.linear_fc1.weight for tower in towers)) == ("unfreeze" not in flags)
