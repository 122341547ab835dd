"""The console and the metrics show cut-off responses, and a reward's terms and numeric fields."""

from pathlib import Path
from statistics import fmean

import pytest

from areno.run.display import Display
from helpers.commands import lines, succeeds

RUN = "run recipe.toml --reward-in-process"
FIELDS = """
def reward_fn(record):
    digits = sum(map(str.isdigit, record.completion))
    return {"score": digits, "[/digits]": digits, "ok": True, "why": "text", "huge": 10**400}
"""


@pytest.mark.parametrize(("share", "is_shown"), [(15 / 16, True), (1 / 16, False)])
def test_the_step_line_has_the_share_cut_off_when_it_matters(capsys, share, is_shown):
    Display().step(1, 2, {"time/step_s": 1, "rollout/truncated_frac": share})
    assert (f"{share:.0%} cut off" in capsys.readouterr().out) == is_shown


def test_terms_and_numeric_fields_are_averaged_and_shown(project):
    Path("reward.py").write_text(FIELDS)
    output = succeeds(f"{RUN} --max-steps 1 --reward regex=[0-9]")
    samples, (metrics,) = lines("out/samples.jsonl"), lines("out/metrics.jsonl")
    digits = fmean(sum(map(str.isdigit, sample["completion"])) for sample in samples)
    assert {key: value for key, value in metrics.items() if "details" in key} == {
        "rollout/reward_details/reward/[/digits]": digits,
        "rollout/reward_details/reward/ok": 1,
    }
    (line,) = (line for line in output.splitlines() if line.startswith("step 1/1"))
    assert f"regex {fmean(sample['rewards']['regex'] for sample in samples):.3f}" in line
    assert f"reward/[/digits] {digits:.3f}, reward/ok 1.000" in line


def test_a_terminal_shows_every_field_as_text(capsys, monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    fields = {f"rollout/reward_details/r/[/field{n}]": n for n in range(9)}
    with Display() as display:
        display.step(1, 2, {"time/step_s": 1, "rollout/rewards_mean": 1, **fields})
    shown = capsys.readouterr().out
    assert "\x1b[" in shown and "[/field8]" in shown


def test_eval_shows_the_fields(project, ckpt):
    Path("reward.py").write_text(FIELDS)
    flags = "--dataset-path rows.jsonl --reward reward.py --max-new-tokens 4 --reward-in-process"
    output = succeeds(f"eval --ckpt {ckpt} {flags}")
    assert "  ok 1.000\n" in output and "why" not in output


def test_a_reward_that_makes_up_field_names_adds_a_bounded_number_of_metrics(project):
    Path("reward.py").write_text(
        "import uuid\n"
        "def reward_fn(record):\n"
        "    return {'score': 1, uuid.uuid4().hex: 1, uuid.uuid4().hex: 1, 'steady': 2}"
    )
    assert "Only 32 of the rewards' fields" in succeeds(f"{RUN} --max-steps 2")
    succeeds(f"{RUN} --max-steps 3 --resume")
    metrics = lines("out/metrics.jsonl")
    assert len({key for line in metrics for key in line if "details" in key}) == 32
    assert [line["rollout/reward_details/reward/steady"] for line in metrics] == [2] * 3
