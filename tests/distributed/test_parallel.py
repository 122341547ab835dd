"""Several ranks, as real processes on Gloo, compute what one worker does."""

import random
from functools import cache
from itertools import chain, product
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import areno
from areno import api
from areno.api import ArenoConfig, ArenoError, SamplingParams, TrainSequence
from areno.api.roles import ModelRole
from areno.models.registry import register_adapter
from areno.plugin import RolloutConfig, loss
from areno.plugins.registry import installed
from areno_models_common.attention import Attention
from helpers import tiny
from helpers.commands import areno as command
from helpers.commands import saved_state, succeeds
from helpers.marks import also_spawned, slow, spawned

LAYOUTS = {
    "one": (1, {}),
    "tp2": (2, {"tp_size": 2}),
    "tp4": (4, {"tp_size": 4}),
    "dp2": (2, {}),
    "tp2xdp2": (4, {"tp_size": 2}),
    "fsdp2": (2, {"fsdp": True}),
    "fsdp4": (4, {"fsdp": True}),
    "fsdp2xtp2": (4, {"fsdp": True, "tp_size": 2}),
    "cp2": (2, {"cp_size": 2}),
    "cp3": (3, {"cp_size": 3}),
    "cp2xtp2": (4, {"cp_size": 2, "tp_size": 2}),
    "cp2xfsdp": (4, {"fsdp": True, "cp_size": 2}),
}
PROMPTS = [[3, 4, 5, 6, 7], [3, 4, 9], [20] * 12, [*range(3, 48)]]
SAMPLINGS = [{"temperature": 0.8}, {"top_p": 0.9}, {"greedy": True}]


@loss(needs_entropy=True)
def curious(batch):
    return -batch.advantages * batch.logprobs - 0.1 * batch.entropy


def plain(data_pack, logprobs):
    return -logprobs.mean()


