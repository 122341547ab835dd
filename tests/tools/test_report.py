"""The report shows a run's curves and samples in a real browser."""

import json
import math
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from areno import train
from areno_tools.report import page as report
from areno_tools.report import tracker
from helpers.commands import areno, lines, succeeds, write_rows
from helpers.stored_runs import held_out, store_run

RUN = "run recipe.toml --reward-in-process"
MARKUP = "</script><img src=x onerror=\"document.title='ran'\"><!--<script>{x}"


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs chromium on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def show(browser):
    page, faults, requests = browser.new_page(offline=True), [], []
    page.on("pageerror", lambda error: faults.append(error))
    page.on("console", lambda message: faults.append(message.text))
    page.on("request", lambda request: requests.append(request.url))
    yield lambda path: page.goto(Path(path).resolve().as_uri()) and page
    page.close()
    assert not faults and len(requests) == 1


@pytest.fixture
def watch(browser):
    """Opens a page whose clock the test can move."""
    page, faults = browser.new_page(offline=True, viewport={"width": 1000, "height": 600}), []
    page.on("pageerror", lambda error: faults.append(error))
    page.clock.install()
    yield lambda path: page.goto(Path(path).resolve().as_uri()) and page
    page.close()
    assert not faults


@pytest.fixture
def every_step(monkeypatch):
    monkeypatch.setattr(tracker, "_LEAST_INTERVAL_S", 0)
    monkeypatch.setattr(tracker, "_MOST_SHARE_OF_TIME", math.inf)


def cells(page, table):
    return [row.locator("td").all_inner_texts() for row in page.locator(f"#{table} tbody tr").all()]


def test_a_run_ends_with_a_page_of_curves_and_samples(project, show):
    succeeds(f"{RUN} --max-steps 5 --eval-rows 2")
    page = show("out/report.html")
    titles = " ".join(page.locator("#charts figcaption").all_inner_texts())
    assert all(
        word in titles for word in ("Reward", "Held-out", "length", "Entropy", "gap", "Time")
    )
    reward = page.locator("figure[data-key='rollout/rewards_mean']")
    heights = [-float(dot.get_attribute("cy")) for dot in reward.locator("circle").all()]
    logged = [line["rollout/rewards_mean"] for line in lines("out/metrics.jsonl")[1:]]
    assert sorted(range(5), key=heights.__getitem__) == sorted(range(5), key=logged.__getitem__)

    page.select_option("#step", "2")
    page.select_option("#order", "high")
    page.fill("#least", "0.25")
    expected = [s["reward"] for s in lines("out/samples.jsonl") if s["step"] == 2 and s["reward"]]
    shown = page.locator("#samples article strong").all_inner_texts()
    assert [*map(float, shown)] == sorted(expected, reverse=True) != []


def test_seeds_become_a_band_and_model_output_stays_text(project, show):
    for name, flags in {"a": "--seed 1", "b": "--seed 2", "c": "--lr 0.5"}.items():
        succeeds(f"{RUN} --max-steps 3 --save-path {name} {flags}")
    write_rows(
        "a/samples.jsonl", [lines("a/samples.jsonl")[0] | {"prompt": MARKUP, "completion": MARKUP}]
    )
    with Path("a/metrics.jsonl").open("a") as file:
        file.write('{"step": 4, "unfini')
    succeeds("report a b c")
    page = show("report.html")
    assert page.locator("#legend summary").all_inner_texts() == [
        "lr=0.01 (mean and range of 2 runs)",
        "lr=0.5",
    ]
    reward = page.locator("figure[data-key='rollout/rewards_mean']")
    assert (reward.locator("polyline").count(), reward.locator(".band").count()) == (2, 1)
    mean = (
        sum(
            json.loads(Path(n, "metrics.jsonl").read_text().split("\n")[2])["rollout/rewards_mean"]
            for n in "ab"
        )
        / 2
    )
    assert float(reward.locator("output").inner_text().split()[2][:-1]) == pytest.approx(
        mean, abs=1e-3
    )
    assert page.locator("article pre").all_inner_texts() == [MARKUP, MARKUP]
    assert page.title() == "AReno report" and not page.locator("img").count()


