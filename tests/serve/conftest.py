"""These fixtures start a server in this process, script its replies, and train an agent."""

import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from areno.trainer import driver
from helpers.commands import succeeds
from helpers.episodes import HEAD
from helpers.online import ADMIN, Server
from helpers.servers import TOKENIZER, script, serving


@pytest.fixture
def train_agent(project, byte_ckpt):
    def train_agent(agent, flags="", how=succeeds):
        Path("agent.py").write_text(HEAD + agent)
        usual = (
            "--batch-size 1 --n-samples 2 --max-steps 1 --max-new-tokens 6 --lr 1e-2 --no-shuffle"
        )
        return how(
            f"train --ckpt {byte_ckpt} --dataset-path rows.jsonl --save-path out "
            f"--agent-fn agent.py {usual} {flags}"
        )

    return train_agent


@pytest.fixture
def trained(monkeypatch):
    rows, train = [], driver.Driver.train
    monkeypatch.setattr(driver.Driver, "train", lambda *a: rows.extend(a[2]) or train(*a))
    return rows


@pytest.fixture(scope="module")
def client(byte_ckpt):
    with serving(byte_ckpt) as client:
        yield client


@pytest.fixture
def say(monkeypatch):
    """Sets the next replies' texts, and gives the list that their prompts will be put in."""
    replies, prompts = [], []

    def reply_to(prompt):
        prompts.append(TOKENIZER.decode(prompt))
        return [*TOKENIZER.encode(replies.pop(0) if len(replies) > 1 else replies[0]), 0]

    script(monkeypatch, reply_to)
    return lambda *texts: replies.extend(texts) or prompts


@pytest.fixture
def online(project, byte_ckpt):
    @contextmanager
    def online(flags):
        usual = f"--ckpt {byte_ckpt} --port 0 --api-key {ADMIN} --save-path out --max-new-tokens 4"
        command = [
            sys.executable,
            "-m",
            "areno",
            "online",
            *f"{usual} --lr 1e-3 --resume {flags}".split(),
        ]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
            try:
                yield (server := Server(process))
                process.kill()
                server.waited_for()
            finally:
                process.kill()

    return online