def broken(data_pack, logprobs):
    return logprobs.sum() * (1 // (len(logprobs) - 3))


def exercise(ckpt, folder, layout, runtime=None, **options):
    """Everything that a layout must agree on. At a rate of 0, the model never changes. The last
    prompt is longer than a micro-batch, so it gets a pass of its own."""
    (world, sizes), found, draw = LAYOUTS[layout], {}, random.Random(0)
    runtime = {"micro_batch_tokens": 40, **(runtime or {})}
    config = ArenoConfig(
        optimizer={"lr": 0, "betas": (0, 0)}, runtime=runtime, seed=0, **sizes, **options
    )
    with areno.Trainer(world, ckpt, custom_config=config) as trainer:
        rows = []
        for settings in SAMPLINGS:
            for result in trainer.rollout_token_batch(
                PROMPTS, 2, SamplingParams(seed=1, max_new_tokens=6, **settings)
            ):
                rows += [
                    TrainSequence.from_rollout(result.prompt_tokens, s, draw.gauss(0, 1))
                    for s in result.sequences
                ]
        found["tokens"] = torch.tensor([token for row in rows for token in row.tokens]).float()
        found["sampled"] = torch.tensor([value for row in rows for value in row.logprobs])
        found["scored"] = torch.tensor(
            [*chain(*trainer.score_logprobs("actor", [row.tokens for row in rows]))]
        )
        for row in rows:
            row.ref_logprobs = [value + draw.gauss(0, 0.3) for value in row.logprobs]
            row.returns = [draw.random() for _ in row.tokens]

        def note(name, metrics, role="actor"):
            # With betas of 0, AdamW's saved mean is the gradient itself.
            trainer._driver.save_state(folder / name / "final")
            means = saved_state(folder / name, f"{role}.*.mean")
            found.update({f"{name} {key}": tensor for key, tensor in means.items()})
            found[name] = torch.tensor([metrics["loss"], metrics["grad_norm"]])

        with pytest.raises((ArenoError, ZeroDivisionError), match="division"):
            trainer.train([rows[0], TrainSequence(tokens=[3, 4, 5, 6])], broken, 1)
        losses = {name: getattr(api, f"{name}_loss_fn") for name in ("sft", "dpo", "grpo", "ppo")}
        for name, loss_fn in (losses | {"entropy": curious, "plain": plain}).items():
            note(name, trainer.train(rows, loss_fn, 4))
            # Two rows leave a data-parallel replica idle, and are fewer than four ranks.
            note(f"{name} of two rows", trainer.train(rows[:2], loss_fn, 4))
        trainer.ensure_roles({"critic": ModelRole("critic", str(ckpt), True, 0.0)})
        note("critic", trainer.train_values("critic", rows), "critic")
        (weights,) = Path(trainer.save_checkpoint(folder / "saved")).glob("*.safetensors")
        return found | load_file(weights)


@pytest.fixture(scope="module")
def cases(checkpoints, family, tmp_path_factory):
    """Biases, an untied head, a tied one, QK norms, and an adapter that is not zero."""
    folder = tmp_path_factory.mktemp("one")
    config = ArenoConfig(lora={"rank": 3}, optimizer={"lr": 0.05}, seed=0)
    with areno.Trainer(1, checkpoints("qwen3"), custom_config=config) as trainer:
        trainer.train([TrainSequence(tokens=PROMPTS[0])], plain)
        adapter = {"adapter_path": trainer.save_checkpoint(folder / "adapter")}
    whole_rows = {"rank": 2, "modules_to_save": ("o_proj",), "trainable_tokens": ("a",)}
    models = {
        "llama3": lambda: (checkpoints("llama3"), {}),
        "qwen3": lambda: (checkpoints("qwen3"), {}),
        "lora": lambda: (checkpoints("qwen3"), {"lora": adapter}),
        "copies": lambda: (
            checkpoints("qwen3"),
            {"lora": whole_rows | {"target_modules": ("q_proj",)}},
        ),
        "qlora": lambda: (checkpoints("qwen3"), {"lora": adapter, "runtime": {"quantize": "nf4"}}),
        "recomputed": lambda: (
            checkpoints("qwen3"),
            {"runtime": {"activation_checkpointing": True}},
        ),
        "fallback": lambda: (checkpoints("qwen3"), {"runtime": {"model_impl": "transformers"}}),
        "moe": lambda: (family("qwen3-moe"), {"router_aux_loss_coef": 0.1}),
        "recurrent": lambda: (family("qwen3.5-text"), {}),
    }

    @cache
    def case(name):
        ckpt, options = models[name]() if name in models else (family(name), {})
        return ckpt, options, exercise(ckpt, folder / name, "one", **options)

    return case


QUICK = [
    ("tp2", "llama3"),
    ("tp2", "lora"),
    ("dp2", "llama3"),
    ("fsdp2", "qwen3"),
    ("fsdp2", "lora"),
    ("cp2", "recurrent"),
    ("cp2xfsdp", "moe"),
]
SLOW = [
    *(("tp4", case) for case in ("qwen3", "llama3", "lora")),
    *product(("fsdp2", "fsdp4", "fsdp2xtp2", "cp2", "cp2xfsdp"), ("llama3", "moe", "recurrent")),
    *product(["cp2xfsdp"], ("copies", "qlora", "recomputed", "fallback")),
    *product(["cp2xfsdp"], ("gemma4-e2b", "deepseek", "nemotron", "ling2.5")),
    *(("tp2xdp2", "lora"), ("fsdp2xtp2", "lora"), ("cp2xtp2", "qwen3"), ("cp3", "recurrent")),
]


@pytest.mark.parametrize(
    ("layout", "case"),
    [*QUICK, *(slow(*each) for each in SLOW if each not in QUICK), spawned("tp2xdp2", "qwen3")],
)
def test_a_layout_gives_one_workers_logprobs_and_gradients(cases, tmp_path, layout, case):
    ckpt, options, expected = cases(case)
    found = exercise(ckpt, tmp_path, layout, **options)
    assert found.keys() == expected.keys() and len(expected) > 100
    assert expected["grpo"][1] > 0.01
    for name, tensor in expected.items():
        # A key's bias has no true gradient, only rounding.
        error = 0 if torch.equal(found[name], tensor) else (found[name] - tensor).norm()
        assert error <= 1e-4 * tensor.norm().nan_to_num(posinf=0) + 1e-7, name


@also_spawned
def test_a_group_stays_on_one_replica_and_a_registered_model_reaches_every_rank(
    own_ckpt, monkeypatch
):
    class Mine(type(installed().load("model_adapters", "Qwen3ForCausalLM"))):
        architectures = ("MineForCausalLM",)

    monkeypatch.setattr(installed(), "plugins", list(installed().plugins))
    register_adapter(Mine())
    tiny.edit_json(own_ckpt / "config.json", architectures=["MineForCausalLM"])
    with areno.Trainer(2, own_ckpt) as trainer:
        prompts, params = [[5] * 64, [6] * 64], SamplingParams(max_new_tokens=2, ignore_eos=True)
        results = trainer.rollout_token_batch(prompts, 4, params)
        assert 0 < trainer._driver.engine.scheduler.pool.used < 64 / 16 + 8
        assert 2 * 64 < trainer._driver.engine.computed_tokens < 2 * 64 + 8 * 17
        rows = [
            TrainSequence.from_rollout(r.prompt_tokens, s, 1) for r in results for s in r.sequences
        ]
        metrics = trainer.train(rows, api.grpo_loss_fn)
    assert metrics["computed_tokens"] <= 2 * 64 + 8 and metrics["logprob_gap_max"] == 0


@also_spawned
def test_ranks_that_only_sample_get_each_update_and_keep_no_old_cache(ckpt, tmp_path):
    config = ArenoConfig(rollout_devices=2, optimizer={"lr": 0.05})
    params = SamplingParams(greedy=True, max_new_tokens=4)
    prompts = [list(range(3, 45)), list(range(45, 3, -1))]
    with areno.Trainer(3, ckpt, custom_config=config) as trainer:
        before = trainer.rollout_token_batch(prompts, 1, params)
        trainer.train([TrainSequence(tokens=prompts[0])], plain)
        after = trainer.rollout_token_batch(prompts, 1, params)
        saved = trainer.save_checkpoint(tmp_path / "saved")
    with areno.Trainer(1, saved) as fresh:
        expected = fresh.rollout_token_batch(prompts, 1, params)
    before, after, expected = (
        [r.sequences[0].resp_logprobs for r in each] for each in (before, after, expected)
    )
    assert before != after == expected


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--world-size 4 --cp-size 3", "It can be 1, 2, 4"),
        ("--world-size 4 --tp-size 2 --cp-size 4", "It can be 1, 2."),
        ("--world-size 3 --rollout-devices 2 --cp-size 2", "It can be 1."),
        ("--cp-size 2", "Attention cannot share tokens"),
        ("--plan-gpu-gb 80", "needs --dry-run"),
    ],
)
def test_a_layout_that_cannot_work_is_refused_before_loading(
    project, no_weights, monkeypatch, flags, words
):
    monkeypatch.setattr(Attention, "shares_tokens", False)
    assert words in command(f"run recipe.toml --reward-in-process {flags}").output


@pytest.mark.parametrize("flags", ["--fsdp", "--tp-size 2 --cp-size 2"])
def test_a_dry_run_plans_gpus_that_are_not_at_hand(project, no_weights, flags):
    run = "run recipe.toml --reward-in-process --dry-run --plan-gpu-gb 80 --world-size 64"
    assert "of 80.00 GB available" in succeeds(f"{run} {flags}")


def test_a_lora_run_whose_reference_is_its_own_base_ends_cleanly_under_fsdp(project):
    run = "run recipe.toml --reward-in-process --algo ppo --lora-rank 2 --max-steps 1"
    succeeds(f"{run} --critic-warmup-steps 0 --world-size 2 --fsdp")


def test_each_replica_has_seats_for_whole_groups():
    sizes = {"batch_size": 12, "n_samples": 40, "world_size": 8}
    config = RolloutConfig(algo="grpo", ckpt="m", dataset_path="d", **sizes)
    assert config.sdk_config().max_running_prompts == 8 * 2 * 40
