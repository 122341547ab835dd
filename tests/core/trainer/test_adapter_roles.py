"""The reference is the model as a run starts, adapter included, and any role takes an adapter."""

import math
import shutil
from pathlib import Path

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

from areno.api import ArenoError, SamplingParams, TrainSequence, grpo_loss_fn
from areno.api.roles import ModelRole
from helpers import tiny
from helpers.adapters import TOKENS, assert_same_scores, learn, opened, peft_adapter, scores
from helpers.commands import areno, lines, saved_state, succeeds, write_rows
from helpers.marks import slow
from helpers.quantized import ALIGNED, in_bitsandbytes

PLAIN = {"target_modules": ["q_proj", "down_proj"]}
COPIES = {"target_modules": ["v_proj"], "r": 2, "modules_to_save": ["lm_head", "norm"]}
ROWS = {"target_modules": ["k_proj"], "trainable_token_indices": [7, 4]}
TIED = {"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens"]}
TIED |= {"ensure_weight_tying": True}
PAIR = {"prompt": "q", "chosen": "ab", "rejected": "cd"}
TRAIN = "train --dataset-path rows.jsonl --batch-size 2 --lr 1e-2 --lr-decay-steps 3 --resume"
SAMPLING = "--reward regex=[0-9] --reward-in-process --max-new-tokens 4 --n-samples 4"


def add_role(trainer, name, path, **options):
    trainer.ensure_roles({name: ModelRole(name, str(path), **options)})


def assert_scores_as(trainer, role, theirs):
    expected = tiny.oracle_logprobs(theirs, TOKENS)
    assert tiny.relative_error(scores(trainer, role), expected) < 1e-5


def shares_the_actors_weights(trainer, role):
    worker = trainer._driver.local
    return worker.roles[role].model is worker.model


def classifier(ckpt):
    kind = transformers.AutoModelForSequenceClassification
    return kind.from_pretrained(ckpt, num_labels=1, pad_token_id=tiny.EOS).eval()


@pytest.fixture
def sft(ckpt, tmp_path, monkeypatch):
    """The folder `sft` has an adapter, and this is the model with it."""
    monkeypatch.chdir(tmp_path)
    write_rows("rows.jsonl", [PAIR] * 6)
    return peft_adapter(tiny.oracle(ckpt), "sft", **PLAIN)


@pytest.mark.parametrize(
    ("options", "ranks", "layout"),
    [
        *((options, 1, {}) for options in (PLAIN, COPIES, ROWS, TIED)),
        (COPIES, 2, {}),
        (COPIES, 2, {"tp_size": 1, "fsdp": True}),
        slow(ROWS, 2, {"tp_size": 1, "fsdp": True}),
        slow(PLAIN, 2, {"tp_size": 1, "rollout_devices": 1}),
    ],
)
def test_the_reference_stays_the_starting_adapter(ckpt, tmp_path, options, ranks, layout):
    theirs = peft_adapter(tiny.oracle(ckpt), tmp_path / "start", **options)
    with opened(ckpt, ranks, lora={"adapter_path": tmp_path / "start"}, **layout) as trainer:
        add_role(trainer, "ref", ckpt)
        add_role(trainer, "bare", ckpt, inherits_adapter=False)
        assert torch.equal(scores(trainer, "ref"), start := scores(trainer))
        learn(trainer)
        add_role(trainer, "late", ckpt)
        assert torch.equal(scores(trainer, "ref"), start)
        assert torch.equal(scores(trainer, "late"), start)
        assert_scores_as(trainer, "ref", theirs)
        assert_scores_as(trainer, "bare", tiny.oracle(ckpt))
        learn(trainer)
        trained = scores(trainer)
    with opened(ckpt, ranks, lora={"adapter_path": tmp_path / "start"}, **layout) as alone:
        learn(alone, steps=6)
        assert torch.equal(scores(alone), trained) and not torch.equal(trained, start)


def test_the_reference_costs_one_copy_of_the_adapter(ckpt, tmp_path):
    theirs = peft_adapter(tiny.oracle(ckpt), tmp_path, **COPIES)
    with opened(ckpt, lora={"adapter_path": tmp_path}) as trainer:
        before = trainer._driver.memory.available_bytes
        add_role(trainer, "ref", ckpt)
        planned = before - trainer._driver.memory.available_bytes
        assert shares_the_actors_weights(trainer, "ref")
        assert planned == 4 * theirs.get_nb_trainable_parameters()[0]


