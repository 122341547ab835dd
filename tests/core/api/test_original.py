"""Programs written with the original AReno's names still run."""

import asyncio
from functools import partial
from pathlib import Path

import pytest
import torch

from areno import Trainer, api
from areno.api import AlgorithmSpec, Areno, ArenoConfig, SamplingParams, TrainSequence
from areno.api.rewards import compute_group_advantages, load_reward_fn
from areno.api.roles import ModelRole
from areno.models.registry import load_model_weights, register_adapter, save_model_weights
from areno.plugins.registry import installed
from areno_models_qwen.dense import Qwen3
from helpers import tiny
from helpers.commands import areno, lines, succeeds

ROWS = [[3, 4, 5, 6], [3, 4, 9]]


@pytest.fixture(autouse=True)
def own_registry():
    yield
    installed.cache_clear()


def test_a_program_written_for_the_original_learns(project, ckpt):
    with pytest.warns(UserWarning, match="has no effect here"):
        config = ArenoConfig(
            tp_size=1,
            optimizer={"lr": 1e-2},
            runtime={"eager_decode": True, "keep_rollout_state": True},
            seed=0,
        )
    trainer = Trainer(1, str(ckpt), backend_type=Areno, custom_config=config, metrics_log_dir="tb")
    reward_fn, params = load_reward_fn("reward.py"), SamplingParams(max_new_tokens=4)
    dataset = [{"prompt": "x" * 99}, *({"prompt": f"q{n}", "solutions": [n]} for n in range(60))]

    async def main():
        trainer.init()
        for batch in trainer.load_prompt_batches(dataset, batch_size=4, max_prompt_tokens=50):
            assert batch.total_skipped_long == 1 and batch.scanned == 4 + batch.skipped_long
            prompts, rows = [item.input_tokens for item in batch.items], []
            await trainer.begin_rollout_session_async()
            results = await trainer.rollout_token_batch_async(prompts, 8, params)
            await trainer.end_rollout_session_async()
            for item, result in zip(batch.items, results, strict=True):
                texts = [trainer.get_tokenizer().decode(s.resp_tokens) for s in result.sequences]
                rewards = reward_fn(item.record, texts)
                rows += [
                    TrainSequence(
                        tokens=item.input_tokens + s.resp_tokens,
                        logprobs=[0.0] * len(item.input_tokens) + s.resp_logprobs,
                        prompt_len=len(item.input_tokens),
                        scalar_advantage=advantage,
                    )
                    for s, advantage in zip(
                        result.sequences, compute_group_advantages(rewards), strict=True
                    )
                ]
            trainer.train(rows, partial(api.gspo_loss_fn, clip_eps=1e-3), mini_bs=4)
            trainer.finish_step()
        trainer.close()
        return rewards

    assert sum(asyncio.run(main())) / 8 > 0.7
    assert (trainer.dp_size(), trainer.model_context_len()) == (1, 256)
    assert b"train/grad_norm" in next(Path("tb").iterdir()).read_bytes()


def test_roles_score_and_a_critic_fits_its_returns(ckpt, checkpoints):
    other = str(checkpoints("llama"))
    roles = [
        ModelRole("actor", str(ckpt), True),
        ModelRole("ref", other, False),
        ModelRole("critic", str(ckpt), True, optimizer_lr=5e-3),
    ]
    with Trainer(1, ckpt) as trainer:
        trainer.ensure_roles({role.name: role for role in roles})
        for tokens, scores in zip(ROWS, trainer.score_logprobs("ref", ROWS), strict=True):
            expected = tiny.oracle_logprobs(tiny.oracle(other), tokens).tolist()
            assert scores == pytest.approx([0, *expected], abs=1e-5)

        row = TrainSequence(tokens=ROWS[0], prompt_len=2, returns=[0, 0, 1, -2])
        assert trainer.train_values("critic", [row], 8)["loss"] == pytest.approx(0.5 * (1 + 4) / 2)
        for _ in range(80):
            trainer.train_values("critic", [row], 8)
        assert trainer.score_values("critic", ROWS)[0][2:] == pytest.approx([1, -2], abs=0.2)
        # Old values of 0 clip the new ones to 0.5 and -0.5, and the worse error counts.
        row.values = [0.0] * 4
        clipped = trainer.train_values("critic", [row], 8)
        assert (clipped["loss"], clipped["grad_norm"]) == (0.5 * (0.25 + 2.25) / 2, 0)

        with pytest.raises(ValueError, match="gives log-probs"):
            trainer.score_values("ref", ROWS)
        with pytest.raises(ValueError, match="no role 'reward'"):
            trainer.score_rewards("reward", ROWS)


