"""The original's flags and import paths work, whatever the algorithm."""

import importlib
import tomllib

import pytest

import areno
from areno import api, plugin
from areno.run.recipe import choose_algorithm
from helpers.commands import succeeds, write_rows


@pytest.mark.parametrize(
    "flags",
    [
        "--algo sft --temperature 2",
        "--algo sft --reward-fn-path reward.py",
        "--algo grpo --critic-lr 1",
        "--grpo-clip-eps 0.1",
        "--ref-ckpt other",
        "--kl-loss-type k1",
        "--algo ppo --critic-warmup-steps 0 --no-use-kl-loss --kl-loss-coef 1",
        "--agent-timeout-s 1",
        "--decode-progress-interval-s 1",
        "--drop-rollout-state",
        "--train-tool-results",
    ],
)
def test_a_flag_of_the_original_without_effect_gets_a_notice(project, caplog, flags):
    succeeds(f"run recipe.toml --dry-run --max-new-tokens 9 {flags}")
    flag = next(word for word in reversed(flags.split()) if word.startswith("--"))
    assert f"{flag} has no effect" in caplog.text


@pytest.mark.parametrize("algo", ["sft", "dpo"])
def test_the_limits_on_prompts_and_replies_skip_rows(project, ckpt, algo):
    sizes = [(1, 4), (30, 1), (1, 5), (1, 5)]
    rows = [
        {"prompt": "q" * p, "response": "a" * n, "chosen": "a" * n, "rejected": "b"}
        for p, n in sizes
    ]
    write_rows("rows.jsonl", rows)
    command = f"train --algo {algo} --ckpt {ckpt} --dataset-path rows.jsonl --dry-run"
    assert "4 rows to train on" in succeeds(command)
    output = succeeds(f"{command} --max-prompt-tokens 30 --max-new-tokens 5")
    assert "line 2: the prompt has over 30" in output and "line 3: a reply has over 5" in output
    assert "1 rows to train on" in output


def test_the_world_size_defaults_to_the_tensor_parallel_size(project):
    assert choose_algorithm(project / "recipe.toml", {"tp_size": "4"}).config.world_size == 4
    assert "on each rank" in succeeds("run recipe.toml --tp-size 4 --dry-run")


@pytest.mark.parametrize(
    ("module", "name"),
    [
        ("models", "TrainSequence"),
        ("models", "BackendType"),
        ("loss_fns", "gspo_loss_fn"),
        ("algorithms", "register_algorithm"),
        ("config", "ArenoConfig"),
        ("trainer", "Trainer"),
        ("data", "PromptBatch"),
    ],
)
def test_the_originals_modules_offer_the_same_objects(module, name):
    found = importlib.import_module(f"areno.api.{module}")
    assert getattr(found, name) is getattr(api, name) and name in dir(found)
    assert api.BackendType.Areno is api.Areno


def test_dir_lists_the_names_that_load_lazily():
    assert {"Trainer", "train", "api"} <= {*dir(areno)} and "Algorithm" in dir(plugin)
    assert {"SamplingParams", "sft_loss_fn", "loss_fns"} <= {*dir(api)}


def test_a_plain_install_brings_what_the_originals_agents_import(root):
    def project(folder):
        return tomllib.loads((root / folder / "pyproject.toml").read_text())["project"]

    for needs in (
        project(".")["dependencies"],
        project("areno-serve")["optional-dependencies"]["agents"],
    ):
        assert {"httpx", "openai"} <= {need.partition(">")[0] for need in needs}
