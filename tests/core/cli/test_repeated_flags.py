"""No flag that is given twice loses a value in silence."""

import pytest

from helpers.commands import areno, lines, succeeds, write_rows

DRY = "run recipe.toml --reward-in-process --dry-run"


def test_a_second_dataset_is_trained_too(project):
    write_rows("other.jsonl", [{"prompt": "another", "answer": "1"}])
    flags = "--dataset-path rows.jsonl --dataset-path=other.jsonl --epochs 1"
    succeeds(f"run recipe.toml --reward-in-process {flags}")
    prompts = {line["prompt"] for line in lines("out/samples.jsonl")}
    assert len(prompts) == 11 and "another" in prompts


@pytest.mark.parametrize(
    ("command", "flag"),
    [
        (DRY, "--lora-adapter-path"),
        (DRY, "--eval-dataset-path"),
        (DRY, "--reward-fn-path"),
        ("eval", "--dataset-path"),
        ("serve", "--lora-adapter-path"),
    ],
)
def test_a_second_file_that_nothing_would_read_is_refused(project, command, flag):
    result = areno(f"{command} {flag} one {flag} other")
    assert result.exit_code == 2 and f"{flag} is given twice" in result.output


def test_lists_are_joined(project):
    flags = "--lora-rank 2 --lora-target-modules q_proj --lora-target-modules v_proj,k_proj"
    succeeds(f"run recipe.toml --reward-in-process --max-steps 1 {flags}")
    text = (project / "out/final/adapter_config.json").read_text()
    assert all(name in text for name in ("q_proj", "v_proj", "k_proj")) and "o_proj" not in text


def test_any_other_value_is_replaced_with_a_line_that_says_so(project):
    output = succeeds(f"{DRY} --lr 0.1 --lr 0.2 --shuffle --no-shuffle --seed 1 --seed 1")
    assert "--lr 0.2 replaces --lr 0.1." in output and "rate of 0.2" in output
    assert "--no-shuffle replaces --shuffle." in output and "--seed" not in output


def test_a_key_is_not_shown(project):
    assert "secret" not in areno("serve --api-key secret1 --api-key secret2").output