def test_scoring_between_a_rollout_and_its_update_changes_neither(ckpt, tmp_path):
    peft_adapter(tiny.oracle(ckpt), tmp_path, **COPIES)
    with opened(ckpt, lora={"adapter_path": tmp_path}) as trainer:
        add_role(trainer, "ref", ckpt)
        for seed in range(3):
            params = SamplingParams(max_new_tokens=5, seed=seed)
            (result,) = trainer.rollout_token_batch([TOKENS], 3, params)
            rows = [TrainSequence.from_rollout(TOKENS, each, 1) for each in result.sequences]
            reference = [each[len(TOKENS) :] for each in trainer.score_logprobs("ref", rows)]
            assert (reference == [each.resp_logprobs for each in result.sequences]) == (not seed)
            assert trainer.train(rows, grpo_loss_fn)["logprob_gap_max"] == 0


@pytest.mark.parametrize(
    ("actor", "is_shared"),
    [(None, False), ({"rank": 4}, True), ({"rank": 2, "modules_to_save": ["embed_tokens"]}, True)],
)
def test_other_adapters_over_the_actors_base_score_as_in_peft(ckpt, tmp_path, actor, is_shared):
    kinds = {"plain": PLAIN, "copies": COPIES, "rows": ROWS}
    theirs = {n: peft_adapter(tiny.oracle(ckpt), tmp_path / n, **kinds[n]) for n in kinds}
    with opened(ckpt, lora=actor) as trainer:
        learn(trainer)
        before = scores(trainer)
        for name in kinds:
            add_role(trainer, name, tmp_path / name)
        for name in kinds:
            assert_scores_as(trainer, name, theirs[name])
            assert shares_the_actors_weights(trainer, name) == is_shared
        assert torch.equal(scores(trainer), before)


@pytest.mark.parametrize("layout", [{}, slow({"world_size": 2, "tp_size": 1, "fsdp": True})])
def test_an_adapter_over_other_weights_is_loaded_on_its_own(ckpt, checkpoints, tmp_path, layout):
    other = peft_adapter(tiny.oracle(checkpoints("llama3")), tmp_path / "other", **COPIES)
    (edited := tiny.oracle(ckpt)).model.embed_tokens.weight.data *= 2
    edited = peft_adapter(edited, tmp_path / "edited", **PLAIN)
    edited.save_pretrained(tmp_path / "edited", save_embedding_layers=True)
    with opened(ckpt, lora={"rank": 2}, **layout) as trainer:
        for name, theirs in {"other": other, "edited": edited}.items():
            add_role(trainer, name, tmp_path / name)
            assert_scores_as(trainer, name, theirs)
        assert_same_scores(trainer, tiny.oracle(ckpt))


def test_an_adapter_that_does_not_fit_is_refused_and_harms_nothing(ckpt, checkpoints, tmp_path):
    peft_adapter(tiny.oracle(checkpoints("llama")), tmp_path, **PLAIN)
    tiny.edit_json(tmp_path / "adapter_config.json", base_model_name_or_path=str(ckpt))
    with opened(ckpt, lora={"rank": 2}) as trainer:
        learn(trainer)
        before = scores(trainer)
        with pytest.raises(ArenoError, match="does not fit"):
            add_role(trainer, "ref", tmp_path)
        assert torch.equal(scores(trainer), before)


def test_an_adapter_with_added_tokens_is_its_own_reference(ckpt, tmp_path):
    tokens = [*TOKENS, tiny.VOCAB]
    with opened(ckpt, lora={"rank": 2}, add_tokens=["<new>"]) as trainer:
        learn(trainer, tokens)
        trainer.save_checkpoint(tmp_path / "start")
        start = scores(trainer, tokens=tokens)
    shutil.copytree(tmp_path / "start", tmp_path / "copy")
    with opened(ckpt, lora={"adapter_path": tmp_path / "start"}) as trainer:
        learn(trainer, tokens)
        for name, path in {"ref": ckpt, "copy": tmp_path / "copy"}.items():
            add_role(trainer, name, path)
            assert torch.equal(scores(trainer, name, tokens), start)
            assert shares_the_actors_weights(trainer, name)
    with opened(ckpt, lora={"rank": 2}) as trainer, pytest.raises(ArenoError, match="tokenizer"):
        add_role(trainer, "ref", tmp_path / "start")


