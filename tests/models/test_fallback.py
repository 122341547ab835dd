"""The fallback computes what `transformers` does, or refuses the model."""

from dataclasses import replace
from functools import cache

import peft
import pytest
import torch
import transformers
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from areno import Trainer, testing
from areno.api import ArenoError, SamplingParams, TrainSequence, grpo_loss_fn
from areno.api.roles import ModelRole
from areno.batch.forest import merge
from areno.checkpoint.build import build_skeleton, load_model
from areno.checkpoint.source import Source
from areno.hardware.device import Placement
from areno.nn.cache import mixers
from areno_models_transformers.layers import HostedAttention, HostedLinear
from helpers import architectures, families, tiny
from helpers.adapters import (
    assert_same_scores,
    assert_same_scores_and_gradients,
    learn,
    opened,
    peft_adapter,
)
from helpers.commands import areno, lines, succeeds
from helpers.quantized import in_bitsandbytes, rewritten, save_bitsandbytes
from helpers.runs import RUN
from helpers.servers import serving

MISTRAL, GPT2, GPT_OSS = "MistralForCausalLM", "GPT2LMHeadModel", "GptOssForCausalLM"
NAMES = [MISTRAL, GPT2, GPT_OSS, "Gemma2ForCausalLM"]
NAMES += [
    f"{name}ForCausalLM"
    for name in ("Mixtral", "Gemma3", "Phi3", "Olmo3", "Granite", "Glm4", "Phi")
]
NAMES.append("InternVLForConditionalGeneration")


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return cache(lambda name: architectures.save(tmp_path_factory.mktemp(name), name))


@pytest.mark.parametrize("name", NAMES)
def test_an_architecture_passes_the_conformance_kit(saved, name):
    folder = saved(name)
    assert Source(folder).fallback == "transformers"
    assert architectures.can_split(folder) == (name != GPT2)
    for title, check in testing.CHECKS.items():
        if title != "tensor_parallel" or name != GPT2:
            check(folder)


@pytest.mark.parametrize("name", architectures.HYBRIDS)
def test_a_hybrid_passes_the_conformance_kit_on_our_mixers_and_is_exact(tmp_path, name):
    folder = architectures.save(tmp_path, name)
    assert Source(folder).fallback == "transformers"
    for check in testing.CHECKS.values():
        check(folder)
    with opened(folder) as trainer:
        metrics = trainer.train(sampled(trainer), grpo_loss_fn, mini_bs=None)
    assert metrics["logprob_gap_max"] == 0 and metrics["reused_tokens"] > 0


def sampled(trainer):
    (result,) = trainer.rollout_token_batch([[*range(300, 320)]], 8, SamplingParams(seed=0))
    return [TrainSequence.from_rollout(result.prompt_tokens, s, 1) for s in result.sequences]


@pytest.mark.parametrize("name", ["qwen3-moe", "deepseek"])
def test_older_experts_are_replayed_as_they_are_natively(family, name):
    found = []
    for impl in ("native", "transformers"):
        with opened(family(name), lr=0, runtime={"model_impl": impl}) as trainer:
            rows = sampled(trainer)
            for key, weight in trainer._driver.local.model.named_parameters():
                if key.endswith(("router.weight", "mlp.gate.weight")):
                    weight.data.copy_(weight.flip(0))
            trainer._driver.local.executor.kept.clear()
            found.append(trainer.train(rows, grpo_loss_fn, mini_bs=None)["grad_norm"])
            for row in rows:
                row.draws = [draw.model_copy(update={"routes": ()}) for draw in row.draws]
            chosen_again = trainer.train(rows, grpo_loss_fn, mini_bs=None)["grad_norm"]
            assert chosen_again != pytest.approx(found[-1], rel=1e-3)
    assert found[1] == pytest.approx(found[0], rel=1e-4)


@pytest.mark.parametrize("name", [GPT_OSS, "Gemma2ForCausalLM"])
def test_sinks_and_caps_pass_on_the_reference_ops_too(saved, name, backend):
    testing.check_reference(saved(name))
    testing.check_decoding(saved(name))


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("JambaForCausalLM", "mix tokens outside attention"),
        ("BloomForCausalLM", "no attention that can be replaced"),
        ("Llama4ForCausalLM", "its attention is in chunks"),
        ("DogeForCausalLM", "its own attention mask"),
        ("MarianForCausalLM", "its logits differ from those of transformers"),
    ],
)
def test_what_would_be_wrong_is_refused_at_load(saved, name, words):
    assert words.lower() in architectures.refusal(saved(name), "transformers").lower()


