"""Any sequence classifier, or adapter of one, gives the rewards that `transformers` gives."""

import string
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from areno.api import ArenoError
from areno.api.roles import ModelRole
from areno.checkpoint.source import Source
from areno_models_transformers.classifier import Classifier
from helpers import tiny
from helpers.adapters import opened, peft_adapter
from helpers.commands import areno, lines, succeeds, write_rows
from helpers.marks import slow

CLASSIFIER = transformers.AutoModelForSequenceClassification
WORDS = ["[UNK]", "[PAD]", "[CLS]", "[SEP]", "[MASK]", *string.ascii_lowercase, *string.digits]
WORDS += [f"##{letter}" for letter in WORDS[5:]] + list(".,:?+-=<|>")
SIZES = {
    "vocab_size": len(WORDS),
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "max_position_embeddings": 64,
    "initializer_range": 0.3,
    "pad_token_id": 1,
}
ENCODERS = {
    "bert": {},
    "roberta": {"type_vocab_size": 2},
    "deberta-v2": {"relative_attention": True, "pooler_hidden_size": 32},
    "modernbert": {"cls_token_id": 2, "sep_token_id": 3, "bos_token_id": 2, "eos_token_id": 3},
}
LABELS = {"id2label": {0: "rude", 1: "very kind", 2: "dull"}}

pytestmark = pytest.mark.usefixtures("project")


def encoder(model_type="bert", folder="scorer", kind=CLASSIFIER, **changes):
    settings = SIZES | ENCODERS[model_type] | (changes or {"num_labels": 1})
    torch.manual_seed(0)
    model = kind.from_config(transformers.AutoConfig.for_model(model_type, **settings))
    model.save_pretrained(folder)
    transformers.BertTokenizer({word: i for i, word in enumerate(WORDS)}).save_pretrained(folder)
    return model.eval()


def command(ckpt, flags=""):
    run = "--dataset-path rows.jsonl --max-steps 1 --max-new-tokens 6 --save-path out"
    return f"train --ckpt {ckpt} {run} --reward-ckpt scorer {flags}"


def as_pair(model, folder="scorer"):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    return lambda *texts: model(**tokenizer(*texts, return_tensors="pt")).logits[0]


def assert_rewards(expected_for):
    samples = [each for each in lines("out/samples.jsonl") if "<|" not in each["completion"]]
    expected = [expected_for(each["prompt"], each["completion"]).item() for each in samples]
    assert [each["reward"] for each in samples] == pytest.approx(expected, rel=1e-4, abs=1e-6)
    assert max(expected) - min(expected) > 1e-3


@pytest.mark.parametrize(
    ("model_type", "flags"),
    [*((name, "") for name in ENCODERS), slow("bert", "--world-size 2")],
)
def test_an_encoder_scores_the_prompt_and_the_reply_as_a_pair(ckpt, model_type, flags):
    model = encoder(model_type)
    assert "scorer runs in transformers" in succeeds(command(ckpt, flags))
    assert_rewards(as_pair(model))


def test_generate_scores_with_an_encoder_and_a_dry_run_reads_no_weights(ckpt):
    outputs = as_pair(encoder())
    flags = "--dataset-path rows.jsonl --max-new-tokens 6 --reward-ckpt scorer --output out.jsonl"
    succeeds(f"generate --ckpt {ckpt} {flags}")
    rows = [row for row in lines("out.jsonl") if "<|" not in row["response"]]
    expected = [outputs(row["prompt"], row["response"]).item() for row in rows]
    assert rows and [row["reward"] for row in rows] == pytest.approx(expected, abs=1e-5)
    Path("scorer/model.safetensors").unlink()
    succeeds(command(ckpt, "--dry-run"))


