"""No process imports from the working folder by accident, and code that the user names works."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from helpers.commands import lines, succeeds, write_rows

pytestmark = pytest.mark.spawns
ARENO = Path(sys.executable).with_name("areno")
# Python's start, loky, the resource trackers and libraries' optional imports ask for these.
STRAYS = ("argparse", "random", "signal", "traceback", "typing", "sklearn", "dill", "opt_einsum")
RUNS_A_SCRIPT = """
import subprocess, sys
def score():
    return float(subprocess.check_output([sys.executable, "../tool/script.py"]))
"""
EVAL = "eval --ckpt . --dataset-path rows.jsonl --max-new-tokens 2"


@pytest.fixture
def downloaded(project, ckpt, monkeypatch):
    """Works in a model's folder, in which each stray module notes that it ran."""
    folder = shutil.copytree(ckpt, project / "downloaded")
    for name in (*STRAYS, "winreg", "msvcrt", "flash_attn", "triton_kernels", "optree", "pynvml"):
        (folder / f"{name}.py").write_text(f"open('{project}/ran', 'a').write('{name} ')")
    write_rows(folder / "rows.jsonl", [{"prompt": "q", "response": "a"}] * 2)
    (folder / "helper.py").write_text(RUNS_A_SCRIPT)
    Path("tool").mkdir()
    Path("tool/script.py").write_text("import beside")
    Path("tool/beside.py").write_text("print(0.25)")
    monkeypatch.chdir(folder)
    monkeypatch.delenv("PYTHONSAFEPATH", raising=False)
    yield folder
    assert not (project / "ran").exists(), (project / "ran").read_text()


def output_of(*command):
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.parametrize(
    ("start", "reward"), [([ARENO], "mine.py"), ([sys.executable, "-m", "areno"], "mine:reward_fn")]
)
def test_a_reward_worker_imports_only_what_the_reward_does(downloaded, start, reward):
    Path("mine.py").write_text("def reward_fn(r):\n    import helper\n    return helper.score()")
    flags = f"{EVAL} --reward-workers 1 --reward {reward}"
    assert "Mean reward 0.250" in output_of(*start, *flags.split())


def test_an_agents_host_imports_only_what_the_agent_does(downloaded):
    Path("agent.py").write_text(
        "import helper\n"
        "def run_episode(example, client):\n"
        "    messages = [{'role': 'user', 'content': 'q'}]\n"
        "    client.chat.completions.create(model='any', messages=messages)\n"
        "    return helper.score()"
    )
    assert "Mean reward 0.250" in output_of(ARENO, *f"{EVAL} --agent-fn agent.py".split())


def test_ranks_import_what_a_script_and_a_named_file_do(downloaded, project):
    Path("loss.py").write_text(
        "import helper\ndef loss_fn(batch):\n    return -batch.logprobs, {'score': helper.score()}"
    )
    Path("../mine.py").write_text("def reward(record): return len(set(record.completion))")
    Path("../main.py").write_text(
        "import areno, mine\n"
        "areno.train(ckpt='.', dataset_path='rows.jsonl', algo='grpo', reward=mine.reward,\n"
        "    loss='loss.py', world_size=2, max_steps=1, max_new_tokens=8, reward_workers=1,\n"
        "    save_path='../out')"
    )
    output_of(sys.executable, "../main.py")
    assert lines("../out/metrics.jsonl")[-1]["train/score"] == pytest.approx(0.25)


def test_a_named_files_neighbour_can_be_unpickled_and_spawned(downloaded):
    Path("tasks.py").write_text("def half(number): return number / 2")
    Path("mine.py").write_text(
        "import pickle\n"
        "from concurrent.futures import ProcessPoolExecutor\n"
        "from multiprocessing import get_context\n"
        "def reward_fn(record):\n"
        "    with ProcessPoolExecutor(1, get_context('spawn')) as pool:\n"
        "        return pool.submit(pickle.loads(b'ctasks\\nhalf\\n.'), 1).result()"
    )
    for name in ("winreg", "msvcrt"):  # the user's own process searches its whole path, as usual
        Path(f"{name}.py").unlink()
    flags = f"{EVAL} --reward-workers 1 --reward mine.py"
    assert "Mean reward 0.500" in output_of(ARENO, *flags.split())


def test_a_users_own_safe_path_reaches_the_rewards_children(project, ckpt, monkeypatch):
    monkeypatch.setenv("PYTHONSAFEPATH", "1")
    Path("reward.py").write_text(
        "import os\ndef reward_fn(r): return int(os.environ['PYTHONSAFEPATH'])"
    )
    assert "Mean reward 1.000" in succeeds(f"{EVAL} --ckpt {ckpt} --reward reward.py")
    assert os.environ["PYTHONSAFEPATH"] == "1"
