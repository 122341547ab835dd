"""Activation checkpointing saves memory."""

import torch

from areno.batch.forest import merge
from helpers import tiny


def test_activation_checkpointing_saves_far_fewer_activations(ckpt, backend):
    model, (forest, _) = tiny.ours(ckpt), merge([[3] * 200])

    def floats_kept(recompute):
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.numel()), id):
            model(forest, recompute=recompute)
        return sum(sizes)

    assert floats_kept(True) < floats_kept(False) / 3
