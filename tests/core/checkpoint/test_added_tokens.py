"""`--add-tokens` gives a model new rows, trains them, and saves them with the tokenizer."""

import shutil

import peft
import pytest
import torch
from transformers import AutoTokenizer

from areno.api import ArenoError
from areno.api.roles import ModelRole
from helpers import tiny
from helpers.adapters import assert_same_scores, learn, opened, peft_adapter, scores
from helpers.commands import succeeds, write_rows
from helpers.runs import logs, tensors

NEW = ["<plan>", "ab"]
TOKENS = [3, tiny.VOCAB, 9, tiny.VOCAB + 1, 12, tiny.VOCAB]
VOCABULARY = ["embed_tokens", "lm_head"]


@pytest.mark.parametrize("name", ["llama", "llama3"])
def test_a_new_row_starts_as_the_mean_of_the_tokens_that_spelt_it(checkpoints, tmp_path, name):
    with opened(checkpoints(name), add_tokens=NEW) as trainer:
        trainer.save_checkpoint(tmp_path)
    pieces = tiny.tokenizer().encode("ab")
    old, new = (dict(tiny.oracle(f).named_parameters()) for f in (checkpoints(name), tmp_path))
    for key in old.keys() & {"model.embed_tokens.weight", "lm_head.weight"}:
        assert torch.equal(new[key][: tiny.VOCAB], old[key])
        assert torch.equal(new[key][-1], old[key][pieces].mean(0))
    assert AutoTokenizer.from_pretrained(tmp_path).encode("<plan>ab") == [
        tiny.VOCAB,
        tiny.VOCAB + 1,
    ]


@pytest.mark.parametrize("name", ["llama", "llama3"])
@pytest.mark.parametrize(
    ("ranks", "lora"),
    [(1, {}), (2, {}), (1, {"modules_to_save": VOCABULARY}), (1, {"target_modules": VOCABULARY})],
)
def test_an_adapter_carries_its_tokens(checkpoints, tmp_path, name, ranks, lora):
    base, folder = checkpoints(name), tmp_path / "adapter"
    with opened(base, ranks, lora={"rank": 2} | lora, add_tokens=NEW) as trainer:
        start = scores(trainer, tokens=TOKENS)
        learn(trainer, TOKENS)
        trainer.save_checkpoint(folder)
        assert scores(trainer, tokens=TOKENS).mean() > start.mean() + 0.1
    with opened(base, lora={"adapter_path": folder}) as trainer:
        assert trainer.get_tokenizer().encode("ab") == [tiny.VOCAB + 1]
        assert_same_scores(trainer, peft.AutoPeftModelForCausalLM.from_pretrained(folder), TOKENS)
        succeeds(f"export {folder} {tmp_path}/merged --merge")
        assert_same_scores(trainer, tiny.oracle(tmp_path / "merged"), TOKENS)


def test_a_token_takes_a_spare_row_where_the_model_has_one(tmp_path):
    base = tiny.save(tmp_path / "base", "llama3", vocab_size=tiny.VOCAB + 9)
    with opened(base, lora={"rank": 2}, add_tokens=NEW) as trainer:
        learn(trainer, TOKENS)
        trainer.save_checkpoint(tmp_path / "adapter")
        loaded = peft.PeftModel.from_pretrained(tiny.oracle(base), tmp_path / "adapter")
        assert_same_scores(trainer, loaded, TOKENS)


@pytest.mark.parametrize("flags", ["", "--lora-rank 2 --quantize nf4"])
def test_a_run_learns_to_write_a_new_token_and_resumes(project, ckpt, flags):
    write_rows("rows.jsonl", [{"prompt": f"say {n}", "response": "<plan>"} for n in range(64)])
    run = f"train --algo sft --ckpt {ckpt} --dataset-path rows.jsonl --save-path out --lr 0.03"
    run += f" --add-tokens <plan>,<done> --batch-size 2 --save-interval 10 --resume {flags}"
    succeeds(f"{run} --max-steps 20")
    unbroken = tensors("out"), logs("out")
    shutil.rmtree("out/step_000020")
    succeeds(f"{run} --max-steps 20")
    assert (tensors("out"), logs("out")) == unbroken
    load = peft.AutoPeftModelForCausalLM.from_pretrained if flags else tiny.oracle
    chat = [{"role": "user", "content": "say 99"}]
    prompt = AutoTokenizer.from_pretrained("out/final").apply_chat_template(
        chat, add_generation_prompt=True, return_dict=False
    )
    assert tiny.oracle_greedy(load("out/final"), prompt, 1) == [tiny.VOCAB]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("llama", {"modules_to_save": VOCABULARY}),
        ("llama3", {"modules_to_save": VOCABULARY}),
        ("llama3", {"modules_to_save": ["lm_head"]}),
        ("llama", {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
    ],
)
def test_pefts_own_recipe_for_new_tokens_loads(checkpoints, tmp_path, name, options):
    tiny.oracle(checkpoints(name)).bfloat16().save_pretrained(base := tmp_path / "base")
    (model := tiny.oracle(base)).resize_token_embeddings(tiny.VOCAB + 2)
    theirs = peft_adapter(model, tmp_path / "adapter", target_modules=["q_proj"], **options)
    with opened(base, lora={"adapter_path": tmp_path / "adapter"}) as trainer:
        assert_same_scores(trainer, theirs, TOKENS)


@pytest.mark.parametrize("token", ["café", "é"])
def test_a_token_that_would_be_decoded_wrongly_is_refused(byte_ckpt, token):
    with pytest.raises(ArenoError, match="without accented letters"):
        opened(byte_ckpt, add_tokens=[token]).init()


def test_a_reference_from_another_folder_gets_the_tokens_too(ckpt, own_ckpt):
    with opened(ckpt, add_tokens=NEW) as trainer:
        trainer.ensure_roles({"ref": ModelRole("ref", str(own_ckpt))})
        assert torch.equal(scores(trainer, "ref", TOKENS), scores(trainer, tokens=TOKENS))
