"""Every family passes the conformance kit, and shares its prefixes and routes."""

import shutil
from itertools import product

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.models.bloom.modeling_bloom import build_alibi_tensor

import areno
from areno import testing
from areno.api import ArenoConfig, SamplingParams, TrainSequence, grpo_loss_fn
from areno.checkpoint.build import build_skeleton
from areno.checkpoint.source import Source
from areno.nn.experts import Router
from areno_models_bailing.lightning import alibi_slopes
from areno_models_deepseek.attention import LatentAttention
from helpers import families, tiny
from helpers.marks import slow, spawned
from helpers.naive_ling import NAIVE

NAMES = list(families.FAMILIES)
VARIED = ["qwen3.5-moe", "gemma4-text", "ling3"]  # between them, most kinds of layer


@pytest.mark.parametrize("published", [True, slow(False)])
@pytest.mark.parametrize("name", NAMES)
def test_both_layouts_match_the_reference_and_export_whole(family, name, published):
    folder = family(name, published)
    testing.check_reference(folder, NAIVE[name](families.BASE) if name in NAIVE else None)
    testing.check_export(folder)


@pytest.mark.parametrize(
    ("name", "check"),
    [
        *product(NAMES, ["forest", "decoding", "lora"]),
        *((name, "tensor_parallel") for name in VARIED),
        *(slow(name, "tensor_parallel") for name in NAMES if name not in VARIED),
    ],
)
def test_every_other_family_passes_the_conformance_kit(family, name, check):
    testing.CHECKS[check](family(name, True))


@pytest.mark.parametrize("check", testing.CHECKS)
@pytest.mark.parametrize("variant", ["llama3", "qwen2", "qwen3"])
def test_the_dense_families_pass_the_conformance_kit(checkpoints, variant, check):
    testing.CHECKS[check](checkpoints(variant))


@pytest.mark.parametrize("name", VARIED)
def test_the_reference_ops_pass_the_conformance_kit_too(family, name, backend):
    testing.check_reference(family(name, True))
    testing.check_decoding(family(name, True))


def test_the_conformance_kit_stays_in_fp32_where_bf16_is_the_default(family, monkeypatch):
    monkeypatch.setattr("areno.hardware.device._cpu_dtype", lambda: "bfloat16")
    testing.check_decoding(family("qwen3-moe", True))


def test_the_conformance_kit_catches_a_wrong_router(family, monkeypatch):
    monkeypatch.setattr(Router, "weigh", lambda _, scores, chosen: 1.01 * scores.gather(1, chosen))
    with pytest.raises(AssertionError, match="logits"):
        testing.check_reference(family("qwen3-moe", True))


def test_every_published_config_has_transformers_parameter_count(shared, tmp_path):
    for path in (shared / "configs").glob("*.json"):
        (tmp_path / "config.json").write_bytes(path.read_bytes())
        config = transformers.AutoConfig.from_pretrained(tmp_path)
        with torch.device("meta"):
            theirs = getattr(transformers, config.architectures[0])(config)
        # An audio tower is carried along, and not built.
        expected = sum(p.numel() for name, p in theirs.named_parameters() if "audio" not in name)
        assert sum(p.numel() for p in build_skeleton(Source(tmp_path)).parameters()) == expected, (
            path.name
        )


@pytest.mark.parametrize(
    "name", [spawned("qwen3.5"), "gemma4-e2b", slow("ling3"), slow("nemotron"), slow("deepseek")]
)
def test_peft_loads_an_adapter_trained_on_two_ranks(family, tmp_path, name):
    folder, tokens = family(name, True), list(range(300, 330))
    targets = ["in_proj", "q_proj", "up_proj"] if name == "nemotron" else None
    lora = {"rank": 2, "target_modules": targets}
    config = ArenoConfig(lora=lora, optimizer={"lr": 0.02}, tp_size=2)
    with areno.Trainer(2, folder, custom_config=config) as trainer:
        for _ in range(2):
            trainer.train([TrainSequence(tokens=tokens, scalar_advantage=1)], grpo_loss_fn)
        (ours,) = trainer.score_logprobs("actor", [tokens])
        trainer.save_checkpoint(tmp_path / "adapter")
    base = getattr(transformers, families.FAMILIES[name][0]).from_pretrained(folder)
    adapted = peft.PeftModel.from_pretrained(base, tmp_path / "adapter")
    assert ours[1:] == pytest.approx(tiny.oracle_logprobs(adapted, tokens).tolist(), abs=2e-4)