@pytest.mark.parametrize(
    ("settings", "flags", "expected"),
    [
        ({"num_labels": 2}, "", lambda outputs: outputs.softmax(0)[1]),
        ({"num_labels": 2}, "--reward-label LABEL_0", lambda outputs: outputs.softmax(0)[0]),
        (LABELS, "--reward-label dull", lambda outputs: outputs.softmax(0)[2]),
        (
            LABELS | {"problem_type": "multi_label_classification"},
            "--reward-label rude",
            lambda outputs: outputs.sigmoid()[0],
        ),
        (LABELS | {"problem_type": "regression"}, "--reward-label dull", lambda each: each[2]),
    ],
)
def test_one_of_several_labels_is_the_reward(ckpt, settings, flags, expected):
    outputs = as_pair(encoder(**settings))
    assert f"'{flags.partition(' ')[2] or 'LABEL_1'}' (--reward" in succeeds(command(ckpt, flags))
    assert_rewards(lambda *texts: expected(outputs(*texts)))


@pytest.mark.parametrize(
    ("settings", "flags", "words"),
    [
        (LABELS, "", "has the labels 'rude', 'very kind', 'dull'"),
        (LABELS, "--reward-label kind", "has the labels 'rude'"),
        ({}, "--reward-label LABEL_0", "Drop --reward-label"),
        ({"kind": transformers.AutoModelForMaskedLM}, "", "scorer is no reward model"),
    ],
)
def test_a_reward_that_would_be_a_guess_is_refused(ckpt, no_weights, settings, flags, words):
    encoder(**settings)
    result = areno(command(ckpt, flags))
    assert result.exit_code == 1 and words in result.output


@pytest.mark.parametrize(
    ("model_type", "labels", "whole"),
    [("bert", 1, []), ("roberta", 2, []), ("deberta-v2", 1, ["pooler"]), ("modernbert", 1, [])],
)
def test_an_encoders_adapter_scores_as_in_peft(ckpt, model_type, labels, whole):
    kinds = {"modernbert": transformers.AutoModelForMaskedLM}
    encoder(model_type, "base", kinds.get(model_type, transformers.AutoModel))
    options = {"target_modules": ["query", "query_proj", "Wqkv"], "modules_to_save": whole}
    base = CLASSIFIER.from_pretrained("base", num_labels=labels)
    outputs = as_pair(peft_adapter(base, "scorer", task_type="SEQ_CLS", **options).eval(), "base")
    succeeds(command(ckpt))
    assert_rewards(lambda *texts: outputs(*texts).softmax(0)[1] if labels > 1 else outputs(*texts))


@pytest.mark.parametrize(
    ("labels", "options"), [(2, None), (2, {}), (1, {"use_dora": True})], ids=str
)
def test_a_decoder_that_core_cannot_run_scores_the_chat_in_its_template(ckpt, labels, options):
    model = CLASSIFIER.from_pretrained(ckpt, num_labels=labels, pad_token_id=tiny.EOS)
    tokenizer = tiny.tokenizer()
    if options is None:
        model.save_pretrained("scorer")
        tokenizer.save_pretrained("scorer")
    else:
        options = {"task_type": "SEQ_CLS", "target_modules": ["q_proj"]} | options
        model = peft_adapter(model, "scorer", **options)
        tokenizer.chat_template = tiny.TEMPLATE.replace("{{ m.role }}", "")
        Path("scorer/chat_template.jinja").write_text(tokenizer.chat_template)

    def expected(prompt, reply):
        chat = [{"role": "user", "content": prompt}, {"role": "assistant", "content": reply}]
        outputs = model(**tokenizer.apply_chat_template(chat, return_tensors="pt")).logits[0]
        return outputs.softmax(0)[1] if labels > 1 else outputs

    succeeds(command(ckpt))
    assert_rewards(expected)


