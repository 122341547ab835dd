"""A `peft` adapter with `ensure_weight_tying` stays tied, and any adapter fits a score head."""

import json
import shutil

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

from areno.api import ArenoError, SamplingParams, TrainSequence, grpo_loss_fn
from areno.api.roles import ModelRole
from areno.base.config import LoraConfig
from areno.batch.forest import merge
from areno.checkpoint.build import build_skeleton, load_weights
from areno.checkpoint.source import Source
from areno.lora.adopt import adopt_adapter
from areno.lora.attach import attach_lora
from helpers import tiny
from helpers.adapters import TOKENS, assert_same_scores, learn, opened, peft_adapter, scores
from helpers.commands import succeeds, write_rows
from helpers.marks import slow

TIED, UNTIED = "llama", "llama3"
VOCABULARY = ["embed_tokens", "lm_head"]
COPY = {"modules_to_save": ["embed_tokens"]}
LOW_RANK = {"target_modules": ["q_proj", "embed_tokens"]}
ROWS = {"trainable_token_indices": [7, 4]}


def tied_adapter(base, folder, options):
    options = {"target_modules": ["q_proj"], "ensure_weight_tying": True} | options
    return peft_adapter(tiny.oracle(base), folder, **options)


def in_peft(base, folder):
    return peft.PeftModel.from_pretrained(tiny.oracle(base), folder)


def descend(model, steps):
    """Trains in `peft`, where two parameters may share memory. Such a pair is updated once."""
    groups = {}
    for parameter in model.parameters():
        if parameter.requires_grad:
            groups.setdefault(parameter.data_ptr(), []).append(parameter)
    optimizer = torch.optim.AdamW([first for first, *_ in groups.values()], 1e-2, weight_decay=0)
    for _ in range(steps):
        model.zero_grad()
        (-tiny.oracle_logprobs(model, TOKENS).mean()).backward()
        for first, *twins in groups.values():
            for twin in twins:
                first.grad += twin.grad.T
        optimizer.step()


@pytest.mark.parametrize(
    ("options", "merges_tied"),
    [
        (COPY, True),
        ({"modules_to_save": VOCABULARY}, True),
        (LOW_RANK, True),
        ({"target_modules": ["lm_head"]}, True),
        (LOW_RANK | {"rank_pattern": {"embed_tokens": 5}}, False),  # each has its own scale
        (ROWS, True),
        ({"trainable_token_indices": {name: [7, 4] for name in VOCABULARY}}, True),
    ],
)
def test_it_trains_saves_and_merges_as_in_peft(checkpoints, tmp_path, options, merges_tied):
    theirs = tied_adapter(base := checkpoints(TIED), tmp_path / "start", options)
    adam = {"lr": 1e-2, "betas": (0.9, 0.999), "weight_decay": 0, "grad_clip_norm": 1e9}
    adam |= {"lr_decay_style": "constant"}
    with opened(base, optimizer=adam, lora={"adapter_path": tmp_path / "start"}) as trainer:
        trainer.ensure_roles({"ref": ModelRole("ref", str(base), inherits_adapter=False)})
        assert_same_scores(trainer, theirs)
        learn(trainer, steps=3)
        descend(theirs, steps=3)
        assert_same_scores(trainer, theirs)
        untouched = tiny.oracle_logprobs(tiny.oracle(base), TOKENS)
        assert tiny.relative_error(scores(trainer, "ref"), untouched) < 1e-5
        trainer.save_checkpoint(saved := tmp_path / "saved")
        assert_same_scores(trainer, loaded := in_peft(base, saved))
        assert loaded.peft_config["default"].ensure_weight_tying
        succeeds(f"export {saved} {tmp_path}/merged --merge")
        assert_same_scores(trainer, merged := tiny.oracle(tmp_path / "merged"))
    assert (merged.lm_head.weight is merged.model.embed_tokens.weight) == merges_tied


@pytest.mark.parametrize("options", [COPY, LOW_RANK, ROWS])
def test_a_run_resumes_tied_to_the_same_bits(checkpoints, tmp_path, monkeypatch, options):
    monkeypatch.chdir(tmp_path)
    tied_adapter(base := checkpoints(TIED), "start", options)
    write_rows("rows.jsonl", [{"prompt": f"q {n}", "response": f"r {n}"} for n in range(9)])
    run = f"train --algo sft --ckpt {base} --dataset-path rows.jsonl --lora-adapter-path start"
    run += " --batch-size 2 --lr 1e-2 --lr-decay-steps 3 --resume --save-path"
    succeeds(f"{run} unbroken --max-steps 3")
    for steps in (1, 3):
        succeeds(f"{run} out --max-steps {steps}")
    ours, unbroken = (
        load_file(f"{r}/final/adapter_model.safetensors") for r in ("out", "unbroken")
    )
    torch.testing.assert_close(ours, unbroken, rtol=0, atol=0)
    succeeds("export out/final merged --merge")
    assert json.loads((tmp_path / "merged/config.json").read_text())["tie_word_embeddings"]


@pytest.mark.parametrize(
    ("options", "layout"),
    [(LOW_RANK, {}), slow(COPY, {}), slow(COPY, {"tp_size": 1, "fsdp": True})],
)
def test_two_ranks_train_it_as_one_does(checkpoints, tmp_path, options, layout):
    tied_adapter(base := checkpoints(TIED), tmp_path / "start", options)
    lora = {"adapter_path": tmp_path / "start"}
    with opened(base, 2, lora=lora, **layout) as trainer:
        norm = learn(trainer, steps=2)["grad_norm"]
        trainer.save_checkpoint(tmp_path / "saved")
    with opened(base, lora=lora) as alone:
        assert learn(alone, steps=2)["grad_norm"] == pytest.approx(norm, rel=1e-4)
        assert_same_scores(alone, in_peft(base, tmp_path / "saved"))


