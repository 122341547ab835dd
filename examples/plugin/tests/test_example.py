import pytest
from areno_example.calls import BRACKET

import areno
from areno import testing
from areno.plugin import ToolCall


@pytest.fixture(scope="module")
def smollm3(tmp_path_factory):
    folder = tmp_path_factory.mktemp("smollm3")
    return testing.tiny_checkpoint(folder, "smollm3", attention_bias=True, mlp_bias=True)


@pytest.mark.parametrize("check", testing.CHECKS)
def test_the_model_passes_the_kit(smollm3, check):
    testing.CHECKS[check](smollm3)


def test_the_algorithm_the_loss_and_the_reward_teach_it(smollm3, tmp_path):
    result = areno.train(
        algo="best_of_n",
        ckpt=smollm3,
        dataset=[{"prompt": "Vowels?"}] * 4,
        rewards="contains=a,e,i,o,u",
        n_samples=16,
        max_new_tokens=6,
        max_steps=25,
        lr=1e-2,
        save_path=tmp_path,
    )
    first, *_, last = result.metrics
    assert last["rollout/rewards_mean"] > first["rollout/rewards_mean"] + 0.15
    assert "train/done_frac" in last


def test_the_parser():
    text = '[[add {"terms": [[1, 2]]}]]'
    assert BRACKET.read_call(f"{text}.", {}) == (ToolCall("add", {"terms": [[1, 2]]}), len(text))
    with pytest.raises(ValueError, match="closing"):
        BRACKET.read_call(text[:-1], {})
