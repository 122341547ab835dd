"""A plugin's algorithm has a column flag, such as --response-key, only if it declares one."""

import pytest

from helpers.commands import areno, lines, succeeds, write_rows

PLUGIN = """
from areno.plugin import Algorithm, RunConfig, encode_response, hookimpl, loss

class Config(RunConfig):
    response_key: str | None = None

class Imitate(Algorithm):
    config_type = Config

    def encode(self, row, chat):
        return [encode_response(chat, row["prompt"], row["response"])]

    def step(self, step):
        config = self.config  # the loss takes it along to the other ranks
        terms = lambda batch: (-batch.logprobs, {"named": float(config.response_key == "said")})
        step.train([example.sequences[0] for example in step.examples], loss()(terms))

class Undeclared(Imitate):
    config_type = RunConfig

@hookimpl
def areno_algorithms():
    return {"imitate": lambda: Imitate, "undeclared": lambda: Undeclared}
"""


@pytest.fixture
def train(project, ckpt, install):
    install("mine", PLUGIN)
    write_rows("said.jsonl", [{"prompt": "q", "said": "a"}] * 2)
    return f"train --ckpt {ckpt} --dataset-path said.jsonl --max-steps 1 --response-key said"


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_declared_column_flag_names_the_column(train, ranks):
    succeeds(f"{train} --algo imitate --save-path out --world-size {ranks}")
    assert lines("out/metrics.jsonl")[0]["train/named"] == 1


def test_an_undeclared_column_flag_is_refused(train):
    output = areno(f"{train} --algo undeclared").output
    assert "does not apply to undeclared. It is for imitate, kto, sft" in output
