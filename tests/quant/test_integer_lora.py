"""LoRA over int8 and int4 weights is exact within AReno, and near what `peft` does in floats."""

import shutil

import peft
import pytest
import torch
import torch.nn.functional as F

from areno.api import ArenoConfig, SamplingParams, TrainSequence, grpo_loss_fn
from areno.api.roles import ModelRole
from areno.checkpoint.build import build_skeleton, load_model, quantize_skeleton
from areno.checkpoint.source import Source
from areno.hardware.device import HOST, Placement
from areno.plugin import ArenoError
from areno.trainer.memory_plan import resident_bytes
from areno_kernels.cpu import integer
from helpers import families, tiny
from helpers.adapters import TOKENS, learn, opened, peft_adapter, scores
from helpers.commands import areno, succeeds
from helpers.marks import slow
from helpers.runs import RUN, logs, tensors

INT8 = {"quantize": "int8"}
ALL = {"rank": 2, "target_modules": ["all-linear"]}
each_format = pytest.mark.parametrize("quantize", ["int8", "int4"])


def gradient_of(trainer):
    learn(trainer, steps=1)
    moments = trainer._driver.local.learners["actor"].optimizer.moments
    return torch.cat([each.tensors()["mean"].flatten() for each in moments.values()]).clone()


@pytest.mark.parametrize(
    ("quantize", "error", "cosine"), [("int8", 0.01, 0.995), ("int4", 0.1, 0.85)]
)
def test_scores_are_near_pefts_and_gradients_near_the_float_ones(
    ckpt, tmp_path, backend, quantize, error, cosine
):
    theirs = peft_adapter(tiny.oracle(ckpt), tmp_path, target_modules="all-linear")
    lora, expected = {"adapter_path": tmp_path}, tiny.oracle_logprobs(theirs, TOKENS)
    with (
        opened(ckpt, lora=lora, runtime={"quantize": quantize}) as ours,
        opened(ckpt, lora=lora) as exact,
    ):
        assert 1e-5 < tiny.relative_error(scores(ours), expected) < error
        assert F.cosine_similarity(gradient_of(ours), gradient_of(exact), dim=0) > cosine


@each_format
@pytest.mark.parametrize("name", ["dense", "qwen3-moe"])
def test_the_sampler_and_the_trainer_agree_to_the_bit(ckpt, family, name, quantize):
    folder = ckpt if name == "dense" else family(name)
    with opened(folder, lora=ALL, runtime={"quantize": quantize}) as trainer:
        for count in (1, 3, 12):
            params = SamplingParams(max_new_tokens=6, seed=count)
            (result,) = trainer.rollout_token_batch([TOKENS], count, params)
            rows = [TrainSequence.from_rollout(TOKENS, each, 1) for each in result.sequences]
            fresh = [each[len(TOKENS) :] for each in trainer.score_logprobs("actor", rows)]
            assert fresh == [each.resp_logprobs for each in result.sequences]
            metrics = trainer.train(rows, grpo_loss_fn)
            assert metrics["logprob_gap_max"] == 0 < metrics["grad_norm"]


def test_an_update_reuses_the_rollouts_products_and_gets_the_same_weights(ckpt, monkeypatch):
    multiply, projected, found = integer.multiply, [], []

    def counted(a, weight, ends, is_projection):
        projected.append(len(a) * is_projection)
        return multiply(a, weight, ends, is_projection)

    monkeypatch.setattr(integer, "multiply", counted)
    for recomputes in (None, True):
        runtime = INT8 | {"activation_checkpointing": recomputes}
        with opened(ckpt, lora=ALL, runtime=runtime) as trainer:
            params = SamplingParams(max_new_tokens=8, seed=0, ignore_eos=True)
            (result,) = trainer.rollout_token_batch([TOKENS], 8, params)
            rows = [TrainSequence.from_rollout(TOKENS, each, 1) for each in result.sequences]
            projected.clear()
            trainer.train(rows, grpo_loss_fn)
            found.append((sum(projected), scores(trainer)))
    assert found[0][0] < found[1][0] / 2 and torch.equal(found[0][1], found[1][1])


QUICK = "qwen3-moe", "qwen3.5-moe-text"


@pytest.mark.parametrize("name", [n if n in QUICK else slow(n) for n in families.FAMILIES])
def test_every_family_scores_near_its_float_model_and_learns(family, name):
    """Random models differ in how much they amplify an error, so NF4's is the yardstick. Its
    products are 9% off, and int8's 1.5%."""
    with (
        opened(family(name)) as floats,
        opened(family(name), lora=ALL, runtime={"quantize": "nf4"}) as nf4,
    ):
        exact = scores(floats)
        yardstick = (scores(nf4) - exact).abs().median()
    with opened(family(name), lora=ALL, runtime=INT8) as trainer:
        start = scores(trainer)
        assert 0 < (start - exact).abs().median() < yardstick / 3
        learn(trainer)
        assert scores(trainer).mean() > start.mean()


