"""bfloat16, here on plain PyTorch, and running out of a GPU's memory."""

import json
import weakref

import pytest
import torch
import transformers

import families
import tiny
from areno import Trainer
from areno.api import (
    ArenoConfig,
    ArenoError,
    SamplingParams,
    TrainSequence,
    grpo_loss_fn,
    sft_loss_fn,
)
from areno.api.roles import ModelRole
from areno.base.device import Placement
from areno.checkpoint.build import build_skeleton
from areno.checkpoint.source import Source
from areno.nn.cache import Cache
from areno.trainer.memory_plan import plan_memory
from commands import areno, lines, saved_state, succeeds

ROWS = [TrainSequence(tokens=[first, *range(3, 22)], returns=[1.0] * 20) for first in range(3, 11)]


def opened(folder, world_size=1, dtype="bfloat16", runtime=None, **settings):
    config = ArenoConfig(runtime={"dtype": dtype, **(runtime or {})}, seed=0, **settings)
    return Trainer(world_size, folder, custom_config=config)


@pytest.mark.parametrize("offload", ["none", "cpu"])
def test_p19_small_updates_survive_bf16_and_checkpoints(ckpt, tmp_path, offload):
    for block in range(10):
        with opened(ckpt, optimizer={"lr": 1e-5, "state_offload": offload}) as trainer:
            driver = trainer._driver
            weight = driver.local.model.layers[0].mlp.down.weight
            if block:
                driver.restore(tmp_path / str(block - 1))
            else:
                weight.data.fill_(1)
            for _ in range(100):
                weight.grad = torch.ones_like(weight, dtype=torch.float32)
                driver.local.learners["actor"].optimizer.step()
            driver.save(tmp_path / str(block))
            driver.save_state(tmp_path / str(block))
    # 100 steps are less than half the gap below 1 in bf16, so only the masters carry them over.
    assert tiny.oracle(tmp_path / "0").model.layers[0].mlp.down_proj.weight.eq(1).all()
    rounded = tiny.oracle(tmp_path / "9").model.layers[0].mlp.down_proj.weight
    assert rounded.eq(torch.tensor(0.99).bfloat16().float()).all()
    with opened(ckpt, dtype="float32") as trainer:
        trainer._driver.restore(tmp_path / "9")
        exact = trainer._driver.local.model.layers[0].mlp.down.weight
        assert (exact - 0.99).abs().max() < 2e-5


@pytest.mark.parametrize("name", ["qwen3-moe", "qwen3.5-moe", "gemma4-text", "ling3-other"])
def test_in_bf16_every_kind_of_layer_is_as_near_to_fp32_as_in_transformers(family, name):
    folder, dtypes = family(name, True), set()
    with opened(folder) as trainer:
        for layer in trainer._driver.local.model.layers:
            layer.register_forward_hook(lambda *call: dtypes.add(call[2].dtype))
        params = SamplingParams(max_new_tokens=16, ignore_eos=True)
        (result,) = trainer.rollout_token_batch([[*range(300, 320)]], 16, params)
        rows = [TrainSequence.from_rollout(result.prompt_tokens, s, 1) for s in result.sequences]
        scored = torch.tensor(trainer.score_logprobs("actor", rows))[:, 20:]
        assert trainer.train(rows, grpo_loss_fn)["grad_norm"] > 0
    assert dtypes == {torch.bfloat16}

    def theirs(dtype):
        model = getattr(transformers, families.FAMILIES[name][0]).from_pretrained(
            folder, dtype=dtype, experts_implementation="eager"
        )
        tokens = torch.tensor([row.tokens for row in rows])
        logprobs = model(tokens).logits[:, 19:-1].float().log_softmax(2)
        return logprobs.gather(2, tokens[:, 20:, None])[..., 0]

    exact = theirs(torch.float32)
    usual = (theirs(torch.bfloat16) - exact).abs().median()
    for ours in (torch.tensor([row.logprobs[20:] for row in rows]), scored):
        assert 0 < (ours - exact).abs().median() < 1.5 * usual


def test_a_run_in_bf16_resumes_on_other_ranks_and_in_fp32(project):
    run = "run recipe.toml --algo ppo --critic-warmup-steps 0 --reward-in-process"
    assert "on cpu in bfloat16" in succeeds(f"{run} --dtype bfloat16 --max-steps 1 --world-size 2")
    name = "actor.layers.0.mlp.down.weight.0.weight"
    model = transformers.AutoModelForCausalLM.from_pretrained("out/final")
    weight, master = model.model.layers[0].mlp.down_proj.weight, saved_state("out")[name]
    assert weight.dtype == torch.bfloat16 and torch.equal(master.bfloat16(), weight)
    assert not torch.equal(master, weight.float())
    succeeds(f"{run} --resume --max-steps 2 --lr 0")
    assert torch.equal(tiny.oracle("out/final").model.layers[0].mlp.down_proj.weight, master)
    succeeds(f"{run} --resume --max-steps 3 --dtype bfloat16")
    assert [line["step"] for line in lines("out/metrics.jsonl")] == [1, 2, 3]
    assert json.loads((project / "out/final/config.json").read_text())["dtype"] == "bfloat16"


def test_a_gpu_that_is_not_there_is_refused(project, no_weights):
    assert "Use --device cpu" in areno("run recipe.toml --device cuda").output


