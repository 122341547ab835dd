"""The load-balancing loss is the Switch Transformer's, however an update is divided."""

import pytest
import torch
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

from areno.api import ArenoConfig, ArenoError, Trainer, TrainSequence, grpo_loss_fn, sft_loss_fn
from helpers import architectures, tiny

STEM = [*range(300, 340)]
ROWS = [STEM + [400 + n] * (3 + 2 * n) for n in range(4)]
COEF = 5.0


def expected(folder, trains_likelihood):
    """The function of `transformers` pools its layers, and omits a division by the choices."""
    model = tiny.oracle(folder)
    outputs = [model(torch.tensor([row[:-1]]), output_router_logits=True) for row in ROWS]
    layers = [torch.cat(each) for each in zip(*(o.router_logits for o in outputs), strict=True)]
    balance = torch.stack([load_balancing_loss_func((each,), 6, 2) / 2 for each in layers]).mean()
    likelihood = -torch.cat([tiny.oracle_logprobs(model, row) for row in ROWS]).mean()
    (COEF * balance + likelihood * trains_likelihood).backward()
    counts = [each.topk(2).indices.flatten().bincount(minlength=6).float() for each in layers]
    return {
        "router_aux_loss": balance.item(),
        "grad_norm": torch.cat([p.grad.flatten() for p in model.parameters()]).norm().item(),
        "expert_load_max": torch.stack([each.max() / each.mean() for each in counts]).mean().item(),
        "experts_unused": (torch.cat(counts) == 0).float().mean().item(),
    }


@pytest.mark.parametrize("impl", ["native", "transformers"])
@pytest.mark.parametrize(
    ("ranks", "runtime", "loss"),
    [
        (1, {}, sft_loss_fn),
        (1, {}, grpo_loss_fn),  # its rows have no advantage, and still count
        (1, {"micro_batch_tokens": 8, "activation_checkpointing": True}, sft_loss_fn),
        (2, {}, sft_loss_fn),
    ],
)
def test_the_loss_and_its_gradient_are_the_papers(family, impl, ranks, runtime, loss):
    folder = family("qwen3-moe", True)
    config = ArenoConfig(router_aux_loss_coef=COEF, runtime=runtime | {"model_impl": impl})
    with Trainer(ranks, folder, custom_config=config) as trainer:
        rows = [TrainSequence(tokens=row, scalar_advantage=0) for row in ROWS]
        found, wanted = trainer.train(rows, loss, None), expected(folder, loss is sft_loss_fn)
    assert {name: found[name] for name in wanted} == pytest.approx(wanted, rel=1e-4)


def test_the_load_is_logged_without_the_loss_and_a_dense_model_refuses_it(ckpt, tmp_path):
    with Trainer(1, architectures.save(tmp_path, "MixtralForCausalLM")) as trainer:
        found = trainer.train([TrainSequence(tokens=row) for row in ROWS], sft_loss_fn, None)
    assert found["expert_load_max"] == pytest.approx(expected(tmp_path, True)["expert_load_max"])
    assert "router_aux_loss" not in found
    with pytest.raises(ArenoError, match="has no router to balance"):
        Trainer(1, ckpt, custom_config=ArenoConfig(router_aux_loss_coef=0.01)).init()
