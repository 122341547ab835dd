"""These helpers hold an adapter in AReno against the same adapter in `peft`."""

import peft
import torch
from safetensors.torch import load_file

from areno.api import ArenoConfig, Trainer, TrainSequence, sft_loss_fn
from helpers import tiny

TOKENS = list(range(3, 30))


def opened(ckpt, world_size=1, lr=1e-2, **settings):
    config = ArenoConfig(**{"optimizer": {"lr": lr}, "seed": 0, "tp_size": world_size} | settings)
    return Trainer(world_size, ckpt, custom_config=config)


def scores(trainer, role="actor", tokens=TOKENS):
    return torch.tensor(trainer.score_logprobs(role, [tokens])[0][1:])


def learn(trainer, tokens=TOKENS, steps=3):
    for _ in range(steps):
        metrics = trainer.train([TrainSequence(tokens=tokens)], sft_loss_fn)
    return metrics


def peft_adapter(base, folder, **options):
    """Saves an adapter none of whose tensors is as it starts, and returns the model with it."""
    torch.manual_seed(0)
    model = peft.get_peft_model(base, peft.LoraConfig(**{"r": 3, "lora_alpha": 5} | options))
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.1 * torch.randn_like(parameter)  # in place, to keep any tie
    model.save_pretrained(folder)
    return model


def assert_same_scores(trainer, theirs, tokens=TOKENS):
    expected = tiny.oracle_logprobs(theirs, tokens)
    assert tiny.relative_error(scores(trainer, tokens=tokens), expected) < 1e-5


def assert_same_scores_and_gradients(ckpt, theirs, folder, **settings):
    """Each side saves its gradients in place of its weights, so that the names must agree too."""
    optimizer = {"lr": 0, "betas": (0, 0)}  # the first moment is then the gradient
    with opened(ckpt, optimizer=optimizer, lora={"adapter_path": folder}, **settings) as trainer:
        assert_same_scores(trainer, theirs)
        learn(trainer, steps=1)
        for own, moments in trainer._driver.local.learners["actor"].optimizer.moments.items():
            own.data = moments.tensors()["mean"].view_as(own).clone()
        trainer.save_checkpoint(folder / "ours")
    (-tiny.oracle_logprobs(theirs, TOKENS).mean()).backward()
    for parameter in theirs.parameters():
        if parameter.requires_grad:
            parameter.data = parameter.grad
    expected = peft.get_peft_model_state_dict(theirs, save_embedding_layers=False)
    found = load_file(folder / "ours/adapter_model.safetensors")
    errors = {name: tiny.relative_error(found[name], expected[name]) for name in expected}
    assert errors and {name: error for name, error in errors.items() if not error < 1e-4} == {}