def test_on_a_gpu_the_cache_and_training_take_turns_with_the_memory(smollm):
    placement = Placement(torch.device("cuda"), torch.bfloat16)
    model, spare = build_skeleton(Source(smollm), placement=placement), 24e9 - 18 * 134.5e6
    sizes = plan_memory(model, ArenoConfig(), int(24e9))
    assert sizes.training_bytes == pytest.approx(24e9 - spare, rel=1e-3)
    assert sizes.cache_bytes_per_token == 30 * 2 * 3 * 64 * 2
    assert 0.7 * spare < sizes.cache_pages * 16 * sizes.cache_bytes_per_token < spare
    away = plan_memory(model, ArenoConfig(optimizer={"state_offload": "cpu"}), int(24e9))
    assert away.training_bytes == pytest.approx(6 * 134.5e6, rel=1e-3)


def short_of_memory(model, fits):
    """The last layer fails, in the backward pass if there is one, unless `fits`."""

    def fail(*_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    def check(_, arguments, options, hidden):
        if not fits(len(hidden), options["recompute"]):
            hidden.register_hook(fail) if hidden.requires_grad else fail()

    model.register_forward_hook(check, with_kwargs=True)


def test_out_of_memory_halves_the_micro_batch_and_keeps_the_gradient(ckpt, caplog):
    found = []
    for most in (1000, 45):
        with opened(ckpt, dtype="float32") as trainer:
            trainer.ensure_roles({"critic": ModelRole("critic", str(ckpt), trainable=True)})
            for role in trainer._driver.local.roles.values():
                short_of_memory(role.model, lambda tokens, _, most=most: tokens <= most)
            results = [trainer.train(ROWS, sft_loss_fn), trainer.train_values("critic", ROWS)]
            found.append([each[key] for each in results for key in ("loss", "grad_norm")])
            assert len(caplog.messages) == (4 if most == 45 else 0)
            trainer.train(ROWS, sft_loss_fn)  # the smaller size is kept
            assert len(caplog.messages) <= 4
    assert found[1] == pytest.approx(found[0], rel=1e-5)


def test_scoring_halves_too(ckpt):
    with opened(ckpt, dtype="float32") as trainer:
        expected = trainer.score_logprobs("actor", ROWS)
        short_of_memory(trainer._driver.local.model, lambda tokens, _: tokens < 30)
        assert trainer.score_logprobs("actor", ROWS) == expected


@pytest.mark.parametrize(
    ("loss", "runtime", "flag"),
    [
        (sft_loss_fn, {}, "--max-context-len"),
        (sft_loss_fn, {"activation_checkpointing": False}, "--activation-checkpointing"),
        (lambda pack, logprobs: logprobs.mean(), {}, "--mini-bs"),
    ],
)
def test_at_last_it_says_which_flag_to_change(ckpt, loss, runtime, flag):
    with opened(ckpt, dtype="float32", runtime=runtime) as trainer:
        short_of_memory(trainer._driver.local.model, lambda *_: False)
        with pytest.raises(ArenoError, match=f"ran out of memory.*{flag}"):
            trainer.train(ROWS, loss)
        assert trainer.weight_version == 0


def test_one_row_that_is_too_long_is_recomputed(ckpt, caplog):
    with opened(ckpt, dtype="float32") as trainer:
        short_of_memory(trainer._driver.local.model, lambda _, recompute: recompute)
        assert trainer.train(ROWS[:1], sft_loss_fn)["grad_norm"] > 0
    assert "recomputing" in caplog.text


def test_the_cache_shrinks_to_the_memory_that_is_left(ckpt, monkeypatch, caplog):
    allocate, params = Cache.__init__, SamplingParams(seed=0, ignore_eos=True)

    def within_100_tokens(self, model, size, placement):
        if size.slots["tokens"] > 100:
            raise torch.OutOfMemoryError("CUDA out of memory")
        allocate(self, model, size, placement)

    with opened(ckpt, dtype="float32", runtime={"max_cache_tokens": 256}) as trainer:
        expected = trainer.rollout_token_batch([[3, 4]], 8, params)
        trainer._driver.engine.drop_cache()
        monkeypatch.setattr(Cache, "__init__", within_100_tokens)
        with pytest.raises(ArenoError, match="Lower --max-new-tokens"):
            trainer.rollout_token_batch([[3] * 120])
        assert trainer.rollout_token_batch([[3, 4]], 8, params) == expected
    assert "the cache is now 96 tokens" in caplog.text


def test_a_retry_holds_none_of_the_failed_activations(ckpt):
    with opened(ckpt, dtype="float32") as trainer:
        model, earlier = trainer._driver.local.model, []
        model.register_forward_pre_hook(lambda *_: assert_is_freed(earlier[0]) if earlier else None)
        model.norm.register_forward_hook(lambda *call: earlier.append(weakref.ref(call[2])))
        short_of_memory(model, lambda tokens, _: tokens < 100)
        trainer.train(ROWS, sft_loss_fn)
    assert len(earlier) > 1


def assert_is_freed(reference):
    assert reference() is None


def test_flash_attention_on_a_cpu_is_not_dropped_in_silence(ckpt, caplog):
    with opened(ckpt, runtime={"attn_backend": "flash"}):
        assert caplog.messages == ["Attention runs without flash-attn: it needs a GPU."]
