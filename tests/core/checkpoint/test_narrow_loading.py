"""A frozen model's matrices are read straight into bf16, wherever that loses no bit."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from areno import Trainer
from areno.api import ArenoConfig
from areno.checkpoint.build import load_model
from areno.checkpoint.source import Source
from areno.checkpoint.weights import named_views
from areno.plugin import ModelRole
from helpers import tiny


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_one_inexact_value_keeps_only_its_own_fused_matrix_wide(ckpt, tmp_path, dtype):
    tiny.oracle(ckpt).bfloat16().save_pretrained(tmp_path)
    file, inexact = tmp_path / "model.safetensors", "model.layers.1.self_attn.k_proj.weight"
    stored = {name: tensor.to(dtype).clone() for name, tensor in load_file(file).items()}
    stored[inexact] = stored[inexact].float()
    stored[inexact][-1, -1] = 1 + 2**-8
    save_file(stored, file)

    model = load_model(source := Source(tmp_path), is_frozen=True)
    wide = [name for name, p in model.named_parameters() if p.ndim > 1 and p.dtype == torch.float32]
    assert wide == ["layers.1.mixer.qkv.weight"]
    for name, view in named_views(model, source.adapter).items():
        assert torch.equal(view.float(), stored[name].float()), name


def test_whatever_trains_stays_in_fp32(ckpt, tmp_path):
    tiny.oracle(ckpt).bfloat16().save_pretrained(tmp_path)
    for lora in (None, {"rank": 2}):
        with Trainer(1, tmp_path, custom_config=ArenoConfig(lora=lora)) as trainer:
            trainer.ensure_roles({"critic": ModelRole("critic", str(tmp_path), trainable=True)})
            for role in trainer._driver.local.roles.values():
                matrices = [p for p in role.model.parameters() if p.ndim > 1]
                kinds = {(p.requires_grad, p.dtype) for p in matrices}
                assert kinds == {(True, torch.float32), *[(False, torch.bfloat16)] * bool(lora)}