def shifted(mlp):
    return lambda self, x: mlp(
        self, x + 0.05 * x.roll(1, 1) * (torch.arange(x.shape[1]) > 0)[:, None]
    )


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_check_at_load_finds_slight_mixing_outside_attention(saved, monkeypatch, dtype):
    kind = transformers.models.mistral.modeling_mistral.MistralMLP
    folder, runtime = saved(MISTRAL), {"dtype": dtype, "quantize": "nf4"}
    with opened(folder, lora={"rank": 1}, runtime=runtime):
        monkeypatch.setattr(kind, "forward", shifted(kind.forward))
    with pytest.raises(ArenoError, match=r"would be wrong.*a cached step"):
        opened(folder, lora={"rank": 1}, runtime=runtime).init()


def test_the_check_at_load_finds_a_fault_of_ours(saved, monkeypatch):
    mix = HostedAttention.mix
    monkeypatch.setattr(
        HostedAttention, "mix", lambda *a, **given: mix(*a, **given | {"s_aux": None})
    )
    assert "would be wrong" in architectures.refusal(saved(GPT_OSS))


def test_what_a_few_tokens_cannot_show_is_read_from_the_model(tmp_path):
    def skeleton(config):
        config.architectures = [type(config).__name__.replace("Config", "ForCausalLM")]
        config.save_pretrained(tmp_path)
        return build_skeleton(Source(tmp_path))

    gemma = skeleton(transformers.Gemma2Config(num_hidden_layers=2))
    assert [mixer.window for mixer in mixers(gemma)] == [4096, None]
    factors = {"short_factor": [1.0] * 48, "long_factor": [4.0] * 48}
    rope = {"rope_type": "longrope", "rope_theta": 1e4, **factors}
    phi = transformers.Phi3Config(
        num_hidden_layers=1, max_position_embeddings=131072, rope_parameters=rope
    )
    assert skeleton(phi).config.context_len == 4096


@pytest.mark.parametrize(
    ("name", "options"),
    [
        (GPT2, {"target_modules": "all-linear"}),
        ("Gemma2ForCausalLM", {"target_modules": ["q_proj", "embed_tokens"]}),
        (MISTRAL, {"target_modules": ["q_proj"], "modules_to_save": ["norm", "lm_head"]}),
        (
            GPT_OSS,
            {
                "target_modules": ["v_proj"],
                "target_parameters": ["experts.gate_up_proj", "experts.down_proj"],
            },
        ),
    ],
)
def test_adapters_go_both_ways_with_peft(saved, tmp_path, name, options):
    theirs = peft_adapter(tiny.oracle(saved(name)).eval(), tmp_path, **options).eval()
    with opened(saved(name), lora={"adapter_path": tmp_path}) as trainer:
        learn(trainer)
        trainer.save_checkpoint(tmp_path / "trained")
        base = tiny.oracle(saved(name))
        assert_same_scores(trainer, peft.PeftModel.from_pretrained(base, tmp_path / "trained"))
    if name != "Gemma2ForCausalLM":  # by default transformers leaves its soft cap out
        assert_same_scores_and_gradients(saved(name), theirs, tmp_path)


def test_peft_loads_falcon_h1s_default_adapter(saved, tmp_path):
    with opened(folder := saved("FalconH1ForCausalLM"), lora={"rank": 2}) as trainer:
        learn(trainer)
        trainer.save_checkpoint(tmp_path / "trained")
        theirs = peft.PeftModel.from_pretrained(tiny.oracle(folder), tmp_path / "trained")
        assert_same_scores(trainer, theirs)


def test_a_convolution_over_one_token_keeps_no_state_and_samples(tmp_path):
    sizes = {
        "hidden_size": 32,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "vocab_size": 400,
    }
    layers = {"num_hidden_layers": 2, "layer_types": ["conv", "full_attention"], "conv_L_cache": 1}
    model = transformers.Lfm2ForCausalLM(
        transformers.Lfm2Config(**sizes, **layers, intermediate_size=48)
    )
    testing.perturb(model).save_pretrained(tmp_path)
    with opened(tmp_path) as trainer:
        params = SamplingParams(max_new_tokens=4, ignore_eos=True)
        (result,) = trainer.rollout_token_batch([[300, 301]], 1, params)
    row = TrainSequence.from_rollout(result.prompt_tokens, result.sequences[0], 1)
    expected = tiny.oracle_logprobs(model, row.tokens)[-4:].tolist()
    assert row.logprobs[-4:] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("name", [MISTRAL, GPT2])
