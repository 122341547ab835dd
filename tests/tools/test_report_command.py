"""`areno report` prints true figures, shares little, and replaces only its own pages."""

import json
import math
import shutil
from pathlib import Path

import pytest

from areno import train
from areno_tools.report import page
from helpers.commands import areno, lines, succeeds, write_rows
from helpers.stored_runs import held_out, store_run

RUN = "run recipe.toml --reward-in-process"
STEP = [{"step": 1, "train/loss": 1.0}]
FIRST_RELEASES_PAGE = """<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
      content="default-src 'none'; style-src 'unsafe-inline'; script-src 'sha256-AAAA'">
<title>AReno report</title>
"""


def summary(runs):
    printed = areno(f"report {runs} --json").stdout
    return json.loads(printed, parse_constant=lambda word: pytest.fail(f"{word} is not JSON"))


def evaluated(name, before, after, first=0, **settings):
    means = [{"step": 0, "eval/rewards_mean": 0}, {"step": 5, "eval/rewards_mean": 0}]
    store_run(name, means, [*held_out(0, before, first), *held_out(5, after, first)], **settings)


def contents(folder):
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in files}


def test_the_table_is_printed_as_text_and_as_strict_json(project):
    before = {"step": 0, "eval/loss": 1.5, "eval/rows": 7}
    store_run("a", [before, before | {"step": 9, "eval/loss": math.nan}], state="diverged")
    printed = [" ".join(line.split()) for line in succeeds("report a").splitlines()]
    assert printed[0].startswith("a diverged after step 9. Last written 2001-09-")
    assert "a loss 1.500 not finite not finite 9 7" in printed
    (run,) = summary("a")["runs"]
    assert (run["state"], run["results"][0]["after"]["value"]) == ("diverged", "NaN")


def test_results_come_from_every_row_however_few_samples_the_page_holds(project, monkeypatch):
    monkeypatch.setattr(page, "MAX_SAMPLE_BYTES", 2000)
    evaluated("a", [0] * 3000, [0] * 2000 + [1] * 1000)
    (result,) = summary("a")["runs"][0]["results"]
    assert (result["rows"], result["change"]["value"]) == (3000, pytest.approx(1 / 3))
    text = Path("a/report.html").read_text()
    assert 2 <= text.count('"prompt": "question') <= 20


def test_rows_are_paired_by_what_they_ask_and_not_by_their_place(project):
    evaluated("a", [0] * 4, [9, 9, 1, 2], reward=["one.py"])
    evaluated("b", [0] * 4, [2, 5, 9, 9], first=2, reward=["./one.py"])
    evaluated("c", [0] * 4, [1] * 4, first=50, reward=["other.py"])
    b, c = summary("a b c")["comparisons"]
    assert (b["shared_rows"], b["difference"]["value"], b["same_reward"]) == (2, 2, True)
    assert (c["shared_rows"], c["difference"], c["same_reward"]) == (0, None, False)


def test_a_setting_that_is_not_shared_is_named_without_its_value(project):
    for name in "ab":
        own = {"system_prompt": f"planted {name}", "ckpt": f"/planted/{name}/model"}
        store_run(f"{name}/run", STEP, inputs={"--dataset-path": ord(name)}, **own)
    found = summary("a/run b/run")
    assert found["differences"] == {"system_prompt": None, "ckpt": None, "training rows": None}
    assert [run["name"] for run in found["runs"]] == ["a/run", "b/run"]
    shared = succeeds("report a/run b/run") + Path("report.html").read_text()
    assert "differs" in shared and "planted" not in shared and str(project) not in shared


def test_a_run_of_format_1_has_no_ending_and_no_exception_text(project, root):
    shutil.copytree(root / "tests/fixtures/format_1/run", "old")
    failed = {"reward": None, "failure": "error", "detail": "KeyError: planted"}
    write_rows("old/samples.jsonl", [line | failed for line in lines("old/samples.jsonl")])
    assert "old logged steps up to 2. It has no record of whether" in succeeds("report old")
    text = Path("old/report.html").read_text()
    assert '"completion": "x3x3"' in text and "planted" not in text


@pytest.mark.parametrize(
    ("last", "remark"),
    [
        ({"eval/loss": 1.5}, "overfitting: since step 2"),
        ({"eval/loss": 1.001}, "was best after step 2."),
        ({"eval/loss": 0.9}, None),
        ({"eval/loss": 0.9, "train/rolled_back": 1}, "step 3 were rolled back"),
        ({"eval/loss": 0.9, "eval/unscored_frac": 0.75}, "75% of the held-out samples got no"),
    ],
)
def test_a_remark_is_made_only_where_it_applies(project, last, remark):
    losses = [{"step": n, "train/loss": 3 - n, "eval/loss": 3 - n} for n in (1, 2)]
    store_run("a", [*losses, {"step": 3, "train/loss": 0.1, **last}])
    findings = summary("a")["runs"][0]["findings"]
    assert remark in findings[0] if remark else not findings


def test_a_report_on_an_ended_run_changes_nothing(project):
    succeeds(f"{RUN} --max-steps 2 --eval-rows 2")
    before = contents("out")
    succeeds("report out")
    succeeds(f"report {project}/out/../out --json")
    assert contents("out") == before
    assert areno("report out --output out/metrics.jsonl").exit_code
    assert areno("report out --output out/final/page.html").exit_code
    assert contents("out") == before


def test_only_a_page_of_ours_is_replaced(project):
    store_run("a", STEP)
    store_run("b", STEP)
    Path("report.html").write_text(mine := "<!doctype html><title>AReno report</title> by me")
    assert "is not a page that AReno wrote" in areno("report a b").output
    assert Path("report.html").read_text() == mine
    Path("report.html").write_text(FIRST_RELEASES_PAGE)
    for target in ("report.html", "nowhere"):
        Path(f"{target}.link").symlink_to(target)
        assert areno(f"report a --output {target}.link").exit_code
    Path("a/.report.html").symlink_to(project / "report.html")
    succeeds("report a")
    assert Path("report.html").read_text() == FIRST_RELEASES_PAGE and not Path("nowhere").exists()
    succeeds("report a b")
    assert "b finished after step 1" in Path("report.html").read_text()
    assert "Cannot write no/page.html" in areno("report a --output no/page.html").output


def test_a_run_warns_and_goes_on_if_its_page_is_the_users(project):
    succeeds(f"{RUN} --max-steps 1")
    Path("out/report.html").write_text("mine")
    output = succeeds(f"{RUN} --max-steps 3 --resume")
    assert output.count("Warning: the report was not written") == 1 and "Report:" not in output
    assert Path("out/report.html").read_text() == "mine" and "Saved step 3" in output


def test_a_live_runs_page_is_left_to_the_run(project):
    store_run("other", STEP)
    outputs = []

    def report(line):
        if line["step"] == 2:
            outputs.append(areno("report out other --output out/report.html").output)
            succeeds("report out other")

    train("recipe.toml", max_steps=3, reward_in_process=True, callbacks=[report])
    assert "belongs to a run that is going" in outputs[0]
    assert "out was still going after step 1." in Path("report.html").read_text()
