"""A hub repository gives the files that its model or its adapter needs, and no others."""

import json
import shutil
from fnmatch import fnmatch

import huggingface_hub
import pytest

from areno.api import ArenoError
from areno.checkpoint.source import INDEX_FILE, Source
from areno.lora.adopt import find_model
from helpers import tiny
from helpers.adapters import assert_same_scores, opened, peft_adapter


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Serves the folder `remote` as every repository, into `snapshot`."""
    remote, snapshot = tmp_path / "remote", tmp_path / "snapshot"

    def snapshot_download(repository, allow_patterns, **_):
        snapshot.mkdir(exist_ok=True)
        for path in remote.iterdir():
            if any(fnmatch(path.name, pattern) for pattern in allow_patterns):
                shutil.copy(path, snapshot)
        return str(snapshot)

    def hf_hub_download(repository, name, **_):
        return f"{snapshot_download(repository, [name])}/{name}"

    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot_download)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", hf_hub_download)
    return remote, snapshot


def save_in_shards(folder, pattern):
    tiny.save(folder, "qwen3", shard_size="40KB")
    weight_map = json.loads((folder / INDEX_FILE).read_text())["weight_map"]
    names = {old: pattern.format(n) for n, old in enumerate(sorted({*weight_map.values()}))}
    for old, new in names.items():
        (folder / old).rename(folder / new)
    tiny.edit_json(folder / INDEX_FILE, weight_map={k: names[v] for k, v in weight_map.items()})
    assert len(names) > 1
    return {*names.values()}


@pytest.mark.parametrize("pattern", ["layers-{}.safetensors", "part[{}].safetensors"])
def test_the_files_that_the_index_names_are_fetched(hub, ckpt, pattern):
    remote, snapshot = hub
    shards = save_in_shards(remote, pattern)
    for name in ("consolidated.safetensors", "model-fp16.safetensors"):
        (remote / name).write_text("another copy of the weights")
    with opened("someone/model") as trainer:
        assert_same_scores(trainer, tiny.oracle(ckpt))
    assert {path.name for path in snapshot.glob("*.safetensors")} == shards


def test_an_index_that_leads_out_of_the_repository_is_refused(hub):
    save_in_shards(hub[0], "layers-{}.safetensors")
    tiny.edit_json(hub[0] / INDEX_FILE, weight_map={"a": "../other.safetensors"})
    with pytest.raises(ArenoError, match="not its own"):
        _ = Source("someone/model").weight_files


def test_an_adapter_beside_its_bases_config_is_an_adapter(hub, ckpt):
    remote, snapshot = hub
    peft_adapter(tiny.oracle(ckpt), remote, target_modules=["q_proj"])
    shutil.copy(ckpt / "config.json", remote)
    assert find_model("someone/adapter") == (str(ckpt), snapshot)
    assert (snapshot / "adapter_model.safetensors").is_file()
    with pytest.raises(ArenoError, match="is a LoRA adapter"):
        Source("someone/adapter")


@pytest.mark.parametrize("shard_size", ["1GB", "40KB"])
def test_a_model_beside_an_adapter_is_a_model(hub, ckpt, shard_size):
    remote, snapshot = hub
    peft_adapter(tiny.oracle(ckpt), remote, target_modules=["q_proj"])
    tiny.save(remote, "qwen3", shard_size)
    assert find_model("someone/both") == ("someone/both", None)
    shutil.rmtree(snapshot)
    with opened("someone/both") as trainer:
        assert_same_scores(trainer, tiny.oracle(ckpt))
