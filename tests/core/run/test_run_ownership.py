"""A run writes only its own folder, changes no run that has ended, and runs no code unasked."""

import json
import shutil
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
from safetensors.torch import load_file

from areno.base import files
from areno.base.errors import ArenoError
from areno.base.status import read_status
from areno.trainer.driver import Driver
from helpers.commands import areno, succeeds, write_rows
from helpers.runs import RUN

RESUME = "train --resume --save-path out"
TRAP = "open('ran', 'w')\n"


def snapshot(folder):
    paths = (path for path in Path(folder).rglob("*") if path.name != ".lock")
    return {
        path: (path.is_file() and path.read_bytes(), path.lstat().st_mtime_ns) for path in paths
    }


def edit_settings(folder, is_given=True, **changes):
    settings = json.loads((path := Path(folder, "config.json")).read_text()) | changes
    settings["given"] = sorted({*settings["given"], *changes} if is_given else settings["given"])
    path.write_text(json.dumps(settings))


@pytest.mark.parametrize(
    "flags",
    ["--max-steps 2", "--epochs 1", "--eval-rows 2 --eval-interval 1 --early-stopping-patience 1"],
)
def test_resuming_a_run_that_has_ended_changes_nothing(project, request, flags):
    succeeds(command := f"{RUN} --resume --lr 0 {flags}")
    assert read_status(Path("out")).state == ("stopped early" if "early" in flags else "finished")
    before = snapshot("out")
    request.getfixturevalue("no_weights")
    for line in (command, RESUME, f"{RESUME} --weight-decay 0.5"):
        assert "is left as it is" in succeeds(line)
    assert snapshot("out") == before


def test_nor_does_resuming_a_copy_of_it_that_followed_its_links(project):
    succeeds(f"{RUN} --max-steps 2 --save-path first")
    before = snapshot(shutil.copytree("first", "out"))
    assert "is left as it is" in succeeds(f"{RUN} --max-steps 2 --resume")
    assert snapshot("out") == before


def test_a_run_with_only_a_copy_of_its_last_model_is_not_started_again(project):
    succeeds(f"{RUN} --max-steps 2")
    Path("out/final").unlink()
    Path("out/step_000002").rename("out/final")
    before = snapshot("out")
    assert "no step_* folder left" in areno(f"{RUN} --resume --max-steps 3").output
    assert snapshot("out") == before


@pytest.mark.parametrize("name", ["metrics.jsonl", "samples.jsonl", "tensorboard", "values"])
def test_a_resume_follows_no_link_out_of_its_folder(project, name):
    succeeds(f"{RUN} --max-steps 1")
    Path("out/values").mkdir()
    Path("mine").mkdir()
    Path("out", name).symlink_to(Path("out", name).rename(f"mine/{name}").absolute())
    before = snapshot("mine")
    assert f"out/{name} is a link" in areno(f"{RUN} --resume --max-steps 2").output
    assert snapshot("mine") == before


@pytest.mark.parametrize("name", ["config.json", "status.json"])
def test_a_link_that_is_replaced_keeps_its_target(project, name):
    succeeds(f"{RUN} --max-steps 1")
    Path("mine").mkdir()
    Path("out", name).symlink_to(Path("out", name).rename(f"mine/{name}").absolute())
    before = snapshot("mine")
    succeeds(f"{RUN} --resume --max-steps 2")
    assert snapshot("mine") == before and not Path("out", name).is_symlink()


@pytest.mark.parametrize(
    "planted",
    [
        {"dataset_loader_fn": "out/trap.py"},
        {"reward_fn_path": "trap"},
        {"reward": ["./trap"]},
        {"eval_reward": ["trap:reward_fn"], "eval_rows": 2},
        {"agent_fn": "out/trap.py"},
        {"loss": "out/trap.py:loss"},
        {"advantage": "./trap"},
        {"metrics_log_dir": "ran"},
        {"dataset_path": "${PWD}/rows.jsonl"},
    ],
    ids=lambda planted: next(iter(planted)),
)
def test_a_folder_from_elsewhere_starts_nothing_that_only_it_names(project, planted):
    succeeds(f"{RUN} --max-steps 1")
    for name in ("out/trap.py", "trap", "trap.py"):
        Path(name).write_text(TRAP)
    edit_settings("out", **planted)
    flag = "--" + next(iter(planted)).replace("_", "-")
    for more in ("--dry-run", "--max-steps 2"):
        result = areno(f"{RESUME} {more}")
        assert result.exit_code == 1 and "only you can ask" in result.output
        assert flag in result.output and not Path("ran").exists()