def test_the_fallback_runs_in_integers(ckpt):
    runtime = INT8 | {"model_impl": "transformers"}
    with opened(ckpt, lora=ALL, runtime=runtime) as trainer:
        expected = tiny.oracle_logprobs(tiny.oracle(ckpt), TOKENS)
        assert 1e-5 < tiny.relative_error(scores(trainer), expected) < 0.01
        assert learn(trainer)["grad_norm"] > 0


@pytest.mark.parametrize("layout", [{}, {"tp_size": 1, "fsdp": True}], ids=["tp", "fsdp"])
@pytest.mark.parametrize("name", ["dense", slow("qwen3-moe")])
def test_two_ranks_hold_nearly_the_same_model(ckpt, family, name, layout):
    folder, found = ckpt if name == "dense" else family(name), []
    for ranks, own in ((1, {}), (2, layout)):
        with opened(folder, ranks, lora=ALL, runtime=INT8, **own) as trainer:
            found.append((scores(trainer), learn(trainer, steps=1)["grad_norm"]))
    # A tensor-parallel rank rotates and rounds its own columns.
    assert tiny.relative_error(found[1][0], found[0][0]) <= (0 if layout else 0.01)
    assert found[1][1] == pytest.approx(found[0][1], rel=1e-5 if layout else 0.05)


def test_a_head_that_trains_is_not_quantized(ckpt):
    lora = {"rank": 2, "target_modules": ["q_proj"], "modules_to_save": ["lm_head"]}
    with opened(ckpt, lora=lora, runtime=INT8) as trainer:
        head = trainer._driver.local.model.head_weight
        before = head.detach().clone()
        learn(trainer)
        assert (head - before).abs().max() > 1e-2


def test_a_reference_with_its_own_head_leaves_the_policys_alone(ckpt, tmp_path):
    lora = {"rank": 2, "target_modules": ["q_proj"], "modules_to_save": ["lm_head"]}
    with opened(ckpt, lora=lora, runtime=INT8) as trainer:
        learn(trainer)
        trainer.save_checkpoint(tmp_path)
        trained = scores(trainer)
    with opened(ckpt, lora=ALL, runtime=INT8) as trainer:
        before = scores(trainer)
        trainer.ensure_roles({"ref": ModelRole("ref", str(tmp_path))})
        assert torch.equal(scores(trainer, "ref"), trained) and torch.equal(scores(trainer), before)


@each_format
def test_an_adapter_remembers_its_format_and_merges_into_the_original_weights(
    project, ckpt, quantize
):
    assert f"over {quantize} weights" in succeeds(
        f"{RUN} --lora-rank 2 --max-steps 2 --quantize {quantize}"
    )
    lora = {"adapter_path": "out/final"}
    with (
        opened(ckpt, lora=lora) as own,
        opened(ckpt, lora=lora, runtime={"quantize": quantize}) as told,
    ):
        assert torch.equal(scores(own), scores(told))
    assert "Drop --quantize" in areno(f"export out merged --merge --quantize {quantize}").output
    assert "the unquantized weights" in succeeds("export out/final merged --merge")
    theirs = peft.PeftModel.from_pretrained(tiny.oracle(ckpt), "out/final")
    merged, expected = (tiny.oracle_logprobs(m, TOKENS) for m in (tiny.oracle("merged"), theirs))
    assert tiny.relative_error(merged, expected) < 1e-5


def test_a_run_resumes_to_the_bit_and_only_in_its_own_format(project):
    run = f"{RUN} --lora-rank 2 --save-interval 2 --resume --max-steps 4"
    succeeds(f"{run} --quantize int8")
    unbroken = tensors("out"), logs("out")
    shutil.rmtree("out/step_000004")
    assert "quantize" in (refused := areno(f"{run} --quantize int4")).output and refused.exit_code
    succeeds(f"{run} --quantize int8")
    assert (tensors("out"), logs("out")) == unbroken


def test_the_memory_plan_counts_the_heads_copy(ckpt):
    source, placement = Source(str(ckpt)), Placement(HOST, torch.float32, quantize="int8")
    model = load_model(source, placement=placement, is_frozen=True)
    held = sum(each.nbytes for each in (*model.parameters(), *model.integer_head.parameters()))
    assert resident_bytes(model, ArenoConfig(), trains=False) == held


def test_a_gpu_is_refused_by_name(ckpt):
    source = Source(str(ckpt))
    placement = Placement(torch.device("cuda"), torch.bfloat16, quantize="int8")
    with pytest.raises(ArenoError, match="int8 weights run only on a CPU"):
        quantize_skeleton(build_skeleton(source, placement=placement), source)