def test_an_adapter_keeps_the_quantized_base_that_it_was_trained_on(tmp_path):
    base, saved = tiny.save(tmp_path / "base", "llama3", **ALIGNED), tmp_path / "saved"
    with opened(base, lora={"rank": 2}, runtime={"quantize": "nf4"}) as trainer:
        learn(trainer)
        trainer.save_checkpoint(saved)
    theirs = peft.PeftModel.from_pretrained(in_bitsandbytes(base), saved)
    for lora, path, is_shared in (
        ({"adapter_path": saved}, base, True),
        ({"rank": 2}, saved, False),
    ):
        with opened(base, lora=lora) as trainer:
            add_role(trainer, "ref", path)
            learn(trainer)
            assert_scores_as(trainer, "ref", theirs)
            assert shares_the_actors_weights(trainer, "ref") == is_shared


@pytest.mark.parametrize("is_over_a_classifier", [False, True])
def test_a_reward_models_adapter_scores_as_in_peft(ckpt, tmp_path, is_over_a_classifier):
    if is_over_a_classifier:
        classifier(ckpt).save_pretrained(tmp_path / "base")
    base = classifier(tmp_path / "base" if is_over_a_classifier else ckpt)
    theirs = peft_adapter(base, tmp_path / "reward", task_type="SEQ_CLS", **PLAIN)
    rows = [[5, tiny.EOS, 6, 7, tiny.EOS], TOKENS]
    expected = [theirs(torch.tensor([row])).logits.item() for row in rows]
    with opened(ckpt, lora={"rank": 2}) as trainer:
        add_role(trainer, "reward", tmp_path / "reward")
        add_role(trainer, "critic", tmp_path / "reward", trainable=True)
        assert trainer.score_rewards("reward", rows) == pytest.approx(expected, abs=1e-5)
        (values,) = trainer.score_values("critic", [[*TOKENS, 5]])
        assert values[-1] == pytest.approx(expected[1], abs=1e-5)


def test_an_adapters_score_head_stays_in_fp32_beside_bf16_weights(ckpt, tmp_path):
    theirs = peft_adapter(classifier(ckpt), tmp_path, task_type="SEQ_CLS", **PLAIN)
    with opened(ckpt, runtime={"dtype": "bfloat16"}) as trainer:
        add_role(trainer, "reward", tmp_path)
        assert torch.equal(
            trainer._driver.local.roles["reward"].model.score.weight, theirs.score.weight
        )


def test_a_language_models_adapter_is_no_reward_model(ckpt, sft):
    with opened(ckpt) as trainer, pytest.raises(ArenoError, match="sft is no reward model"):
        add_role(trainer, "reward", "sft")


def test_the_critic_goes_on_with_the_actors_adapter_without_its_head(ckpt, tmp_path):
    body = peft_adapter(tiny.oracle(ckpt), tmp_path, **COPIES).get_base_model().model
    with opened(ckpt, lora={"adapter_path": tmp_path}) as trainer:
        add_role(trainer, "critic", ckpt, trainable=True)
        critic = trainer._driver.local.learners["critic"]
        weight = critic.model.score.weight.data.normal_()
        (values,) = trainer.score_values("critic", [TOKENS])
        expected = body(torch.tensor([TOKENS])).last_hidden_state[0, :-1] @ weight[0]
        assert tiny.relative_error(torch.tensor(values[1:]), expected) < 1e-5
        adapter = sum(p.numel() for p in body.parameters() if p.requires_grad)
        assert sum(p.numel() for p in critic.optimizer.parameters) == adapter + weight.numel()


def dpo_loss(policy, reference, beta=0.1):
    """Equation 7 of Rafailov et al. (2023), for `PAIR`."""
    tokenizer, gains = tiny.tokenizer(), []
    turn = [{"role": "user", "content": PAIR["prompt"]}]
    prompt = tokenizer.apply_chat_template(turn, add_generation_prompt=True, return_dict=False)
    for side in ("chosen", "rejected"):
        tokens = [*prompt, *tokenizer.encode(PAIR[side], add_special_tokens=False), tiny.EOS]
        gain = tiny.oracle_logprobs(policy, tokens) - tiny.oracle_logprobs(reference, tokens)
        gains.append(gain[len(prompt) - 1 :].sum())
    return -torch.nn.functional.logsigmoid(beta * (gains[0] - gains[1])).item()


@pytest.mark.parametrize(
    "flags",
    [
        "--ckpt sft",
        "--ckpt {ckpt} --lora-adapter-path sft",
        "--ckpt sft --ref-ckpt sft",
        "--ckpt sft --quantize nf4",
        slow("--ckpt sft --dtype bfloat16"),
        slow("--ckpt sft --model-impl transformers"),
        slow("--ckpt sft --world-size 2 --fsdp"),
    ],
)
def test_dpo_from_an_adapter_starts_level_and_resumes_to_the_bit(ckpt, sft, flags):
    run = f"{TRAIN} --algo dpo {flags.format(ckpt=ckpt)} --save-path"
    succeeds(f"{run} unbroken --max-steps 3")
    for steps in (1, 3):
        succeeds(f"{run} out --max-steps {steps}")
    ours, unbroken = (
        [line["train/loss"] for line in lines(f"{name}/metrics.jsonl")]
        for name in ("out", "unbroken")
    )
    assert ours == unbroken and ours[0] == pytest.approx(math.log(2), abs=1e-7)
    assert ours[1] < math.log(2) - 1e-3


