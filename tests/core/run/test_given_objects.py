"""The objects that `areno.train` is given travel in its settings."""

import copy
import json
import pickle
import threading

import pytest

import areno
from areno.api import ArenoError
from areno.plugins.usercode import GivenObject, given_object
from areno.run.recipe import choose_algorithm


def test_the_settings_hold_the_objects_and_store_their_labels():
    rows, reward = [{"prompt": "q"}], lambda record: 1
    flags = {"dataset_path": GivenObject("<list>", rows), "reward": [GivenObject("2*<f>", reward)]}
    config = choose_algorithm(None, flags | {"algo": "grpo", "ckpt": "any"}).config
    assert given_object(copy.deepcopy(config).dataset_path) is rows
    assert given_object(str(config.model_dump()["dataset_path"])) is rows
    assert [(spec.weight, spec.load()) for spec in config.reward_specs()] == [(2, reward)]
    stored = json.loads(config.model_dump_json())
    assert (stored["dataset_path"], stored["reward"]) == ("<list>", ["2*<f>"])
    with pytest.raises(ArenoError, match="was a Python object"):
        given_object(pickle.loads(pickle.dumps(config)).dataset_path)


def test_objects_that_cannot_be_pickled_stay_on_rank_0(ckpt, tmp_path):
    lock, seen = threading.Lock(), []

    def reward(record):
        with lock:
            seen.append(record.prompt)
        return sum(record.tokens)

    settings = {"n_samples": 2, "max_new_tokens": 2, "max_steps": 1, "reward_in_process": True}
    result = areno.train(
        algo="grpo",
        ckpt=ckpt,
        dataset=[{"prompt": "q"}],
        rewards=reward,
        world_size=2,
        save_path=tmp_path / "out",
        **settings,
    )
    assert set(seen) == {"q"} and "rollout/reward/reward" in result.metrics[0]
