"""Real clients complete a tool loop: with the server, as an agent in training, and online.

The server and the clients run in a network namespace that has only loopback.
"""

import json
import os
import re
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from helpers import real_clients, scripted_areno
from helpers.commands import lines, write_rows
from helpers.real_clients import CLIENTS, is_installed

pytestmark = pytest.mark.slow

KEY = "the-servers-key"
FIVE = ("agents", "langchain-chat", "litellm-openai", "codex", "claude")
DROP_REASONING = ("langchain-chat", "langchain-responses")
AGENT = """
import random
from helpers.real_clients import tool_loop
def run_episode(example, client):
    tool_loop(example["client"], client.base_url, client.api_key)
    return random.random()
"""


def require(*names):
    if missing := sorted({CLIENTS[name][0] for name in names if not is_installed(name)}):
        pytest.skip(f"needs {', '.join(missing)}: see `make dev`")


@pytest.fixture(scope="module")
def python(root):
    """Gives the command that runs Python in the namespace."""
    if not all(map(shutil.which, ("unshare", "nsenter", "ip"))):
        pytest.skip("needs unshare, nsenter and ip: see `make toolchains`")
    holds = ["unshare", "--map-root-user", "--net", "sh", "-c", "ip link set lo up && echo && cat"]
    with subprocess.Popen(holds, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        if not holder.stdout.readline():
            pytest.skip("this system does not let a user make a network namespace")
        enter = ["nsenter", f"--target={holder.pid}", "--user", "--net", "--preserve-credentials"]
        yield [*enter, "env", f"PYTHONPATH={root / 'tests'}", sys.executable]


@pytest.fixture(scope="module")
def areno(python, tmp_path_factory, smollm):
    ckpt = scripted_areno.save_model(tmp_path_factory.mktemp("model"), smollm)
    return lambda line: [*python, "-m", "helpers.scripted_areno", *line.split(), "--ckpt", ckpt]


@contextmanager
def listening(command, **variables):
    options = {"stdout": subprocess.PIPE, "text": True, "env": os.environ | variables}
    with subprocess.Popen([*command, "--port", "0", "--api-key", KEY], **options) as process:
        try:
            url = next(line for line in process.stdout if line.startswith("Serving")).split()[-1]
            yield process, url
        finally:
            process.terminate()


@pytest.fixture(scope="module")
def url(areno):
    with listening(areno("serve")) as (_, url):
        yield url


def run(python, function, **arguments):
    command = [*python, "-m", real_clients.__name__, function.__name__, json.dumps(arguments)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def assert_trained_exactly(folder, names):
    """Only the model's replies are trained. An episode forks only if its client drops reasoning."""
    (metrics,) = lines(folder / "metrics.jsonl")
    assert metrics["train/logprob_gap_max"] == 0
    found = []
    for sample in lines(folder / "samples.jsonl"):
        pieces = [piece for context in sample["contexts"] for piece in context]
        found.append(name := re.search(r"Follow the plan ([\w-]+)", pieces[0][0])[1])
        assert len(sample["contexts"]) == 1 + (name in DROP_REASONING), name
        trained = "".join(text for text, is_trained in pieces if is_trained)
        assert trained.count("<tool_call>") == len(CLIENTS[name][1])
        assert "I found" in trained and "The word is" not in trained
    assert sorted(found) == sorted(names)


@pytest.mark.parametrize("name", CLIENTS)
def test_a_client_completes_a_tool_loop_with_the_server(python, url, name):
    require(name)
    run(python, real_clients.tool_loop, name=name, url=url, key=KEY)


@pytest.mark.parametrize("name", ["codex", "langchain-chat", "langchain-responses"])
def test_a_client_that_waits_2_s_for_an_event_outlasts_a_stall_of_6(python, areno, name):
    require(name)
    impatient = {
        "codex_settings": "stream_idle_timeout_ms = 2000\nstream_max_retries = 0",
        "LANGCHAIN_OPENAI_STREAM_CHUNK_TIMEOUT_S": "2",
    }
    with listening(areno("serve"), STALL_S="6") as (_, url):
        run(python, real_clients.tool_loop, name=name, url=url, key=KEY, **impatient)


def test_the_clients_train_as_agents(areno, tmp_path, monkeypatch):
    require(*FIVE)
    monkeypatch.chdir(tmp_path)
    Path("agent.py").write_text(AGENT)
    write_rows("rows.jsonl", [{"client": name} for name in FIVE])
    data = "--agent-fn agent.py --dataset-path rows.jsonl --save-path out"
    sizes = "--batch-size 5 --n-samples 2 --max-steps 1 --max-episodes 2 --max-new-tokens 200"
    subprocess.run(areno(f"train {data} {sizes} --lr 1e-3"), check=True)
    assert_trained_exactly(tmp_path / "out", 2 * FIVE)


def test_the_clients_train_online(python, areno, tmp_path):
    names = [name for name in CLIENTS if not name.endswith(("tool-search", "sub-agent"))]
    require(*names)
    sizes = f"--batch-size {len(names)} --max-steps 1 --max-new-tokens 200 --lr 1e-3"
    with listening(areno(f"online --save-path {tmp_path / 'out'} {sizes}")) as (process, url):
        for name in names:
            run(python, real_clients.online_episode, name=name, url=url, key=KEY)
        output, _ = process.communicate(timeout=600)
        assert process.returncode == 0, output
    assert_trained_exactly(tmp_path / "out", names)
