"""A checkpoint's training state holds no pickle, and that of format 1 is read without running any.

The last release of format 1 wrote both fixtures. `format_1` is a PPO run on one rank. Over its
base, `state_format_1` is two steps of LoRA with 8-bit moments, on two tensor-parallel ranks.
"""

import json
import pickle
import shutil
import weakref
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file

from areno.api import ArenoError
from areno.learner import state_files
from helpers import tiny
from helpers.adapters import learn, opened, scores
from helpers.commands import areno, saved_state, succeeds

PPO_STATE = "format_1/run/step_000002/resume"


def as_torch_reads(folder):
    reader = dcp.FileSystemReader(folder)
    listed = reader.read_metadata().state_dict_metadata
    tensors = {
        name: torch.empty(each.size, dtype=each.properties.dtype) for name, each in listed.items()
    }
    dcp.load(tensors, storage_reader=reader, no_dist=True)
    return tensors


def save(trainer, run):
    trainer.save_checkpoint(run / "final")
    trainer._driver.save_state(run / "final")


class Planted:
    """Unpickling this creates a file."""

    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return open, (self.path, "w")


@pytest.fixture
def fixtures(root, tmp_path):
    for name in ("format_1", "state_format_1"):
        shutil.copytree(root / "tests/fixtures" / name, tmp_path / name, symlinks=True)
    return tmp_path


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("folder", [PPO_STATE, "state_format_1/resume"])
def test_format_1_is_read_as_torch_reads_it(fixtures, folder):
    expected = {name: each.float() for name, each in as_torch_reads(fixtures / folder).items()}
    found = dict(state_files.whole_tensors(fixtures / folder))
    assert expected
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_two_ranks_restore_format_1_and_save_the_same_bits(fixtures):
    stored = fixtures / "state_format_1"
    settings = {"lora": {"adapter_path": stored}, "optimizer": {"adam_8bit": True}}
    with opened(fixtures / "format_1/base", 2, **settings) as trainer:
        trainer._driver.restore(stored)
        assert trainer.weight_version == 2
        save(trainer, fixtures)
    expected = as_torch_reads(stored / "resume")
    assert any("rank 1 of 2" in name and each.any() for name, each in expected.items())
    torch.testing.assert_close(saved_state(fixtures), expected, rtol=0, atol=0)


@pytest.mark.parametrize("name", [".metadata", "__0_0.distcp"])
def test_a_pickle_planted_in_format_1_is_refused_and_not_run(fixtures, monkeypatch, name):
    planted = pickle.dumps(Planted(marker := fixtures / "it ran"), protocol=2)
    pickle.loads(planted).close()
    marker.unlink()  # so it would have run

    with (fixtures / PPO_STATE / name).open("r+b") as file:
        file.write(planted)
    tiny.edit_json(fixtures / PPO_STATE / "progress.json", checksums={})
    monkeypatch.chdir(fixtures / "format_1")
    result = areno("run recipe.toml --reward-in-process --resume --max-steps 3")
    assert result.exit_code and f"{name} is not as AReno saves it" in result.output
    assert not marker.exists()


def test_a_checkpoint_holds_only_text_and_safetensors(project):
    settings = "--algo ppo --critic-warmup-steps 0 --batch-size 2 --max-steps 1 --adam-8bit"
    succeeds(f"run recipe.toml --reward-in-process {settings}")
    files = [path for path in Path("out/final").rglob("*") if path.is_file()]
    kinds = {path.suffix for path in files if path.stat().st_size}  # `.result` is an empty mark
    assert kinds == {".json", ".jinja", ".safetensors"}
    for path in files:
        if path.suffix == ".safetensors":
            assert load_file(path)
        elif path.suffix == ".json":
            assert json.loads(path.read_text())
    assert saved_state("out", "critic.*.weight") and saved_state("out", "actor.*8-bit*")


@pytest.mark.parametrize("adam_8bit", [False, True])
def test_a_save_holds_one_small_file_on_the_host_at_a_time(ckpt, tmp_path, monkeypatch, adam_8bit):
    limit, held, peak = 3000, {}, 0

    def copied_as_from_a_gpu(tensor):
        nonlocal peak
        copy = tensor.clone()
        held[id(copy)] = copy.nbytes
        weakref.finalize(copy, held.pop, id(copy))
        peak = max(peak, sum(held.values()))
        return copy

    settings = {"optimizer": {"lr": 1e-2, "adam_8bit": adam_8bit}}
    with opened(ckpt, **settings) as trainer:
        learn(trainer, steps=1)
        save(trainer, tmp_path / "whole")
        trainer.save_checkpoint(cut := tmp_path / "cut/final")
        with monkeypatch.context() as patch:
            patch.setattr(state_files, "_FILE_BYTES", limit)
            patch.setattr(torch.Tensor, "cpu", copied_as_from_a_gpu)
            trainer._driver.save_state(cut)
        learn(trainer, steps=1)
        unbroken = scores(trainer)
    whole = saved_state(tmp_path / "whole")
    assert limit / 2 < peak <= limit < max(tensor.nbytes for tensor in whole.values())
    torch.testing.assert_close(saved_state(tmp_path / "cut"), whole, rtol=0, atol=0)
    with opened(ckpt, **settings) as trainer:
        trainer._driver.restore(cut)
        learn(trainer, steps=1)
        assert torch.equal(scores(trainer), unbroken)


def test_a_state_that_lacks_a_file_is_refused(ckpt, tmp_path, monkeypatch):
    monkeypatch.setattr(state_files, "_FILE_BYTES", 3000)
    with opened(ckpt) as trainer:
        save(trainer, tmp_path)
        (tmp_path / "final/resume/rank_0_1.safetensors").unlink()
        with pytest.raises(ArenoError, match="it has no actor"):
            trainer._driver.restore(tmp_path / "final")
