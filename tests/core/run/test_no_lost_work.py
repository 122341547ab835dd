"""No command replaces a good checkpoint, and a run saves whatever becomes of its folder."""

import errno
import math
import os
import random
import resource
import shutil
import signal
import stat
import tempfile
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import areno as sdk
from areno.api import ArenoError
from areno.checkpoint import export
from areno.learner.optimizer import AdamW
from areno.run.loop import Run
from areno.trainer import driver
from areno.trainer.trainer import driver_of
from helpers import forked, tiny
from helpers.commands import areno, lines, succeeds, write_rows
from helpers.runs import RUN, at_call, logs, tensors


@pytest.fixture(autouse=True)
def places_for_a_rescue(project, monkeypatch):
    monkeypatch.setenv("HOME", str(project))
    monkeypatch.setattr(tempfile, "tempdir", str(project))


@pytest.fixture
def sft(ckpt):
    rate = "--lr 1e-2 --lr-decay-style constant --batch-size 4"  # whatever a run's length
    return f"train --algo sft --ckpt {ckpt} --dataset-path rows.jsonl --save-path out {rate}"


def steps_in(run):
    return [int(path.name[5:]) for path in sorted(Path(run).glob("step_*"))]


@pytest.mark.parametrize(
    "more", ["--max-steps 40", "--max-steps 21", "--save-interval 1 --max-steps 30"]
)
def test_a_diverged_run_keeps_its_last_good_step_and_resumes_from_it(sft, more):
    succeeds(f"{sft} --max-steps 20 --keep-checkpoints 1")
    good = tensors("out")
    result = areno(f"{sft} --keep-checkpoints 1 --resume --lr 1e3 {more}")
    assert (
        result.exit_code == 1 and "diverged" in result.output and "Step 20 is kept" in result.output
    )
    assert steps_in("out") == [20] and tensors("out") == good
    assert "Resumed after step 20" in succeeds("train --resume --save-path out --max-steps 22")
    succeeds(f"{sft} --max-steps 22 --save-path unbroken")
    assert tensors("out") == tensors("unbroken")


def test_what_an_error_saves_displaces_no_checkpoint(sft, monkeypatch):
    at_call(monkeypatch, driver.Driver, "train", 4, lambda: int("the fourth step fails"))
    with pytest.raises(ValueError, match="fourth"):
        areno(f"{sft} --max-steps 9 --save-interval 2 --keep-checkpoints 1")
    assert steps_in("out") == [2, 3]


def test_the_sdk_saves_no_weights_that_are_not_finite(ckpt):
    with sdk.Trainer(1, ckpt) as trainer:
        trainer.save_checkpoint("saved")
        driver_of(trainer).local.model.embedding.weight.data[3, 3] = math.nan
        with pytest.raises(ArenoError, match="not finite"):
            trainer.save_checkpoint("saved")
    assert all(tensor.isfinite().all() for tensor in load_file("saved/model.safetensors").values())


@pytest.mark.parametrize(
    "target", ["b/final", "b/step_000001", "b/best", "b/final/resume", "a/final", "saved"]
)
def test_an_export_replaces_no_trained_weights(sft, ckpt, target):
    succeeds(f"{sft} --max-steps 1 --lora-rank 2 --save-path a")
    succeeds(f"{sft} --max-steps 1 --save-path b")
    with sdk.Trainer(1, ckpt) as trainer:
        trainer.save_checkpoint("saved")
        with pytest.raises(ArenoError, match="belongs to the run"):
            trainer.save_checkpoint("b/final")
    before = {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}
    assert areno(f"export a/final {target} --merge").exit_code == 1
    assert areno(f"{sft} --save-path b/final/inner").exit_code == 1
    assert before == {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}
    for _ in range(2):
        succeeds("export a/final a/merged --merge")


def test_a_stopped_export_leaves_nothing(sft, monkeypatch):
    succeeds(f"{sft} --max-steps 1 --lora-rank 2")
    before = set(Path().iterdir())
    at_call(monkeypatch, export, "save_file", 1, lambda: signal.raise_signal(signal.SIGTERM))
    assert areno("export out/final merged --merge").exit_code == 1
    assert set(Path().iterdir()) == before


def test_a_deleted_folder_is_made_again(monkeypatch):
    succeeds(f"{RUN} --max-steps 5 --save-path unbroken")
    at_call(monkeypatch, driver.Driver, "train", 3, lambda: shutil.rmtree("out"))
    assert "was deleted, and has been made again" in succeeds(f"{RUN} --max-steps 4")
    succeeds(f"{RUN} --max-steps 5 --resume")
    assert (tensors("out"), logs("out")[0]) == (tensors("unbroken"), logs("unbroken")[0])