def test_a_long_runs_samples_are_thinned_and_keep_the_last_step(project, show, monkeypatch):
    succeeds(f"{RUN} --max-steps 8")
    budget = Path("out/samples.jsonl").stat().st_size // 2 + 1
    monkeypatch.setattr(report, "MAX_SAMPLE_BYTES", budget)
    succeeds("report out")
    page = show("out/report.html")
    assert page.locator("#step option").all_inner_texts() == ["all", *"1358"]
    assert "of the 224 in samples.jsonl" in page.inner_text("#count")


def test_a_folder_that_is_no_run_is_refused(project):
    assert "not a run's folder" in areno("report .").output


def test_the_page_explains_a_run_and_gives_intervals(project, show):
    Path("reward.py").write_text(
        "def reward_fn(record):\n"
        "    digits = sum(map(str.isdigit, record.completion))\n"
        "    return {'score': digits / 4, 'why': f'{digits} digits'}"
    )
    succeeds(f"{RUN} --max-steps 25 --eval-rows 4")
    page = show("out/report.html")
    assert "were cut off" in page.locator("#findings").inner_text()
    assert "no signal" in page.locator("#charts").inner_text()
    held_out = [s for s in lines("out/samples.jsonl") if s["split"] == "eval"]
    before, after = (sum(s["reward"] for s in held_out if s["step"] == n) / 4 for n in (0, 25))
    cells = page.locator("#results tbody td").all_inner_texts()
    assert [cell.split()[0] for cell in cells[2:5]] == [
        f"{value:.3f}" for value in (before, after, after - before)
    ]
    assert " to " in cells[2]
    first, last = page.locator("#pair article").all_inner_texts()
    assert "step 0" in first and "step 25" in last and "Expected: 007" in last and " digits" in last


def test_a_live_page_takes_in_new_data_and_nothing_else_moves(project, watch, every_step):
    seen = {}

    def state(page):
        return page.evaluate(
            """() => [document.activeElement.id, byId("search").value, byId("step").value,
                byId("search").selectionStart, byId("samples").firstChild.marked,
                Math.round(byId("search").getBoundingClientRect().top),
                [...document.querySelectorAll("details")].map((each) => each.open),
                document.querySelector("figure output").textContent]"""
        )

    def read_along(metrics):
        if metrics["step"] == 3:
            page = seen["page"] = watch("out/report.html")
            seen["ending"], seen["results"] = page.inner_text("#endings"), cells(page, "results")
            page.click("#legend summary")
            page.click("text=All other metrics")
            page.locator("figure svg").first.press("Home")
            page.select_option("#step", "1")
            page.locator("#search").press_sequentially("quest")
            page.evaluate("byId('samples').firstChild.marked = true")
            seen["state"] = state(page)
            written = Path("out/report.html").read_bytes()
            seen["printed"] = succeeds("report out")
            assert Path("out/report.html").read_bytes() == written
        if metrics["step"] == 5:
            seen["page"].clock.fast_forward(5000)
            seen["page"].wait_for_selector("text=still going, after step 4", state="attached")
            assert state(seen["page"]) == seen["state"]

    train("recipe.toml", max_steps=6, eval_rows=2, eval_interval=6, callbacks=[read_along])
    assert "out is still going, after step 2" in seen["ending"]
    assert seen["results"][0][3:] == ["not measured yet", "-", "-", "2"]
    assert "keeps out/report.html up to date" in seen["printed"]
    page = seen["page"]
    page.clock.fast_forward(5000)
    page.wait_for_selector("text=out finished after step 6", state="attached")
    assert state(page) == seen["state"] and seen["state"][:5] == ["search", "quest", "1", 5, True]
    assert page.locator("figure").first.locator("circle").count() == 6
    assert page.locator("#step option").count() == 9 and cells(page, "results")[0][5] == "6"
    page.clock.fast_forward(3_600_000)
    assert "finished" in page.inner_text("#endings") and not page.locator("iframe").count()