@pytest.mark.parametrize("options", [COPY, LOW_RANK])
def test_each_update_reaches_the_samplers_head(checkpoints, tmp_path, options):
    tied_adapter(base := checkpoints(TIED), tmp_path, options)
    with opened(base, lora={"adapter_path": tmp_path}) as trainer:
        for seed in range(3):
            params = SamplingParams(max_new_tokens=5, seed=seed)
            (result,) = trainer.rollout_token_batch([TOKENS], 3, params)
            rows = [TrainSequence.from_rollout(TOKENS, each, 1) for each in result.sequences]
            assert trainer.train(rows, grpo_loss_fn)["logprob_gap_max"] == 0


def test_a_base_that_stores_its_tied_head_takes_it(checkpoints, tmp_path):
    base = shutil.copytree(checkpoints(TIED), tmp_path / "base")
    weights = load_file(file := base / "model.safetensors")
    weights["lm_head.weight"] = weights["model.embed_tokens.weight"].clone()
    save_file(weights, file, {"format": "pt"})
    theirs = tied_adapter(base, tmp_path / "adapter", COPY)
    with opened(base, lora={"adapter_path": tmp_path / "adapter"}) as trainer:
        assert_same_scores(trainer, theirs)


@pytest.mark.parametrize("options", [COPY, {"target_modules": VOCABULARY}])
def test_the_setting_ties_nothing_in_an_untied_model(checkpoints, tmp_path, options):
    theirs = tied_adapter(base := checkpoints(UNTIED), tmp_path, options)
    theirs.save_pretrained(tmp_path, save_embedding_layers=True)
    with opened(base, lora={"adapter_path": tmp_path}) as trainer:
        assert_same_scores(trainer, theirs)
        trained = trainer._driver.local.learners["actor"].optimizer.parameters
        assert sum(p.numel() for p in trained) == theirs.get_nb_trainable_parameters()[0]


def test_new_rows_that_only_a_tied_head_stores_reach_the_embeddings(checkpoints, tmp_path):
    (resized := tiny.oracle(base := checkpoints(TIED))).resize_token_embeddings(tiny.VOCAB + 2)
    resized.lm_head.weight.data[-1] += 1
    theirs = peft_adapter(resized, tmp_path / "0", target_modules=["lm_head"])
    for number in range(2):
        with opened(base, lora={"adapter_path": tmp_path / str(number)}) as trainer:
            assert_same_scores(trainer, theirs, [tiny.VOCAB + 1, *TOKENS])
            trainer.save_checkpoint(tmp_path / str(number + 1))


def test_a_head_that_has_trained_apart_is_never_dropped(checkpoints, tmp_path):
    theirs = tied_adapter(base := checkpoints(TIED), tmp_path / "tied", LOW_RANK)
    down = theirs.lm_head.lora_A["default"].weight
    down.data = down.data * 2  # as casting the model does, this ends the sharing
    theirs.save_pretrained(apart := tmp_path / "apart")
    with (
        pytest.warns(UserWarning, match="go on untied"),
        opened(base, lora={"adapter_path": apart}) as trainer,
    ):
        assert_same_scores(trainer, theirs)
    with (
        opened(base, lora={"adapter_path": tmp_path / "tied"}) as trainer,
        pytest.raises(ArenoError, match="trained apart"),
    ):
        trainer._driver.restore(apart)


@pytest.mark.parametrize("name", [TIED, UNTIED])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"target_modules": ["lm_head"]},
        {"target_modules": ["q_proj", *VOCABULARY]},
        {"modules_to_save": ["lm_head"]},
        {"modules_to_save": [*VOCABULARY, "norm"]},
        {"trainable_token_indices": {"embed_tokens": [5], "lm_head": [9, 6]}},
        *(each | {"ensure_weight_tying": True} for each in (COPY, LOW_RANK, ROWS)),
    ],
)
def test_a_score_head_takes_all_of_an_adapter_but_its_head(checkpoints, tmp_path, name, options):
    (base := tiny.oracle(checkpoints(name))).resize_token_embeddings(tiny.VOCAB + 2)
    theirs = peft_adapter(base, tmp_path, **{"target_modules": ["q_proj"]} | options)
    adopt_adapter(source := Source(checkpoints(name)), tmp_path)
    skeleton, model = build_skeleton(source), build_skeleton(source)
    for each in (skeleton, model):
        each.swap_head_for_score()
    load_weights(model, source, is_frozen=True)
    for each in (skeleton, model):
        attach_lora(each, source, LoraConfig(adapter_path=tmp_path), seed=0)

    tokens, body = [*TOKENS, tiny.VOCAB + 1], theirs.get_base_model().model
    expected = body(torch.tensor([tokens])).last_hidden_state[0]
    assert tiny.relative_error(model(merge([tokens])[0]), expected) < 1e-5
    trained = [sum(p.numel() for p in m.parameters() if p.requires_grad) for m in (skeleton, model)]
    assert trained == [sum(p.numel() for p in body.parameters() if p.requires_grad)] * 2
    assert model.head is None