@pytest.mark.parametrize("tp_size", [1, slow(2)])
def test_adapters_on_llama_4s_experts_go_both_ways_with_peft(family, tmp_path, tp_size):
    folder, tokens = family("llama4-text", True), list(range(300, 330))
    matrices = ["feed_forward.experts.gate_up_proj", "feed_forward.experts.down_proj"]
    settings = peft.LoraConfig(
        r=2, target_modules=["q_proj"], target_parameters=matrices, init_lora_weights=False
    )
    theirs = peft.get_peft_model(transformers.Llama4ForCausalLM.from_pretrained(folder), settings)
    theirs.save_pretrained(tmp_path / "theirs")
    config = ArenoConfig(
        lora={"adapter_path": tmp_path / "theirs"}, optimizer={"lr": 0.02}, tp_size=tp_size
    )
    with areno.Trainer(tp_size, folder, custom_config=config) as trainer:
        (before,) = trainer.score_logprobs("actor", [tokens])
        trainer.train([TrainSequence(tokens=tokens, scalar_advantage=1)], grpo_loss_fn)
        (after,) = trainer.score_logprobs("actor", [tokens])
        trainer.save_checkpoint(tmp_path / "ours")
    ours = peft.PeftModel.from_pretrained(
        transformers.Llama4ForCausalLM.from_pretrained(folder), tmp_path / "ours"
    )
    for scores, model in ((before, theirs), (after, ours)):
        assert scores[1:] == pytest.approx(tiny.oracle_logprobs(model, tokens).tolist(), abs=2e-4)


def test_experts_stored_either_way_give_the_same_int8_model(family, tmp_path):
    plain, tokens, scores = family("qwen3-vl-moe", False), list(range(300, 330)), []
    tensors = load_file(shutil.copytree(plain, tmp_path / "turned") / "model.safetensors")
    turned = {name: each.mT.contiguous() for name, each in tensors.items() if ".experts." in name}
    save_file(tensors | turned, tmp_path / "turned/model.safetensors", {"format": "pt"})
    for folder in (plain, tmp_path / "turned"):
        config = ArenoConfig(lora={"rank": 2}, runtime={"quantize": "int8"})
        with areno.Trainer(1, folder, custom_config=config) as trainer:
            scores += trainer.score_logprobs("actor", [tokens])
    assert turned and scores[0] == scores[1]


def test_training_replays_the_samplers_routes(family, monkeypatch):
    with areno.Trainer(
        1, family("qwen3-moe", True), custom_config=ArenoConfig(optimizer={"lr": 0})
    ) as trainer:
        (result,) = trainer.rollout_token_batch(
            [list(range(300, 340))], 4, SamplingParams(ignore_eos=True)
        )
        rows = [TrainSequence.from_rollout(result.prompt_tokens, s, 1) for s in result.sequences]
        monkeypatch.setattr(
            Router, "choose", lambda _, scores: scores.topk(2, largest=False).indices
        )
        metrics = trainer.train(rows, grpo_loss_fn)
        assert metrics["logprob_gap_max"] == 0 and metrics["computed_tokens"] <= 40 + 4 * 15
        for row in rows:
            row.draws = [draw.model_copy(update={"routes": ()}) for draw in row.draws]
        assert trainer.train(rows, grpo_loss_fn)["logprob_gap_max"] > 0.01


