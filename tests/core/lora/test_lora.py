"""LoRA adapters go to and from PEFT, and leave the base weights as they are."""

import peft
import pytest
import torch

from areno.api import ArenoConfig, ArenoError, SamplingParams, Trainer, TrainSequence, sft_loss_fn
from areno.api.roles import ModelRole
from helpers import tiny
from helpers.commands import succeeds

TOKENS = list(range(3, 30))


def with_lora(ckpt, **lora):
    return Trainer(1, ckpt, custom_config=ArenoConfig(lora=lora, optimizer={"lr": 1e-2}, seed=0))


def scores(trainer, role="actor"):
    return torch.tensor(trainer.score_logprobs(role, [TOKENS])[0][1:])


def peft_adapter(ckpt, folder, **options):
    torch.manual_seed(0)
    config = peft.LoraConfig(r=3, lora_alpha=5, init_lora_weights=False, **options)
    model = peft.get_peft_model(tiny.oracle(ckpt), config)
    model.save_pretrained(folder)
    return model


@pytest.mark.parametrize("targets", [None, ["k_proj", "up_proj"]])
def test_our_adapter_loads_in_peft(ckpt, tmp_path, backend, targets):
    with with_lora(ckpt, rank=3, alpha=5, target_modules=targets) as trainer:
        start = scores(trainer)
        for _ in range(3):
            trainer.train([TrainSequence(tokens=TOKENS)], sft_loss_fn)
        trainer.save_checkpoint(tmp_path / "adapter")
        trained = scores(trainer)
    loaded = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter")
    assert tiny.relative_error(tiny.oracle_logprobs(loaded, TOKENS), trained) < 1e-5
    assert tiny.relative_error(start, trained) > 1e-2


@pytest.mark.parametrize(
    "options",
    [{"target_modules": "all-linear"}, {"target_modules": ["v_proj"], "use_rslora": True}],
)
def test_pefts_adapter_gives_its_scores_and_gradients_here(ckpt, tmp_path, options):
    theirs = peft_adapter(ckpt, tmp_path, **options)
    expected = tiny.oracle_logprobs(theirs, TOKENS)
    (-expected.mean()).backward()
    norm = torch.cat([p.grad.flatten() for p in theirs.parameters() if p.requires_grad]).norm()
    config = ArenoConfig(
        lora={"adapter_path": tmp_path}, runtime={"activation_checkpointing": True}
    )
    with Trainer(1, ckpt, custom_config=config) as trainer:
        assert tiny.relative_error(scores(trainer), expected) < 1e-5
        metrics = trainer.train([TrainSequence(tokens=TOKENS)], sft_loss_fn)
    assert metrics["grad_norm"] == pytest.approx(norm.item(), rel=1e-4)


def test_adapters_that_compute_something_else_are_refused(ckpt, checkpoints, tmp_path):
    peft_adapter(ckpt, tmp_path / "dora", target_modules=["q_proj"], use_dora=True)
    peft_adapter(checkpoints("llama"), tmp_path / "other", target_modules=["q_proj"])
    for name, words in {"dora": "use_dora", "other": "does not fit"}.items():
        with pytest.raises(ArenoError, match=words):
            with_lora(ckpt, adapter_path=tmp_path / name).init()
    with pytest.raises(ArenoError, match="is a LoRA adapter"):
        Trainer(1, tmp_path / "other").init()


def test_the_reference_is_the_base_with_no_second_copy(ckpt):
    with with_lora(ckpt, rank=2) as trainer:
        trainer.ensure_roles({"ref": ModelRole("ref", str(ckpt), trainable=False)})
        start = scores(trainer)
        trainer.train([TrainSequence(tokens=TOKENS)], sft_loss_fn)
        assert torch.equal(scores(trainer, "ref"), start)
        assert not torch.equal(scores(trainer), start)
        assert trainer._driver.local.roles["ref"].model is trainer._driver.local.model


def test_the_base_never_drifts_and_a_merge_is_base_plus_adapter(own_ckpt, tmp_path):
    tiny.oracle(own_ckpt).bfloat16().save_pretrained(own_ckpt)
    expected = peft_adapter(own_ckpt, tmp_path / "adapter", target_modules="all-linear")
    with with_lora(own_ckpt, adapter_path=tmp_path / "adapter") as trainer:
        start = scores(trainer)
        # Each update reaches the sampler, which is where merging and unmerging would round.
        for version in range(200):
            params = SamplingParams(max_new_tokens=1, seed=version)
            (sampled,) = trainer.rollout_token_batch([TOKENS], 1, params)[0].sequences
            assert sampled.draws[0].weight_version == version
            row = TrainSequence.from_rollout(TOKENS, sampled)
            assert trainer.train([row], sft_loss_fn)["logprob_gap_max"] == 0
        assert tiny.relative_error(scores(trainer), start) > 1e-2
        now = trainer._driver.local.model.state_dict()
    assert all(
        torch.equal(now[name], base) for name, base in tiny.ours(own_ckpt).state_dict().items()
    )

    succeeds(f"export {tmp_path}/adapter {tmp_path}/merged --merge")
    merged = tiny.oracle_logprobs(tiny.oracle(tmp_path / "merged"), TOKENS)
    assert tiny.relative_error(merged, tiny.oracle_logprobs(expected, TOKENS)) < 1e-5
    assert tiny.relative_error(merged, tiny.oracle_logprobs(tiny.oracle(own_ckpt), TOKENS)) > 1e-2
