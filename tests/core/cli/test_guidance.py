"""Help, other tools' names and a run's first lines lead a newcomer to settings that work."""

import re
import tomllib
from importlib import resources

import pytest

import areno
from areno.api import ArenoError
from areno.cli.main import main
from helpers.commands import areno as command
from helpers.commands import succeeds

DRY = "run recipe.toml --dry-run --reward-in-process"


def flags_in(text):
    return set(re.findall(r"^  (--[\w-]+)", text, re.MULTILINE))


def test_help_starts_with_the_basics_and_is_narrowed_by_the_algorithm():
    every, sft, dpo = (
        succeeds(f"train {each} --help") for each in ("", "--algo sft", "--algo=dpo")
    )
    assert "--ckpt" in every.partition("Start here:")[2].partition("\n\n")[0]
    assert "Examples:" in sft and "--dpo-beta" in flags_in(dpo) - flags_in(sft)
    assert {"--n-samples", "--reward", "--critic-lr"} <= flags_in(every) - flags_in(dpo)


@pytest.mark.parametrize(
    ("theirs", "answer"),
    [
        ("--learning_rate 1e-4", "'--lr'"),
        ("--per-device-train-batch-size 2", "'--batch-size'? It is the whole step"),
        ("--algo dpo --beta 0.1", "'--dpo-beta'?"),
        ("--algo grpo --beta 0.1", "'--kl-loss-coef'?"),
        ("--load_in_4bit", "'--quantize'"),
        ("actor_rollout_ref.rollout.n=4", "'--n-samples'"),
        ("--packing", "always packed"),
    ],
)
def test_another_tools_flag_is_answered_with_ours(theirs, answer):
    result = command(f"train {theirs}")
    assert result.exit_code and answer in result.output


def test_another_tools_key_or_keyword_is_answered_with_ours(project):
    with pytest.raises(ArenoError, match="Did you mean 'n_samples'"):
        areno.train("recipe.toml", num_generations=4)
    with (project / "recipe.toml").open("a") as recipe:
        recipe.write("num_train_epochs = 2")
    assert "Did you mean 'epochs'" in command(DRY).output


def test_each_of_our_names_in_the_table_is_a_setting():
    table = tomllib.loads(
        resources.files("areno.settings").joinpath("other_names.toml").read_text()
    )
    commands = (main.get_command(None, name) for name in ("train", "serve"))
    assert table["ours"].keys() <= {each.name for command in commands for each in command.params}


def test_a_run_opens_with_its_rate_batch_and_steps(project):
    output = succeeds(f"{DRY} --batch-size 4 --epochs 2 --lr-decay-style constant")
    assert "6 steps of 4 rows x 8 samples, at a learning rate of 0.01." in output
    assert "1 step of 10 rows x 8 samples" in succeeds(f"{DRY} --batch-size 20 --epochs 1")
    assert "Warning" not in output


@pytest.mark.parametrize(
    ("flags", "warning"),
    [
        ("--lr 0", "nothing will be learned"),
        ("--gradient-accumulation-steps 2", "as in TRL"),
        ("--max-steps 5 --lr-warmup-steps 9", "ends before its warm-up"),
    ],
)
def test_a_setting_that_will_disappoint_gets_a_warning(project, flags, warning):
    assert warning in succeeds(f"{DRY} {flags}")