def test_a_killed_runs_page_notices_that_it_is_stale(project, watch):
    Path("killed.py").write_text(
        "import os, areno\n"
        "areno.train('recipe.toml', max_steps=5, reward_in_process=True,\n"
        "    callbacks=[lambda line: line['step'] == 2 and os.kill(os.getpid(), 9)])"
    )
    assert subprocess.run([sys.executable, "killed.py"]).returncode == -signal.SIGKILL
    page = watch("out/report.html")
    assert "still going" in page.inner_text("#endings")
    page.clock.fast_forward(3_600_000)
    assert re.match(r"There is no news of out since step 1. Last written \d", page.inner_text("p"))
    succeeds("report out")
    assert watch("out/report.html").inner_text("#endings").startswith("out was killed.")


def test_a_diverged_run_says_so_and_claims_no_result(project, show):
    write_rows("rows.jsonl", [{"prompt": f"q{n}", "response": "007"} for n in range(10)])
    ckpt = re.search('ckpt = "(.*)"', Path("recipe.toml").read_text())[1]
    flags = "--max-steps 4 --eval-rows 2 --lr 1e30 --save-path out"
    assert areno(f"train --algo sft --ckpt {ckpt} --dataset-path rows.jsonl {flags}").exit_code
    page = show("out/report.html")
    assert re.match(r"out diverged after step \d\. .*Last written \d", page.inner_text("#endings"))
    ((_, _, before, after, change, *_),) = cells(page, "results")
    assert float(before) > 0 and after in ("not measured", "not finite") and change != "0.000"


@pytest.mark.parametrize(
    ("error", "words"),
    [(LookupError, "failed after step 2, with LookupError."), (KeyboardInterrupt, "interrupted")],
)
def test_a_run_that_an_error_ends_says_so_without_quoting_it(project, show, error, words):
    def fail(metrics):
        if metrics["step"] == 2:
            raise error("planted")

    with pytest.raises(error):
        train("recipe.toml", max_steps=4, reward_in_process=True, callbacks=[fail])
    assert words in show("out/report.html").inner_text("#endings")
    assert "planted" not in Path("out/report.html").read_text()


def test_losses_that_are_not_finite_are_marked(project, show):
    losses = [1.7, 1.6, 10.8, 10.8, 10.8, math.nan, math.inf]
    metrics = [{"step": step, "train/loss": loss} for step, loss in enumerate(losses, 1)]
    store_run("a", [{"step": 0, "eval/loss": 1.7}, *metrics], state="diverged")
    succeeds("report a")
    page = show("a/report.html")
    assert cells(page, "results")[0][2:5] == ["1.700", "not measured", "-"]
    assert page.locator(".broken").count() == 2
    assert page.inner_text("output") == "step 7: not finite, held-out 1.7 at 0"
    findings = page.inner_text("#findings")
    assert "not finite, first at step 6" in findings and "rose from 1.700 to 10.800" in findings


def test_compared_runs_show_their_real_differences_and_a_paired_one(project, show):
    write_rows("held.jsonl", [{"prompt": f"held {n}", "answer": "007"} for n in range(64)])
    with Path("recipe.toml").open("a") as file:
        file.write('eval_dataset_path = "held.jsonl"\nmax_steps = 2\n')
    succeeds(f"{RUN} --save-path a --eval-rows 8 --seed 1")
    succeeds(f"run {project}/recipe.toml --reward-in-process --save-path b --eval-rows 64 --seed 2")
    succeeds(f"report a {project}/b")
    page = show("report.html")
    differences = {key: values for key, *values in cells(page, "differences")}
    differences.pop("eval_interval", None)  # the run chose it from the number of rows
    assert differences == {"seed": ["1", "2"], "eval_rows": ["8", "64"]}
    assert [row[-1] for row in cells(page, "results")] == ["8", "64"]
    a, b = (
        {s["prompt"]: s["reward"] for s in lines(f"{name}/samples.jsonl") if s["split"] == "eval"}
        for name in "ab"
    )
    ((runs, rows, difference),) = cells(page, "paired")
    assert (runs, rows) == ("b minus a", "8") and " to " in difference
    assert difference.split()[0] == f"{sum(b[row] - a[row] for row in a) / 8:.3f}"
    assert str(project) not in Path("report.html").read_text()