def test_weights_that_would_be_random_or_wrong_are_refused(ckpt):
    def refusal():
        with opened(ckpt) as trainer, pytest.raises(ArenoError) as error:
            trainer.ensure_roles({"reward": ModelRole("reward", str(folder))})
        return str(error.value)

    encoder(folder=(folder := Path("headless")))
    tensors = load_file(folder / "model.safetensors")
    del tensors["classifier.weight"]
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    assert "lacks classifier.weight" in refusal()
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    assert "Pickled weights are not read" in refusal()

    encoder("deberta-v2", "base", transformers.AutoModel)
    options = {"task_type": "SEQ_CLS", "target_modules": ["query_proj"]}
    peft_adapter(CLASSIFIER.from_pretrained("base"), folder := Path("adapter"), **options)
    assert "lacks pooler.dense.bias" in refusal()
    tiny.edit_json(folder / "adapter_config.json", target_modules=["key_proj"])
    assert "does not fit its base" in refusal()
    tiny.edit_json(folder / "adapter_config.json", init_lora_weights="pissa")
    assert "has changed its base" in refusal()


@pytest.mark.parametrize(("model_type", "limit"), [("bert", 64), ("roberta", 62)])
def test_the_sdk_scores_token_ids_up_to_the_last_position(ckpt, model_type, limit):
    model, row = encoder(model_type), [2, *range(5, limit + 3), 3]
    with opened(ckpt) as trainer:
        trainer.ensure_roles({"reward": ModelRole("reward", "scorer")})
        expected = model(torch.tensor([row])).logits.item()
        assert trainer.score_rewards("reward", [row]) == pytest.approx([expected], abs=1e-6)
        with pytest.raises(ArenoError, match=f"{limit + 1} tokens; scorer takes {limit}"):
            trainer.score_rewards("reward", [[*row, 5]])
        with pytest.raises(ArenoError, match="outside the vocabulary"):
            trainer.score_rewards("reward", [[len(WORDS)]])
        with pytest.raises(ArenoError, match="Use score_rewards"):
            trainer.score_values("reward", [row])


@pytest.mark.parametrize("is_decoder", [False, True])
def test_a_chat_past_the_limit_is_left_out_and_not_cut(ckpt, is_decoder):
    if is_decoder:
        model = CLASSIFIER.from_pretrained(ckpt, num_labels=1, max_position_embeddings=64)
        model.save_pretrained("scorer")
        tiny.tokenizer().save_pretrained("scorer")
    else:
        encoder()
    write_rows("rows.jsonl", [{"prompt": prompt} for prompt in ("a", "b", "c", "long " * 20)])
    assert "the reward model reads 64" in succeeds(command(ckpt, "--batch-size 4"))
    rewards = {(len(s["prompt"]) > 1, s["reward"] is None) for s in lines("out/samples.jsonl")}
    assert rewards == {(False, False), (True, True)}


def test_a_pair_has_the_whole_chat_and_no_separator_of_the_replys():
    encoder()
    call = {"type": "function", "function": {"name": "f", "arguments": {}}}
    chat = [
        {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "a"}]},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "content": "b"},
        {"role": "assistant", "content": "c [SEP] d"},
    ]
    tokenizer = transformers.AutoTokenizer.from_pretrained("scorer")
    expected = tokenizer('a\n{"name": "f", "arguments": {}}\nb', "c [ sep ] d")
    pair = Classifier(Source("scorer"), None, None).encode_conversation(chat)
    assert (pair, pair.token_types) == (expected["input_ids"], expected["token_type_ids"])


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "cross-encoder/ms-marco-MiniLM-L6-v2",
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    ],
)
def test_a_published_classifier_gives_its_pipelines_scores(ckpt, name):
    succeeds(command(ckpt).replace("scorer", name))
    pipeline = transformers.pipeline("text-classification", name, top_k=None)

    def expected(prompt, reply):
        function = "softmax" if pipeline.model.config.num_labels > 1 else "none"
        found = pipeline({"text": prompt, "text_pair": reply}, function_to_apply=function)
        return torch.tensor(next(each["score"] for each in found if each["label"] != "NEGATIVE"))

    assert_rewards(expected)