def test_quantized_weights_are_those_of_bitsandbytes(saved, tmp_path, name):
    save_bitsandbytes(saved(name), tmp_path)
    for folder, quantize in ((tmp_path, None), (saved(name), "nf4")):
        with opened(folder, lora={"rank": 2}, runtime={"quantize": quantize}) as trainer:
            assert_same_scores(trainer, in_bitsandbytes(saved(name)))


def test_gpt_oss_trains_on_its_mxfp4_experts(tmp_path):
    plain, values = architectures.save(tmp_path / "plain", GPT_OSS, intermediate_size=32), {}

    def quantize(key, tensor):
        if tensor.ndim == 3:
            shape = len(tensor), tensor.shape[2], tensor.shape[1] // 32
            blocks = torch.randint(256, (*shape, 16), dtype=torch.uint8)
            scales = torch.randint(120, 123, shape, dtype=torch.uint8)
            values[key] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
            return {f"{key}_blocks": blocks, f"{key}_scales": scales}

    folder = rewritten(plain, tmp_path / "mx", transformers.Mxfp4Config().to_dict(), quantize)
    (theirs := tiny.oracle(plain)).load_state_dict(values, strict=False)
    with opened(folder, lora={"rank": 2, "target_modules": ["all-linear"]}) as trainer:
        assert_same_scores(trainer, theirs)
        learn(trainer)
        trainer.save_checkpoint(tmp_path / "adapter")
        succeeds(f"export {tmp_path}/adapter {tmp_path}/merged --merge")
        assert_same_scores(trainer, tiny.oracle(tmp_path / "merged"))


def test_a_critic_and_a_reward_model_run_on_the_fallback(saved, tmp_path):
    scorer = transformers.AutoModelForSequenceClassification.from_pretrained(
        saved(MISTRAL), num_labels=1
    )
    scorer.save_pretrained(tmp_path)
    tokens = [*range(300, 320)]
    with opened(saved(MISTRAL)) as trainer:
        roles = (
            ModelRole("reward", str(tmp_path)),
            ModelRole("critic", str(saved(MISTRAL)), trainable=True),
        )
        trainer.ensure_roles({role.name: role for role in roles})
        expected = scorer(torch.tensor([tokens])).logits.item()
        assert trainer.score_rewards("reward", [tokens]) == pytest.approx([expected], abs=1e-5)
        row = TrainSequence(tokens=tokens, returns=[1.0] * 20)
        assert trainer.train_values("critic", [row])["grad_norm"] > 0


def test_a_run_says_what_runs_it_and_resumes_and_serves(project, saved):
    assert "Qwen3ForCausalLM runs on its native adapter" in succeeds(f"{RUN} --dry-run")
    assert "runs on the transformers fallback" in succeeds(
        f"{RUN} --dry-run --model-impl transformers"
    )
    run = f"{RUN} --ckpt {saved(GPT_OSS)} --resume --dtype bfloat16"
    assert "No model 'GptOssForCausalLM'" in areno(f"{run} --model-impl native").output
    assert "GptOssForCausalLM runs on the transformers fallback" in succeeds(f"{run} --max-steps 1")
    succeeds(f"{run} --max-steps 2")
    assert len(lines("out/metrics.jsonl")) == 2
    with serving("out") as client:
        reply = client.completions.create(
            model="m", prompt=[300, 301], max_tokens=4, temperature=0, logprobs=1
        )
    assert reply.usage.completion_tokens == 4


def test_forced_onto_the_fallback_a_native_model_has_the_same_gradient(ckpt):
    found = []
    for impl in ("native", "transformers"):
        with opened(ckpt, runtime={"model_impl": impl, "micro_batch_tokens": 16}) as trainer:
            (result,) = trainer.rollout_token_batch([[*range(3, 40)]], 4, SamplingParams(seed=0))
            rows = [
                TrainSequence.from_rollout(result.prompt_tokens, s, 1) for s in result.sequences
            ]
            metrics = trainer.train(rows, grpo_loss_fn)
            assert metrics["logprob_gap_max"] < 1e-5
            found.append(
                ([row.tokens for row in rows], pytest.approx(metrics["grad_norm"], rel=1e-4))
            )
    assert found[0][0] == found[1][0] and found[0][1].expected == found[1][1]


