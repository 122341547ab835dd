"""Adapters load however another trainer started and saved them, unless it changed their base."""

import shutil

import peft
import pytest
import torch

from areno.api import ArenoError
from areno.api.roles import ModelRole
from helpers import tiny
from helpers.adapters import TOKENS, assert_same_scores, opened, peft_adapter, scores
from helpers.commands import succeeds

TARGETS = {"r": 4, "target_modules": ["q_proj", "down_proj"]}


def test_an_adapter_beside_its_bases_config_trains_scores_and_merges(project, ckpt):
    theirs = peft_adapter(tiny.oracle(ckpt), "axolotl", **TARGETS)
    expected = tiny.oracle_logprobs(theirs, TOKENS)
    shutil.copy(ckpt / "config.json", "axolotl")
    with opened(ckpt) as trainer:
        trainer.ensure_roles({"ref": ModelRole("ref", "axolotl")})
        assert tiny.relative_error(scores(trainer, "ref"), expected) < 1e-5
    succeeds("export axolotl merged --merge")
    assert tiny.relative_error(tiny.oracle_logprobs(tiny.oracle("merged"), TOKENS), expected) < 1e-5
    succeeds("run recipe.toml --ckpt axolotl --reward-in-process --max-steps 1")
    assert (project / "out/final/adapter_model.safetensors").is_file()


@pytest.mark.filterwarnings("ignore:.*(eva|low_cpu_mem_usage)")
@pytest.mark.parametrize("init", ["gaussian", "Gaussian", "eva", "orthogonal", "mica", "nora"])
def test_an_initialisation_that_keeps_the_base_scores_as_in_peft(ckpt, tmp_path, init):
    theirs = peft_adapter(tiny.oracle(ckpt), tmp_path, init_lora_weights=init, **TARGETS)
    with opened(ckpt, lora={"adapter_path": tmp_path}) as trainer:
        assert_same_scores(trainer, theirs)


@pytest.mark.parametrize(
    "options",
    [
        *({"init_lora_weights": init} for init in ("pissa", "pissa_niter_2", "olora")),
        {"kasa_config": peft.KasaConfig()},
    ],
)
def test_an_adapter_that_changed_its_base_is_refused(ckpt, tmp_path, options):
    base = tiny.oracle(ckpt)
    before = base.model.layers[0].self_attn.q_proj.weight.clone()
    peft_adapter(base, tmp_path, **options, **TARGETS)
    assert not torch.equal(base.model.layers[0].self_attn.q_proj.base_layer.weight, before)
    with pytest.raises(ArenoError, match=f"changed its base .see its {next(iter(options))}"):
        opened(ckpt, lora={"adapter_path": tmp_path}).init()
