"""A run outlives its terminal, any text and any limit. It leaves no process behind."""

import base64
import json
import os
import pty
import random
import re
import resource
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from areno.chat.chat import Chat
from helpers import tiny
from helpers.commands import areno, lines, succeeds, write_rows
from helpers.marks import slow
from helpers.runs import RUN
from helpers.servers import client_for

ARENO = [sys.executable, "-m", "areno"]


def wait_for(path, process):
    while not Path(path).exists():
        assert process.poll() is None, process.communicate()
        time.sleep(0.05)


def send(process, number):
    assert psutil.Process(process.pid).ppid() == os.getpid()
    process.send_signal(number)


def everything_in(folder):
    return b"".join(path.read_bytes() for path in Path(folder).rglob("*") if path.is_file())


@pytest.mark.parametrize(
    ("hang", "flags", "words"),
    [
        ("time.sleep(600)", "", "Saved step 3"),
        # This holds the interpreter's lock, so that no handler and no thread can run.
        ("sum(range(10**15))", "", "step_000002 is kept"),
        slow("time.sleep(600)", "--world-size 2", "step_000002 is kept"),
    ],
)
def test_a_second_signal_stops_a_loss_that_hangs(project, hang, flags, words):
    Path("loss.py").write_text(
        "import os, time\ndef loss_fn(batch):\n"
        "    if os.path.exists('out/step_000002') and os.path.getsize('calls'):\n"
        f"        open('hanging', 'w'); {hang}\n"
        "    open('calls', 'w').write('x' * os.path.exists('out/step_000002'))\n"
        "    return -batch.logprobs * batch.advantages"
    )
    flags = f"{RUN} --loss loss.py --updates-per-rollout 2 --save-interval 2 {flags}"
    with subprocess.Popen(
        [*ARENO, *flags.split()], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as run:
        wait_for("hanging", run)
        family = psutil.Process(run.pid).children(recursive=True)
        time.sleep(0.2)
        send(run, signal.SIGINT)
        time.sleep(1)
        assert run.poll() is None
        send(run, signal.SIGTERM)
        assert words in run.communicate(timeout=60)[0] and run.returncode
    psutil.wait_procs(family, timeout=20)
    assert not [p for p in family if p.is_running() and p.status() != psutil.STATUS_ZOMBIE]


WAITING_REWARD = """
import os, time
def reward_fn(row, texts):
    print("scoring")
    while os.path.exists("out/metrics.jsonl") and not os.path.exists("go on"):
        time.sleep(0.05)
    return [*map(len, texts)]
"""


@pytest.mark.parametrize("output", ["pipe", "terminal", slow("none")])
def test_a_run_goes_on_once_its_output_has_closed(project, output):
    Path("reward.py").write_text(WAITING_REWARD)
    command = [*ARENO, "run", "recipe.toml", "--max-steps", "3"]
    ours, theirs = pty.openpty() if output == "terminal" else os.pipe()
    prepare = {"terminal": lambda: os.login_tty(theirs), "none": lambda: os.close(1)}.get(output)
    with subprocess.Popen(command, stdout=theirs, stderr=theirs, preexec_fn=prepare) as run:
        os.close(theirs)
        os.set_blocking(ours, False)
        while not Path("out/metrics.jsonl").exists():
            assert run.poll() is None
            time.sleep(0.05)
            subprocess.run(["cat"], stdin=ours, capture_output=True)  # or the terminal fills up
        os.close(ours)
        Path("go on").touch()
    assert run.returncode == 0 and Path("out/final").readlink().name == "step_000003"
    assert json.loads(Path("out/config.json").read_text())
    assert {line["rollout/reward_failures"] for line in lines("out/metrics.jsonl")} == {0}


@pytest.mark.parametrize("module", ["pluggy", "click", "pydantic"])
def test_an_early_ctrl_c_prints_no_traceback(project, module):
    Path("sitecustomize.py").write_text(
        "import signal, sys\nsys.addaudithook(lambda event, about: event == 'import' "
        f"and about[0] == {module!r} and signal.raise_signal(signal.SIGINT))"
    )
    variables = os.environ | {"PYTHONPATH": str(project)}
    result = subprocess.run(
        [*ARENO, "run", "recipe.toml"], env=variables, capture_output=True, text=True
    )
    assert (result.returncode, result.stderr.strip()) == (1, "Aborted!")


@pytest.mark.parametrize("limit", [resource.RLIMIT_AS, slow(resource.RLIMIT_DATA)])
def test_a_run_and_a_server_fit_a_limit_on_their_address_space(project, ckpt, limit):
    def prepare():
        resource.setrlimit(limit, (6_000_000 << 10, 6_000_000 << 10))

    subprocess.run([*ARENO, *RUN.split(), "--max-steps", "2"], preexec_fn=prepare, check=True)
    command = [*ARENO, "serve", "--model-path", ckpt, "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, preexec_fn=prepare) as server:
        try:
            client = client_for(server.stdout.readline().split()[-1])
            assert client.completions.create(model="m", prompt="x", max_tokens=1).choices
        finally:
            server.kill()


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags", ["--algo sft --lora-rank 8", "--reward length.py --max-new-tokens 32"]
)
def test_a_dry_run_predicts_the_real_peak(project, smollm, flags):
    write_rows(
        "rows.jsonl",
        [{"prompt": f"Tell me of {n} things. " * 12, "answer": "Well. " * 90} for n in range(8)],
    )
    command = [
        *ARENO,
        *f"train --ckpt {smollm} --dataset-path rows.jsonl {flags}".split(),
        "--max-steps=2",
    ]
    Path("length.py").write_text("def reward_fn(record): return len(record.completion)")
    predicted = re.search(
        r"Peak: about ([\d.]+) GB", subprocess.check_output([*command, "--dry-run"], text=True)
    )
    # A child starts with its parent's peak, so a small process stands between.
    measure = "import os, sys; print(os.wait4(os.spawnv(1, sys.argv[1], sys.argv[1:]), 0)[2][2])"
    peak = int(subprocess.check_output([sys.executable, "-c", measure, *command]).split()[-1])
    assert float(predicted[1]) == pytest.approx(peak * 1024 / 1e9, rel=0.2)


def test_any_text_in_a_row_a_reward_or_an_error_is_only_text(project):
    Path("reward.py").write_text(
        "def reward_fn(record):\n"
        "    if record.metadata['sample_index'] == 1:\n"
        "        raise ValueError('\\ud83d \\x1b[2J' * 10**6)\n"
        "    return {'score': len(record.completion), 'why': '\\ud83d \\0'}"
    )
    output = succeeds(f"{RUN} --max-steps 1")
    assert "\x1b" not in output and len(output) < 10_000
    assert lines("out/samples.jsonl")[0]["reward_details"] == {"reward": {"why": "\ud83d \0"}}
    write_rows("rows.jsonl", [{"prompt": [{"role": "\x1b]0;owned\x07"}]}])
    result = areno(f"{RUN} --save-path other")
    assert result.exit_code == 1 and "owned" in result.output and "\x1b" not in result.output


def test_a_huge_row_is_skipped_without_tokenising_it(project, ckpt, monkeypatch):
    rows = [{"prompt": "q", "response": "a"}, {"prompt": "q", "response": "a " * 7_500_000}]
    write_rows("rows.jsonl", [*rows, {"text": rows[1]["response"]}])
    kind, sizes = type(tiny.tokenizer()), []
    encode = kind.encode
    monkeypatch.setattr(kind, "encode", lambda s, t, **k: sizes.append(len(t)) or encode(s, t, **k))
    flags = "--dataset-path rows.jsonl --max-steps 1 --chunk-tokens 0"
    output = succeeds(f"train --algo sft --ckpt {ckpt} {flags}")
    assert "Skipped 2 rows" in output and max(sizes) < 10_000
    assert len(Chat(tiny.tokenizer()).encode_prompt("a" * (1 << 20) + "a")) > 1 << 20


def test_a_context_limit_over_the_models_is_named(project):
    assert "over the model's 256" in succeeds(f"{RUN} --max-context-len 999 --dry-run")


def test_a_large_value_is_stored_once(project):
    picture = b"\x89PNG" + random.Random(0).randbytes(1_900_000)
    url = f"data:image/png;base64,{base64.b64encode(picture).decode()}"
    Path("reward.py").write_text(
        f"def reward_fn(r): return {{'score': 1, 'seen': [{{'url': {url!r}}}]}}"
    )
    succeeds(f"{RUN} --max-steps 2")
    (stored,) = Path("out/values").iterdir()
    assert stored.read_bytes() == picture
    seen = {
        line["reward_details"]["reward"]["seen"][0]["url"] for line in lines("out/samples.jsonl")
    }
    assert seen == {f"values/{stored.name}"}
    assert all(
        Path("out", name).stat().st_size < 100_000 for name in ("samples.jsonl", "report.html")
    )


@pytest.mark.spawns
def test_a_rewards_background_jobs_end_with_the_run(project):
    Path("reward.py").write_text(
        "import os\ndef reward_fn(row, texts):\n"
        "    os.system('sleep 600 & echo $! >> pids; setsid sleep 600 & echo $! >> pids')\n"
        "    return [*map(len, texts)]"
    )
    succeeds("run recipe.toml --max-steps 1 --batch-size 1")
    pids = [*map(int, Path("pids").read_text().split())]
    jobs = [process for process in psutil.process_iter() if process.pid in pids]
    alive = psutil.wait_procs(jobs, timeout=2)[1]
    assert len(pids) == 4 and not [job for job in alive if job.status() != psutil.STATUS_ZOMBIE]