@pytest.mark.parametrize("name", ["qwen3.5-text", "gemma4-text", "nemotron", "deepseek"])
def test_a_group_a_next_turn_and_a_common_start_are_computed_once(family, name):
    system, params = list(range(300, 500)), SamplingParams(max_new_tokens=4, ignore_eos=True)
    with areno.Trainer(1, family(name, True)) as trainer:
        engine = trainer._driver.engine

        def cost(prompt, samples=1):
            before = engine.computed_tokens
            (result,) = trainer.rollout_token_batch([prompt], samples, params)
            return engine.computed_tokens - before, prompt + result.sequences[0].resp_tokens

        spent, history = cost([*system, 9, 9], 8)
        assert spent == 201 + 8 * 4
        assert cost([*history, 8, 8])[0] == 3 + 3
        cost([*system, 10, 10])
        assert cost([*system, 11, 11])[0] == 2 + 3


@pytest.mark.parametrize("heads", [1, 4, 6, 12, 32, 40])
def test_lightning_attentions_slopes_are_blooms(heads):
    expected = build_alibi_tensor(torch.ones(1, 2), heads, torch.float64)[:, 0, 1]
    assert alibi_slopes(heads) == pytest.approx(expected.tolist(), rel=1e-5)


@pytest.mark.parametrize("name", ["deepseek", "ling3", "ling2.5"])
@pytest.mark.parametrize("quantize", [None, "nf4"])
def test_latent_attention_caches_latents_and_decodes_with_its_adapter(family, name, quantize):
    config = ArenoConfig(lora={"rank": 2}, optimizer={"lr": 0.02}, runtime={"quantize": quantize})
    with areno.Trainer(1, family(name, True), custom_config=config) as trainer:
        latent = [
            m for m in trainer._driver.local.model.modules() if isinstance(m, LatentAttention)
        ]
        assert {mixer.cached_shapes for mixer in latent} == {((1, 12 + 4),)}
        for _ in range(3):
            (result,) = trainer.rollout_token_batch([[*range(300, 320)]], 2)
            rows = [
                TrainSequence.from_rollout(result.prompt_tokens, s, 1) for s in result.sequences
            ]
            assert trainer.train(rows, grpo_loss_fn)["logprob_gap_max"] < 1e-4


def test_qwen3_vl_moes_experts_may_be_stored_either_way(family, tmp_path):
    shutil.copytree(family("qwen3-vl-moe", False), tmp_path, dirs_exist_ok=True)
    stored = load_file(file := tmp_path / "model.safetensors")
    turned = {name: t.mT.contiguous() for name, t in stored.items() if ".experts." in name}
    assert turned
    save_file({name: t.clone() for name, t in (stored | turned).items()}, file, {"format": "pt"})
    testing.check_reference(tmp_path)
    testing.check_export(tmp_path)


def test_llama_4_runs_beside_its_tower_and_exports_it(tmp_path):
    tower = {"hidden_size": 16, "intermediate_size": 64, "num_hidden_layers": 1, "image_size": 28}
    tower |= dict.fromkeys(("vision_output_dim", "projector_input_dim", "projector_output_dim"), 16)
    rope = {"rope_type": "llama3", "rope_theta": 50.0, "factor": 16.0}  # as Scout's, with no ramp
    rope |= {
        "low_freq_factor": 1.0,
        "high_freq_factor": 1.0,
        "original_max_position_embeddings": 64,
    }
    text = families.LLAMA4 | {"rope_parameters": rope, "num_experts_per_tok": 1}
    config = transformers.Llama4Config(
        vision_config=tower | {"num_attention_heads": 2}, text_config=text
    )
    testing.perturb(transformers.Llama4ForConditionalGeneration(config)).save_pretrained(tmp_path)
    testing.check_reference(tmp_path)
    testing.check_export(tmp_path)


def test_a_llama_with_sliding_layers_is_ministral(tmp_path):
    sliding = {"layer_types": ["sliding_attention", "full_attention"] * 2, "sliding_window": 5}
    folder = testing.tiny_checkpoint(tmp_path, "ministral", head_dim=8, **sliding)
    theirs = tiny.oracle(folder)
    tiny.edit_json(folder / "config.json", architectures=["LlamaForCausalLM"], model_type="llama")
    testing.check_reference(folder, theirs)
    testing.check_decoding(folder)
