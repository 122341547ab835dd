"""Micro-batches are sized from an estimate, which these tests hold against what autograd keeps."""

import random

import pytest
import torch

from areno.api import TrainSequence, sft_loss_fn
from areno.batch.forest import merge
from areno.learner.limits import MicroBatchLimits
from areno.trainer.activation_memory import saved_bytes_per_token
from helpers import families, tiny
from helpers.trainers import opened

LAYERS = 12


def measured_bytes_per_token(model, recompute):
    """Returns how much more autograd saves for each token that a forest gains."""

    def saved_bytes(count):
        storages = {}

        def note(tensor):
            storage = tensor.untyped_storage()
            storages[storage.data_ptr()] = storage  # held, so that no address is used twice
            return tensor

        tokens = random.Random(0).choices(range(3, 30), k=count)
        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            model(merge([tokens])[0], recompute=recompute)
        return sum(storage.nbytes() for storage in storages.values())

    return (saved_bytes(128) - saved_bytes(64)) / 64


def estimated_and_measured(folder, recompute=False, **settings):
    with opened(folder, dtype="float32", **settings) as trainer:
        model = trainer._driver.local.learners["actor"].model
        return saved_bytes_per_token(model, recompute), measured_bytes_per_token(model, recompute)


@pytest.mark.parametrize("settings", [{}, {"lora": {"rank": 4}}], ids=["full", "LoRA"])
@pytest.mark.parametrize("variant", ["llama", "qwen3"])
def test_a_dense_models_estimate_is_what_autograd_keeps_and_a_layer_more(
    tmp_path, variant, settings
):
    folder = tiny.save(tmp_path, variant, num_hidden_layers=LAYERS)
    estimated, measured = estimated_and_measured(folder, **settings)
    assert measured <= estimated <= measured * (LAYERS + 2) / LAYERS


def test_with_recomputation_the_estimate_is_each_layers_input_and_two_whole_layers(tmp_path):
    folder = tiny.save(tmp_path, "llama", num_hidden_layers=LAYERS)
    _, whole = estimated_and_measured(folder)
    estimated, inputs = estimated_and_measured(folder, recompute=True)
    assert inputs + whole / LAYERS <= estimated <= inputs + 3 * whole / LAYERS


@pytest.mark.parametrize("name", families.FAMILIES)
def test_no_familys_estimate_is_too_low(family, name):
    estimated, measured = estimated_and_measured(family(name))
    assert measured <= estimated


@pytest.mark.parametrize(("rows", "length", "recomputes"), [(2, 20, False), (40, 2, True)])
def test_a_hybrid_recomputes_where_many_short_segments_would_each_save_a_state(
    family, rows, length, recomputes
):
    batch = [TrainSequence(tokens=[3, 4, *[5 + n] * length]) for n in range(rows)]
    with opened(family("qwen3.5-text"), dtype="float32") as trainer:
        learner, asked = trainer._driver.local.learners["actor"], []
        learner.limits = MicroBatchLimits(100, recompute_above=100)
        learner.model.register_forward_pre_hook(
            lambda _, __, named: asked.append(named["recompute"]), with_kwargs=True
        )
        trainer.train(batch, sft_loss_fn, mini_bs=None)
    assert asked == [recomputes]
