"""The report shows a run's curves and samples in a real browser."""

import json
import shutil
from pathlib import Path

import pytest

from areno.run.report import page as report
from helpers.commands import areno, lines, succeeds, write_rows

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
    monkeypatch.setattr(
        report, "MAX_SAMPLE_BYTES", Path("out/samples.jsonl").stat().st_size // 3 + 1
    )
    succeeds("report out")
    assert show("out/report.html").locator("#step option").all_inner_texts() == ["all", *"1478"]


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


def test_a_page_follows_a_run_until_the_reader_chooses_something(project, browser):
    succeeds(f"{RUN} --max-steps 1")
    report.write_report([Path("out")], Path("live.html"), is_live=True)
    page = browser.new_page(offline=True)
    page.clock.install()
    page.goto(Path("live.html").resolve().as_uri())
    succeeds(f"{RUN} --max-steps 2 --resume")
    report.write_report([Path("out")], Path("live.html"), is_live=True)
    with page.expect_navigation():
        page.clock.fast_forward(6000)
    assert page.locator("#step option").all_inner_texts() == ["all", "1", "2"]
    page.fill("#search", "question")
    assert not page.is_checked("#follow")
    page.close()