def make_read_only(monkeypatch):
    """Root may write anywhere, so the refusal is made here."""
    mkdir = os.mkdir

    def refusing(path, *arguments, **options):
        if Path(path).absolute().is_relative_to(Path("out").absolute()):
            raise OSError(errno.EROFS, os.strerror(errno.EROFS))
        mkdir(path, *arguments, **options)

    monkeypatch.setattr(os, "mkdir", refusing)


def start_another_run(_):
    tiny.edit_json(Path("out/config.json"), id="another")


@pytest.mark.parametrize(
    ("mishap", "cause"),
    [(make_read_only, "Read-only file system"), (start_another_run, "Another run")],
)
def test_a_run_that_loses_its_folder_says_why_and_saves_elsewhere(sft, monkeypatch, mishap, cause):
    succeeds(f"{sft} --max-steps 6 --save-path unbroken")
    at_call(monkeypatch, driver.Driver, "train", 2, lambda: mishap(monkeypatch))
    result = areno(f"{sft} --max-steps 5 --save-interval 2")
    (rescued,) = Path().glob("out-rescued-*")
    assert result.exit_code == 1 and cause in result.output and "disk space" not in result.output
    assert str(rescued) in result.output and (steps_in("out"), steps_in(rescued)) == ([], [5])
    succeeds(f"train --resume --save-path {rescued} --max-steps 6")
    assert (tensors(rescued), logs(rescued)) == (tensors("unbroken"), logs("unbroken"))


@pytest.fixture
def block_saves(monkeypatch):
    """Returns a function after which the run's own folder takes no checkpoint, until unblocked."""
    save = driver.Driver.save

    def saving(self, folder):
        if Path("blocked").exists() and folder.absolute().is_relative_to(Path("out").absolute()):
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        save(self, folder)

    monkeypatch.setattr(driver.Driver, "save", saving)
    return Path("blocked").touch


def test_a_rescue_copy_is_locked_until_its_run_has_removed_it(sft, monkeypatch, block_saves):
    def repair():
        (rescued,) = Path().glob("out-rescued-*")
        attempts.append(areno(f"train --resume --save-path {rescued} --max-steps 6").output)
        Path("blocked").unlink()

    attempts = []
    at_call(monkeypatch, driver.Driver, "train", 2, block_saves)
    at_call(monkeypatch, driver.Driver, "train", 3, repair)
    succeeds(f"{sft} --max-steps 3 --save-interval 1")
    assert "Another run is using" in attempts[0]
    assert steps_in("out")[-1] == 3 and not [*Path().glob("out-rescued-*")]


@pytest.mark.parametrize("is_repaired", [False, True])
def test_a_save_after_an_error_displaces_no_rescued_step(
    sft, monkeypatch, block_saves, is_repaired
):
    def fail():
        if is_repaired:
            Path("blocked").unlink()
        raise ArenoError("the judge is gone")

    at_call(monkeypatch, driver.Driver, "train", 2, block_saves)
    at_call(monkeypatch, Run, "_close_step", 3, fail)
    result = areno(f"{sft} --max-steps 5 --save-interval 1")
    (rescued,) = Path().glob("out-rescued-*")
    assert "the judge is gone" in result.output
    assert steps_in(rescued) == ([2] if is_repaired else [2, 3])


def test_a_run_stays_in_its_folder_when_the_working_folder_changes(sft, monkeypatch, project):
    Path("elsewhere").mkdir()
    at_call(monkeypatch, driver.Driver, "train", 2, lambda: os.chdir("elsewhere"))
    assert "deleted" not in succeeds(f"{sft} --max-steps 3 --save-interval 1")
    assert steps_in(project / "out")[-1] == 3 and not [*Path().iterdir()]


@pytest.mark.parametrize("names", [["config.json", "metrics.jsonl"], ["metrics.jsonl"]])
def test_a_run_writes_into_no_other_folder_that_takes_its_place(sft, monkeypatch, names):
    def swap():
        Path("out").rename("moved")
        Path("out").mkdir()
        for name in names:
            Path("out", name).write_text("{}")

    at_call(monkeypatch, driver.Driver, "train", 2, swap)
    assert "It is saved in" in areno(f"{sft} --max-steps 3").output
    assert {p.name: p.read_text() for p in Path("out").iterdir()} == dict.fromkeys(names, "{}")


def refuse(number):
    def refusing(*_, **__):
        raise OSError(number, os.strerror(number))

    return refusing


def test_a_folder_that_cannot_take_a_checkpoint_is_refused_at_the_start(
    sft, monkeypatch, no_weights
):
    monkeypatch.setattr(os, "replace", refuse(errno.EPERM))
    assert "Cannot save in out. Operation not permitted." in areno(sft).output