def test_a_spec_with_its_own_trainer_runs_from_the_command_line(project):
    seen = {}

    class Mine:
        def __init__(self, config, instance, dataset, reward_fn, loss_fn):
            seen.update(rows=len(dataset), loss=loss_fn, reward=reward_fn({}, ["12"]))
            self.instance = instance

        def fit(self):
            seen["samples"] = len(self.instance.rollout_batch(["hi"], 3)[0].sequences)

    spec = AlgorithmSpec("Mine", lambda: Mine, "default", True, lambda c, d: (c.lr, d), True)
    api.register_algorithm(spec)
    succeeds("run recipe.toml --algo mine")
    assert seen == {"rows": 10, "loss": (1e-2, "default"), "reward": [0.5], "samples": 3}

    assert api.get_algorithm("MINE") is spec and "mine" in api.list_algorithms()
    assert "mine" not in api.list_algorithms(include_experimental=False)
    for call in (lambda: api.register_algorithm(spec), lambda: api.get_algorithm("none")):
        with pytest.raises(ValueError):
            call()
    api.register_algorithm(spec, replace=True)


def test_a_stock_trainer_takes_another_loss(project):
    def mine(data_pack, logprobs):
        return -(logprobs * data_pack["packed_advantages"]).mean(), {"mine": 7}

    stock = api.get_algorithm("grpo")
    assert stock.requires_rollout and not api.get_algorithm("sft").requires_rollout
    api.register_algorithm(AlgorithmSpec("mine", stock.trainer_cls, mine, True))
    succeeds("run recipe.toml --algo mine --max-steps 1")
    assert lines("out/metrics.jsonl")[0]["train/mine"] == 7


def test_a_stock_trainer_keeps_its_options_under_another_loss(project):
    def stock():
        return api.get_algorithm("grpo").trainer_cls

    api.register_algorithm(AlgorithmSpec("declared", stock, api.gspo_loss_fn, True))
    api.register_algorithm(AlgorithmSpec("plain", stock, lambda _, logprobs: logprobs.sum(), True))
    assert "declared with" in areno("run recipe.toml --algo plain --kl-loss-coef 1").output
    succeeds("run recipe.toml --algo declared --max-steps 2 --kl-loss-coef 1")
    assert lines("out/metrics.jsonl")[1]["train/kl"] > 0


def test_a_models_kl_from_itself_is_zero_at_any_temperature(ckpt):
    with Trainer(1, ckpt) as trainer:
        (result,) = trainer.rollout_batch(["hi"], 1, SamplingParams(temperature=0.5))
        row = TrainSequence.from_rollout(result.prompt_tokens, result.sequences[0])
        (row.ref_logprobs,) = trainer.score_logprobs("actor", [row.tokens])
        assert trainer.train([row], partial(api.ppo_loss_fn, use_kl_loss=True))["kl"] == 0


def test_short_forms_set_later_count_or_are_refused(ckpt):
    row = TrainSequence(tokens=ROWS[0])
    row.prompt_len, row.scalar_advantage = 3, 2.0
    with Trainer(1, ckpt) as trainer:
        assert trainer.train([row], api.grpo_loss_fn)["loss"] == -2
        with pytest.raises(ValueError, match="disagrees"):
            trainer.train([row.model_copy(update={"scalar_advantage": -1})], api.grpo_loss_fn)
    assert not hasattr(api, "none_loss_fn") and "sft_loss_fn" in api.__all__


def test_the_originals_model_registry_loads_and_saves_weights(own_ckpt, ckpt, tmp_path):
    class Renamed(Qwen3):
        architectures = ("RenamedForCausalLM",)

    tiny.edit_json(own_ckpt / "config.json", architectures=["RenamedForCausalLM"])
    register_adapter(Renamed())
    model = Renamed().build(tiny.oracle(ckpt).config.to_dict())
    load_model_weights(model, model.config, own_ckpt)
    saved = save_model_weights(model, model.config, tmp_path / "out", own_ckpt)
    assert torch.equal(
        tiny.our_logits(tiny.ours(saved), ROWS[0]), tiny.our_logits(tiny.ours(ckpt), ROWS[0])
    )