@pytest.mark.slow
def test_gpt2_gives_the_greedy_text_of_transformers():
    name, params = "openai-community/gpt2", SamplingParams(greedy=True, max_new_tokens=24)
    with Trainer(1, name) as trainer:
        prompt = trainer.get_tokenizer().encode("The history of the bicycle began")
        (result,) = trainer.rollout_token_batch([prompt], 1, params)
    expected = tiny.oracle(name).generate(torch.tensor([prompt]), max_new_tokens=24)
    assert prompt + result.sequences[0].resp_tokens == expected[0].tolist()


def test_a_model_that_counts_positions_for_itself_is_refused(tmp_path):
    """Llama 4 scales its queries by their index, but only from the 8,192nd on."""
    folder = architectures.save(
        tmp_path, "Llama4ForCausalLM", attention_chunk_size=512, no_rope_layers=[1, 0]
    )
    assert "count positions in their own way" in architectures.refusal(folder, "transformers")


def test_a_linear_layer_of_the_models_own_takes_lora(saved):
    testing.check_lora(saved("FalconForCausalLM"))


def test_added_tokens_grow_a_heads_bias(saved, tmp_path):
    folder = architectures.save(
        tmp_path / "base", "PhiForCausalLM", vocab_size=len(families.tokenizer())
    )
    with opened(folder, add_tokens=["<plan>"]) as trainer:
        learn(trainer)
        trainer.save_checkpoint(tmp_path / "trained")
        assert_same_scores(trainer, tiny.oracle(tmp_path / "trained"))


def test_a_sigmoid_router_is_balanced_as_it_is_natively(family):
    found = []
    for impl in ("native", "transformers"):
        with opened(
            family("deepseek"), router_aux_loss_coef=1, runtime={"model_impl": impl}
        ) as trainer:
            metrics = learn(trainer, steps=1)
        found.append([metrics["router_aux_loss"], metrics["grad_norm"]])
    assert found[1] == pytest.approx(found[0], rel=1e-4)


def with_16_bit_activations(folder):
    """Returns the model as a GPU would hold it, on the reference ops."""
    model = load_model(Source(folder), placement=Placement(dtype=torch.bfloat16))
    model.placement = replace(model.placement, widens=False)
    model._narrow_activations()
    return model


@pytest.mark.parametrize("name", NAMES)
def test_on_a_gpu_the_models_own_code_gets_16_bit_activations(saved, name):
    model, (forest, _), seen = with_16_bit_activations(saved(name)), merge([[*range(20, 32)]]), []
    for layer in model.layers:
        layer.register_forward_hook(lambda _, x, y: seen.append(y[0].dtype))
    for module in model.layers.modules():
        if isinstance(module, HostedLinear):
            module.register_forward_hook(lambda _, x, y: seen.extend([x[0].dtype, y.dtype]))
    hidden = model(forest)
    assert {*seen} == {torch.bfloat16}
    hidden.float().square().sum().backward()
    assert all(p.grad.isfinite().all() for p in model.layers.parameters() if p.grad is not None)
    exact = model._exactly(forest, None)
    assert ((hidden - exact).norm(dim=1) / exact.norm(dim=1)).median() < 0.05


@pytest.mark.parametrize(
    "needs_fp32",
    [lambda x: x @ torch.eye(x.shape[-1]), lambda x: x * 300 * 300 * 300 / 300 / 300 / 300],
    ids=["a matrix of its own", "an overflow"],
)
def test_code_that_fails_in_16_bits_stays_in_fp32(saved, monkeypatch, needs_fp32):
    mlp = transformers.models.mistral.modeling_mistral.MistralMLP
    forward, (forest, _) = mlp.forward, merge([[*range(20, 32)]])
    monkeypatch.setattr(mlp, "forward", lambda self, x: forward(self, needs_fp32(x)))
    model = load_model(Source(saved(MISTRAL)))
    exact = model(forest)
    for matrix in model.matrices():
        matrix.data = matrix.data.half()
    model.placement = replace(model.placement, dtype=torch.float16, widens=False)
    model._narrow_activations()
    assert (model(forest) - exact).norm() < 0.01 * exact.norm()