def test_a_file_system_without_links_modes_or_syncing_works(sft, monkeypatch):
    command = f"{sft} --save-interval 1 --keep-checkpoints 1 --eval-rows 2 --resume --max-steps"
    succeeds(f"{command} 4 --save-path unbroken")
    for name in ("symlink", "link", "chmod", "fsync"):
        monkeypatch.setattr(os, name, refuse(errno.ENOTSUP))
    for steps in (2, 4):
        succeeds(f"{command} {steps}")
    for name in ("final", "best"):
        own, expected = (tiny.oracle(f"{run}/{name}").state_dict() for run in ("out", "unbroken"))
        assert all(torch.equal(own[key], expected[key]) for key in expected)
    assert not [*Path("out").glob("*_copy_*")]


@pytest.mark.parametrize("umask", [0o022, 0o002, 0o077])
def test_files_follow_the_umask(sft, umask):
    earlier = os.umask(umask)
    try:
        succeeds(f"{sft} --max-steps 1 --lora-rank 2")
        succeeds("export out/final merged --merge")
    finally:
        os.umask(earlier)
    paths = [path for name in ("out", "merged") for path in (Path(name), *Path(name).rglob("*"))]
    modes = {(path.is_dir(), stat.S_IMODE(path.stat().st_mode)) for path in paths}
    assert modes == {(True, 0o777 & ~umask), (False, 0o666 & ~umask)}


def test_a_run_says_if_its_best_is_worse_than_its_start(sft):
    write_rows("held.jsonl", [{"prompt": "q", "response": "xyz xyz"}])
    command = f"{sft} --max-steps 20 --eval-dataset-path"
    assert "worse than the model that the run started" in succeeds(f"{command} held.jsonl")
    assert "worse" not in succeeds(f"{command} rows.jsonl --save-path other")


MISHAPS = ("kill", "signal", "two signals", "full disk", "blow-up", "not a number")


def run_into_a_mishap(directory, command, seed):
    os.chdir(directory)
    os.environ["HOME"] = tempfile.tempdir = str(directory)
    draw, patch, mishap = random.Random(seed), pytest.MonkeyPatch(), MISHAPS[seed % len(MISHAPS)]
    places = [
        (AdamW, "_update", 150),
        (export, "save_file", 3),
        (os, "fsync", 40),
        (driver.Driver, "train", 6),
    ]
    owner, name, most = draw.choice(places)
    if mishap == "blow-up":
        command += " --lr 1e4"
    elif mishap == "not a number":
        calls, step = iter(range(draw.randint(0, 5))), AdamW.step

        def poisoning(self):
            metrics = step(self)
            self.parameters[0].data.mul_(1 if next(calls, None) is not None else math.nan)
            return metrics

        patch.setattr(AdamW, "step", poisoning)
    else:
        actions = {
            "kill": lambda: os.kill(os.getpid(), signal.SIGKILL),
            "signal": lambda: signal.raise_signal(draw.choice([signal.SIGINT, signal.SIGTERM])),
            "two signals": lambda: [signal.raise_signal(signal.SIGTERM) for _ in range(2)],
            "full disk": lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (2000, -1)),
        }
        at_call(patch, owner, name, draw.randint(1, most), actions[mishap])
    with suppress(KeyboardInterrupt):
        os._exit(areno(command).exit_code)


@pytest.mark.slow
def test_any_mix_of_mishaps_leaves_a_whole_finite_checkpoint_that_resumes(project):
    flags = "--lr-warmup-steps 0 --save-interval 2 --keep-checkpoints 1"
    command = f"{RUN} {flags} --resume --max-steps"
    succeeds(f"{command} 2")
    for seed in range(36):
        reached = steps_in("out")[-1]
        arguments = project, f"{command} {reached + 8}", seed
        (process := forked.CONTEXT.Process(target=run_into_a_mishap, args=arguments)).start()
        process.join(120)
        assert process.exitcode in (1, -signal.SIGKILL), (seed, process.exitcode)
        assert steps_in("out")[-1] >= reached
        for folder in ("out/final", *Path("out").glob("step_*")):
            assert all(
                t.isfinite().all() for t in load_file(f"{folder}/model.safetensors").values()
            )
    last = steps_in("out")[-1] + 1
    succeeds(f"{command} {last}")
    succeeds(f"{command} {last} --save-path unbroken")
    assert last > 30 and tensors("out") == tensors("unbroken")
    assert [line["step"] for line in lines("out/metrics.jsonl")] == [*range(1, last + 1)]