def test_an_sft_run_that_overfits_by_default_has_both_losses_and_a_remark(project, ckpt, show):
    rows = [{"prompt": f"q{n}", "response": "abc" * 4} for n in range(40)]
    write_rows("rows.jsonl", rows)
    write_rows("held.jsonl", [{"prompt": f"h{n}", "response": "xyz" * 4} for n in range(4)])
    data = "--dataset-path rows.jsonl --eval-dataset-path held.jsonl"
    succeeds(f"train --algo sft --ckpt {ckpt} {data} --lr 1e-2 --save-path out")
    page = show("out/report.html")
    loss = page.locator("figure[data-key='train/loss']")
    assert loss.locator("polyline").count() == 2
    assert len(loss.locator("[stroke-dasharray]").get_attribute("points").split()) > 2
    assert "The model is overfitting" in page.inner_text("#findings")


def test_a_phone_shows_whole_numbers_and_charts_answer_to_touch_and_keys(project, browser):
    metrics = [{"step": n, "rollout/rewards_mean": n / 10} for n in range(1, 10)]
    names = [f"a-run-with-a-long-name_{'x' * 40}{n}" for n in (1, 2)]
    for n, name in enumerate(names, 1):
        ends = [{"step": step, "eval/rewards_mean": -1234.5} for step in (0, 10)]
        samples = [*held_out(0, [-1234.5, 99]), *held_out(10, [-765.4 * n, 12])]
        store_run(name, [ends[0], *metrics, ends[1]], samples, lr=n * 1.25e-06)
    succeeds(f"report {' '.join(names)}")
    page = browser.new_page(viewport={"width": 390, "height": 800}, has_touch=True, is_mobile=True)
    page.goto(Path("report.html").resolve().as_uri())
    assert page.evaluate("document.documentElement.scrollWidth") == 390
    lines_of_numbers = page.evaluate(
        r"""() => [...document.querySelectorAll("td, td *")].flatMap((node) => [...node.childNodes])
            .filter((node) => node.data).flatMap((node) =>
                [...node.data.matchAll(/-?\d+\.[\de-]+/g)].map((match) => {
                    const range = new Range();
                    range.setStart(node, match.index);
                    range.setEnd(node, match.index + match[0].length);
                    return range.getClientRects().length;
                }))"""
    )
    assert len(lines_of_numbers) > 20 and set(lines_of_numbers) == {1}
    chart = page.locator("figure").first
    chart.locator("circle").nth(2).tap(force=True)
    assert chart.locator("output").inner_text() == "step 3: 0.3, 0.3"
    page.focus("#legend details:last-child summary")
    for key in ("Tab", "Home", "ArrowRight"):
        page.keyboard.press(key)
    assert chart.locator("output").inner_text() == "step 2: 0.2, 0.2"
    page.close()


def test_a_row_with_any_json_in_it_shows(project, show):
    (sample,) = held_out(1, [1])
    odd = [{"answer": math.nan}, {"answer": 2**70 + 1}, {"prompt": ["a", None, {"x": math.inf}]}]
    store_run("a", [{"step": 1}], [sample | each for each in odd])
    succeeds("report a")
    first, second, third = show("a/report.html").locator("#samples article").all_inner_texts()
    assert "Expected: NaN" in first and str(2**70 + 1) in second and "Infinity" in third


def test_fifty_thousand_steps_make_a_small_page_that_keeps_spikes_and_ends(project, show):
    metrics = [
        {"step": n, **{key: 2 + math.sin(n) for key in ("train/loss", "a", "b", "c")}}
        for n in range(1, 50_001)
    ]
    metrics[31_336]["train/loss"], metrics[777]["train/loss"] = 99, -5
    store_run("a", metrics)
    succeeds("report a")
    assert Path("a/report.html").stat().st_size < 100_000
    points = show("a/report.html").evaluate("data.charts[0].curves[0].points")
    kept = {step: value for step, value, *_ in points}
    assert (min(kept), max(kept), kept[31_337], kept[778]) == (1, 50_000, 99, -5)