def test_the_base_as_ref_ckpt_is_the_base_without_the_adapter(ckpt, sft):
    succeeds(f"{TRAIN} --algo dpo --ckpt sft --ref-ckpt {ckpt} --max-steps 1 --save-path out")
    expected = dpo_loss(sft, tiny.oracle(ckpt))
    assert abs(expected - math.log(2)) > 1e-2
    assert lines("out/metrics.jsonl")[0]["train/loss"] == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("flags", ["", "--lora-rank 2"])
def test_ref_ckpt_takes_a_run(ckpt, sft, flags):
    run = f"{TRAIN} --algo dpo --ckpt {ckpt}"
    succeeds(f"{run} {flags} --max-steps 2 --save-path first")
    succeeds(f"{run} --ref-ckpt first --max-steps 1 --save-path out")
    base = tiny.oracle(ckpt)
    trained = (
        peft.PeftModel.from_pretrained(tiny.oracle(ckpt), "first/final")
        if flags
        else tiny.oracle("first/final")
    )
    expected = dpo_loss(base, trained)
    assert abs(expected - math.log(2)) > 1e-3
    assert lines("out/metrics.jsonl")[0]["train/loss"] == pytest.approx(expected, abs=1e-5)


def test_kto_from_an_adapter_starts_level(sft):
    write_rows("rows.jsonl", [{"prompt": "q", "completion": c, "label": c == "a"} for c in "ab"])
    succeeds(f"{TRAIN} --algo kto --ckpt sft --max-steps 1 --save-path out")
    assert lines("out/metrics.jsonl")[0]["train/loss"] == pytest.approx(0.5, abs=1e-7)


def test_ppo_from_an_adapter_starts_with_no_kl_and_resumes_to_the_bit(sft):
    write_rows("rows.jsonl", [{"prompt": f"q {number}"} for number in range(6)])
    run = f"{TRAIN} --algo ppo --ckpt sft {SAMPLING} --critic-warmup-steps 0 --critic-lr 1e-2"
    succeeds(f"{run} --save-path unbroken --max-steps 3")
    for steps in (1, 3):
        succeeds(f"{run} --save-path out --max-steps {steps}")
    first, second, _ = (line["train/kl"] for line in lines("out/metrics.jsonl"))
    assert first == 0 < second
    ours, unbroken = (
        saved_state(name) | load_file(Path(name, "final/adapter_model.safetensors"))
        for name in ("out", "unbroken")
    )
    torch.testing.assert_close(ours, unbroken, rtol=0, atol=0)


def test_a_run_takes_adapters_as_its_teacher_and_its_reward_model(ckpt, sft):
    write_rows("rows.jsonl", [{"prompt": f"q {number}"} for number in range(6)])
    reward = peft_adapter(classifier(ckpt), "reward", task_type="SEQ_CLS", **PLAIN)
    for name, adapted in {"reward": reward, "sft": sft}.items():
        adapted.merge_and_unload().save_pretrained(f"{name}_merged")
        tiny.tokenizer().save_pretrained(f"{name}_merged")
    run = f"{TRAIN} --ckpt {ckpt} --lora-rank 2 --max-new-tokens 4 --n-samples 4 --max-steps 1"
    for flags, name, metric in (
        ("--algo distill --teacher-ckpt", "sft", "train/grad_norm"),
        ("--algo grpo --reward-ckpt", "reward", "rollout/rewards_mean"),
    ):
        found = []
        for path in (name, f"{name}_merged"):
            succeeds(f"{run} {flags} {path} --save-path out_{path}")
            found.append(lines(f"out_{path}/metrics.jsonl")[0][metric])
        assert found[0] == pytest.approx(found[1], rel=1e-4) and abs(found[0]) > 1e-2


def test_a_resume_refuses_a_starting_adapter_that_has_changed(sft):
    run = f"{TRAIN} --algo dpo --ckpt sft --save-path out"
    succeeds(f"{run} --max-steps 1")
    shutil.copy("out/final/adapter_model.safetensors", "sft")
    result = areno(f"{run} --max-steps 2")
    assert result.exit_code and "--lora-adapter-path does not hold" in result.output
