"""Plugins that were written for the first release work, and its pickles open."""

import pickle

import pytest
from PIL import Image

import areno
from areno.api import grpo_loss_fn
from areno.checkpoint.chat import chat_of
from areno.checkpoint.source import Source
from areno.run.recipe import choose_algorithm
from helpers.commands import areno as command
from helpers.commands import lines, succeeds, write_rows

PLUGIN = """
from pydantic import field_validator
from areno.plugin import Algorithm, RewardConfig, RunConfig, encode_response, hookimpl, loss

class Imitate(Algorithm):
    config_type = RunConfig

    def encode(self, row, chat):
        return [encode_response(chat, row["prompt"], row["response"])]

    def step(self, step):
        config = self.config  # the loss takes it along to the other ranks
        terms = lambda batch: (-batch.logprobs, {"named": float(config.response_key == "said")})
        step.train([example.sequences[0] for example in step.examples], loss()(terms))

class Config(RewardConfig):
    @field_validator("response_key")
    def shout(cls, key):
        return key and key.upper()

class Sampling(Imitate):
    config_type = Config

@hookimpl
def areno_algorithms():
    return {"imitate": lambda: Imitate, "sampling": lambda: Sampling}
"""


@pytest.fixture
def train(project, ckpt):
    write_rows("said.jsonl", [{"prompt": "q", "said": "a"}] * 2)
    return f"train --ckpt {ckpt} --dataset-path said.jsonl --max-steps 1 --response-key said"


@pytest.mark.parametrize("ranks", [1, 2])
def test_an_algorithm_of_the_first_plugin_api_keeps_the_column_flags(train, install, ranks):
    install("first", PLUGIN)
    succeeds(f"{train} --algo imitate --save-path out --world-size {ranks}")
    assert lines("out/metrics.jsonl")[0]["train/named"] == 1


@pytest.mark.parametrize(("algo", "key"), [("imitate", "said"), ("sampling", "SAID")])
def test_its_config_has_the_fields_for_validators_and_for_pickle(install, algo, key):
    install("first", PLUGIN)
    flags = {"algo": algo, "ckpt": "any", "dataset_path": "any", "response_key": "said"}
    config = pickle.loads(pickle.dumps(choose_algorithm(None, flags).config))
    assert (config.response_key, config.text_key) == (key, None)


def test_a_later_algorithm_has_only_the_column_flags_that_it_declares(train, install):
    install("second", "ARENO_API_VERSION = 2" + PLUGIN.replace('r("response_key")', 'r("algo")'))
    assert (
        "does not apply to imitate. It is for kto, sft" in command(f"{train} --algo imitate").output
    )


def test_pickled_image_tokens_open_and_train(root, family):
    result, row = pickle.loads((root / "tests/fixtures/image_tokens.pickle").read_bytes())
    chat = chat_of(Source(folder := family("qwen3.5", True)))
    picture = Image.new("RGB", (40, 24), (200, 30, 90))
    fresh = chat.with_images([70, chat.image_reader.placeholder, 71], [picture])
    assert result.prompt_tokens == fresh and row.draws == result.sequences[0].draws
    scores = []
    for tokens in (row.tokens, fresh + result.sequences[0].resp_tokens):
        with areno.Trainer(1, folder) as trainer:  # a new one, which has encoded no image yet
            scores += trainer.score_logprobs("actor", [tokens])
            assert trainer.train([row], grpo_loss_fn)["grad_norm"] > 0
    assert scores[0] == scores[1]