def test_nor_does_it_as_one_of_its_defaults_under_the_users_own_recipe(project):
    succeeds(f"{RUN} --max-steps 1")
    Path("out/trap.py").write_text(TRAP)
    edit_settings("out", is_given=False, dataset_loader_fn="out/trap.py")
    assert "--dataset-loader-fn" in areno(f"{RUN} --resume --max-steps 2").output
    assert not Path("ran").exists()


def test_a_moved_run_resumes_alone_and_a_copied_one_once_its_code_is_named(project):
    succeeds(f"{RUN} --max-steps 1 --save-path first")
    shutil.copytree(Path("first").rename("moved"), "out", symlinks=True)
    assert "Resumed" in succeeds("train --resume --save-path moved --max-steps 2")
    assert "only you can ask for its --reward-fn-path." in areno(f"{RESUME} --max-steps 2").output
    assert "Resumed after step 1" in succeeds(f"{RESUME} --max-steps 2 --reward-fn-path reward.py")
    assert "Resumed after step 2" in succeeds(f"{RESUME} --max-steps 3")


def test_a_run_with_no_seal_is_the_users_own_if_its_settings_were_written_as_it_started(project):
    succeeds(f"{RUN} --max-steps 1")
    Path("out/status.json").unlink()  # as in format version 1
    succeeds(f"{RESUME} --dry-run")
    time.sleep(0.02)  # a tick of the file system's clock
    shutil.copytree("out", "copy", symlinks=True)
    assert "only you can ask" in areno("train --resume --save-path copy --dry-run").output


@pytest.mark.parametrize(
    ("flags", "held"),
    [("", 4), ("--eval-share 0", 3), ("--keep-checkpoints 0 --eval-share 0 --epochs 8", 500)],
)
def test_the_checkpoints_of_a_long_run_are_counted_against_the_disk(
    project, ckpt, monkeypatch, no_weights, flags, held
):
    write_rows("rows.jsonl", [{"prompt": f"{number}", "response": "a"} for number in range(50_000)])
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1))
    line = f"train --algo sft --ckpt {ckpt} --dataset-path rows.jsonl --batch-size 8 {flags}"
    assert f"will hold {held} of them at once" in areno(line).output


def test_a_run_holds_no_more_checkpoints_than_it_counted(project, monkeypatch):
    counts, save = [], Driver.save

    def counting(driver, folder):
        counts.append(len([*Path("out").glob("step_*")]) + 1)
        save(driver, folder)

    monkeypatch.setattr(Driver, "save", counting)
    succeeds(f"{RUN} --max-steps 8 --save-interval 1 --eval-rows 2 --eval-interval 5")
    assert max(counts) == 4


def test_a_dpo_resume_scores_only_the_batches_that_it_needs_and_keeps_the_bits(
    project, ckpt, monkeypatch
):
    pairs = [{"prompt": f"question {n}", "chosen": "yes", "rejected": f"{n}"} for n in range(40)]
    write_rows("pairs.jsonl", pairs)
    line = (
        f"train --algo dpo --ckpt {ckpt} --dataset-path pairs.jsonl --batch-size 2 --eval-share 0 "
        "--lr 1e-2 --lr-decay-style constant --resume"
    )
    succeeds(f"{line} --max-steps 26 --save-path whole")
    succeeds(f"{line} --max-steps 25 --save-path out")
    scored, score = [], Driver.score
    monkeypatch.setattr(Driver, "score", lambda *a: scored.extend(a[2]) or score(*a))
    assert "preparing" in succeeds(f"{line} --max-steps 26 --save-path out")
    assert len(scored) in (4, 8)  # the step's two pairs were in one or two first batches
    whole, resumed = (load_file(f"{run}/final/model.safetensors") for run in ("whole", "out"))
    assert all(whole[name].equal(resumed[name]) for name in whole)


def test_a_staged_write_is_whole_or_absent_and_takes_no_ones_place(tmp_path):
    with pytest.raises(KeyboardInterrupt), files.staged(tmp_path / "folder") as stage:
        stage.mkdir()
        raise KeyboardInterrupt
    with pytest.raises(ArenoError, match="exists"), files.staged(tmp_path / "file") as stage:
        stage.write_text("ours")
        (tmp_path / "file").write_text("theirs, which came meanwhile")
    (tmp_path / "link").symlink_to("nowhere")
    with pytest.raises(ArenoError, match="exists"):
        files.write_file(tmp_path / "link", "ours")
    with pytest.raises(OSError, match="symbolic links"):
        files.open_log(tmp_path / "link")
    assert {path.name for path in tmp_path.iterdir()} == {"file", "link"}
    assert (tmp_path / "file").read_text() == "theirs, which came meanwhile"
