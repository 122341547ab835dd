"""Checkpoints load and export whole, and a damaged one is explained."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from areno.api import ArenoConfig, ArenoError, SamplingParams, Trainer, TrainSequence
from areno.checkpoint import export
from areno.checkpoint.source import Source
from helpers import tiny

TOKENS = list(range(3, 30))


def add_tensors(folder, **tensors):
    path = folder / "model.safetensors"
    save_file(load_file(path) | tensors, path, {"format": "pt"})


@pytest.mark.parametrize("variant", ["llama", "qwen2", "qwen3-yarn"])
def test_a_sharded_checkpoint_loads_and_exports_unchanged(tmp_path, variant):
    source = tiny.save(tmp_path / "in", variant, shard_size="20KB")
    export.export_model(tiny.ours(source), Source(source), tmp_path / "out", shard_size="30KB")
    assert len(list(source.glob("*.safetensors"))) > 2
    assert len(list((tmp_path / "out").glob("*.safetensors"))) > 2
    before, after = tiny.oracle(source).state_dict(), tiny.oracle(tmp_path / "out").state_dict()
    torch.testing.assert_close(after, before, rtol=0, atol=0)


def test_an_export_keeps_stop_tokens_template_and_trained_logits(own_ckpt, tmp_path):
    tiny.oracle(own_ckpt).bfloat16().save_pretrained(own_ckpt)
    tiny.edit_json(own_ckpt / "generation_config.json", eos_token_id=[0, 2])
    out = tmp_path / "out"
    with Trainer(1, own_ckpt, custom_config=ArenoConfig(optimizer={"lr": 1e-3})) as trainer:
        trainer.train([TrainSequence(tokens=TOKENS)], lambda _, logprobs: -logprobs.mean())
        params = SamplingParams(greedy=True, max_new_tokens=12)
        (result,) = trainer.rollout_token_batch([TOKENS], 1, params)
        assert trainer.save_checkpoint(out) == str(out)
        trained = tiny.our_logits(trainer._driver.local.model, TOKENS)

    loaded = transformers.AutoModelForCausalLM.from_pretrained(out)
    assert loaded.generation_config.eos_token_id == [0, 2]
    assert transformers.AutoTokenizer.from_pretrained(out).chat_template == tiny.TEMPLATE
    assert tiny.relative_error(loaded(torch.tensor([TOKENS])).logits[0], trained) < 1e-5
    assert tiny.relative_error(tiny.our_logits(tiny.ours(own_ckpt), TOKENS), trained) > 1e-2
    greedy = loaded.generate(torch.tensor([TOKENS]), max_new_tokens=12)[0, len(TOKENS) :]
    assert greedy.tolist() == result.sequences[0].resp_tokens


def test_eos_ids_unite_all_three_files(own_ckpt):
    tiny.edit_json(own_ckpt / "config.json", eos_token_id=5)
    tiny.edit_json(own_ckpt / "generation_config.json", eos_token_id=[6, 7])
    assert Source(own_ckpt).eos_ids == {tiny.EOS, 5, 6, 7}


def test_unused_tensors_survive_and_a_tied_heads_copy_does_not(own_ckpt, tmp_path):
    embedding = load_file(own_ckpt / "model.safetensors")["model.embed_tokens.weight"]
    add_tensors(own_ckpt, **{"mtp.weight": torch.arange(3), "lm_head.weight": embedding.clone()})
    export.export_model(tiny.ours(own_ckpt), Source(own_ckpt), tmp_path / "out")
    saved = load_file(tmp_path / "out" / "model.safetensors")
    assert saved["mtp.weight"].tolist() == [0, 1, 2]
    assert "lm_head.weight" not in saved


def test_saving_again_replaces_the_model_and_keeps_the_users_files(ckpt, tmp_path):
    model, out = tiny.ours(ckpt), tmp_path / "out"
    export.export_model(model, Source(ckpt), out, shard_size="30KB")
    (out / "notes.txt").write_text("mine")
    model.norm.weight.data.fill_(2)
    export.export_model(model, Source(ckpt), out)
    assert [path.name for path in out.glob("model*")] == ["model.safetensors"]
    assert (tiny.ours(out).norm.weight == 2).all()
    assert (out / "notes.txt").read_text() == "mine"


def test_saving_again_removes_our_stale_files_and_follows_no_link(ckpt, own_ckpt, tmp_path):
    model, out, elsewhere = tiny.ours(ckpt), tmp_path / "out", tmp_path / "elsewhere"
    (templates := own_ckpt / "additional_chat_templates").mkdir()
    (templates / "tools.jinja").write_text("ours")
    (own_ckpt / "special_tokens_map.json").write_text("{}")
    export.export_model(model, Source(own_ckpt), out)
    (out / templates.name).rename(elsewhere)
    (out / templates.name).symlink_to(elsewhere)
    (out / "tokenizer.json").unlink()
    (out / "tokenizer.json").symlink_to(elsewhere / "tools.jinja")
    (elsewhere / "tools.jinja").write_text("mine")
    with pytest.raises(ArenoError, match="nothing was replaced"):
        export.export_model(model, Source(own_ckpt), out)
    export.export_model(model, Source(ckpt), out)
    assert (elsewhere / "tools.jinja").read_text() == "mine"
    assert not (out / "special_tokens_map.json").exists()


def test_a_tokenizer_that_links_to_another_models_is_saved(ckpt, own_ckpt, tmp_path):
    (own_ckpt / "tokenizer.json").unlink()
    (own_ckpt / "tokenizer.json").symlink_to(ckpt / "tokenizer.json")
    export.export_model(tiny.ours(ckpt), Source(own_ckpt), tmp_path / "out")
    assert (tmp_path / "out/tokenizer.json").read_bytes() == (ckpt / "tokenizer.json").read_bytes()


def test_saving_never_overwrites_other_models(ckpt, own_ckpt):
    with Trainer(1, ckpt) as trainer:
        with pytest.raises(ArenoError, match="being trained"):
            trainer.save_checkpoint(ckpt)
        with pytest.raises(ArenoError, match="did not save"):
            trainer.save_checkpoint(own_ckpt)


def test_saving_works_after_the_source_is_deleted(own_ckpt, tmp_path):
    with Trainer(1, own_ckpt) as trainer:
        shutil.rmtree(own_ckpt)
        trainer.save_checkpoint(tmp_path / "out")
    assert Source(tmp_path / "out").tokenizer.chat_template == tiny.TEMPLATE


def test_a_failed_save_leaves_nothing(ckpt, tmp_path, monkeypatch):
    def full_disk(*_):
        raise OSError("No space left on device")

    monkeypatch.setattr(export, "write_json", full_disk)
    with pytest.raises(OSError):
        export.export_model(tiny.ours(ckpt), Source(ckpt), tmp_path / "out")
    assert list(tmp_path.iterdir()) == []


def truncate(folder):
    path = folder / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-100])


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (truncate, "Download it again"),
        (lambda f: (f / "model.safetensors").unlink(), "no model.safetensors"),
        (lambda f: (f / "config.json").write_text("{"), "not valid JSON"),
        (lambda f: tiny.edit_json(f / "config.json", intermediate_size=8), "has shape"),
        (lambda f: tiny.edit_json(f / "config.json", tie_word_embeddings=False), "lm_head.weight"),
        (lambda f: add_tensors(f, **{"lm_head.weight": torch.ones(tiny.VOCAB, 40)}), "differs"),
        (lambda f: (f / "areno.json").write_text(json.dumps({"format_version": 99})), "newer"),
    ],
)
def test_a_damaged_checkpoint_says_what_is_wrong(own_ckpt, damage, words):
    damage(own_ckpt)
    with pytest.raises(ArenoError, match=words):
        tiny.ours(own_ckpt)
