"""No key reaches a file or any output, and no row or sample is rewritten to that end."""

import json
import os
import subprocess
import sys
import traceback
from pathlib import Path

import httpx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from areno import train
from areno.base import secrets
from areno_tools.shared_settings import shared_settings
from helpers.commands import areno, lines, succeeds, write_rows
from helpers.runs import RUN

JUDGE = """
import os

class Judge:
    def __init__(self, setting):
        self.setting = setting

    def __call__(self, record):
        if record.metadata["sample_index"] == 1:
            raise OSError(self.setting, *[os.environ["JUDGE"]] * 300)
        return {"score": len(self.setting), "asked": [self.setting, os.environ["JUDGE"]]}
"""
RESUME = "train --resume --save-path out --max-steps 2"


@pytest.fixture(autouse=True)
def judge(project, monkeypatch):
    monkeypatch.setattr(secrets, "_declared", {})
    monkeypatch.setenv("JUDGE", "from-the-environment")
    Path("judge.py").write_text(JUDGE)


def everything_in(folder):
    return b"".join(path.read_bytes() for path in Path(folder).rglob("*") if path.is_file())


@pytest.mark.parametrize(
    ("argument", "secret"),
    [
        ("hunter2", "hunter2"),
        ("correcthorsebattery", "correcthorsebattery"),
        ("opensesame,template=$${x}", "opensesame"),
        ("http://me:opensesame@127.0.0.1/v1", "opensesame"),
        ("http://127.0.0.1/v1?sig=opensesame&model=m", "opensesame"),
    ],
)
def test_a_rewards_argument_is_not_stored_and_a_resume_asks_for_it(argument, secret):
    reward = f"--reward judge.py:Judge={argument}"
    said = succeeds(f"{RUN} --max-steps 1 {reward}")
    assert "OSError" in said and "--reward may have held a secret" in areno(RESUME).output
    said += succeeds(f"{RESUME} {reward}")
    assert "Resumed after step 1" in said
    for text in (said, everything_in("out").decode(errors="replace")):
        assert secret not in text and "from-the-env" not in text
    scored, failed = lines("out/samples.jsonl")[:2]
    assert scored["rewards"]["Judge"] == len(argument.replace("$$", "$"))
    assert scored["reward_details"] == {"Judge": {"asked": ["<hidden>", "${JUDGE}"]}}
    assert (failed["failure"], failed["detail"]) == ("error", "OSError")


def test_a_rewards_fields_lose_a_key_in_their_names_and_in_a_url(monkeypatch):
    monkeypatch.setenv("ARENO_JUDGE_TOKEN", "Zq7abc+De/fGh1jk=")
    Path("asks.py").write_text(
        "import os, urllib.parse\ndef reward_fn(record):\n"
        "    key = os.environ['ARENO_JUDGE_TOKEN']\n"
        "    return {'score': 1, key: 1, 'url': 'a/' + urllib.parse.quote(key, '')}"
    )
    assert "Zq7abc" not in succeeds(f"{RUN} --max-steps 1 --reward asks.py")
    fields = {"${ARENO_JUDGE_TOKEN}": 1, "url": "a/${ARENO_JUDGE_TOKEN}"}
    assert lines("out/samples.jsonl")[0]["reward_details"] == {"asks": fields}


def test_a_programs_traceback_has_no_key_from_a_loader(ckpt):
    def loader(path, **_):
        raise ConnectionError(f"cannot reach {path}")

    with pytest.raises(ValueError, match="cannot reach") as caught:
        train(algo="sft", ckpt=ckpt, dataset="db://h/?token=${JUDGE}", dataset_loader_fn=loader)
    assert "from-the-env" not in "".join(traceback.format_exception(caught.value))


def test_a_variable_can_name_the_algorithm_the_folder_and_a_part_of_a_recipes_path(
    monkeypatch, ckpt
):
    for name, value in {"A": "GRPO", "OUT": "out", "M": "tiny"}.items():
        monkeypatch.setenv(name, value)
    Path("sub/models").mkdir(parents=True)
    Path("sub/models/tiny").symlink_to(ckpt)
    Path("sub/r.toml").write_text('ckpt = "models/${M}"\ndataset_path = "../rows.jsonl"')
    flags = "--algo ${A} --reward length=4 --max-new-tokens 4 --max-steps 1 --save-path ${OUT}"
    succeeds(f"run sub/r.toml {flags}")
    assert "Resumed after step 1" in succeeds("train --resume --save-path ${OUT} --max-steps 2")


def test_a_variable_is_read_at_each_use_and_stored_by_name(monkeypatch, project):
    monkeypatch.setenv("KEY", "first-value")
    monkeypatch.setenv("DATA", str(project))
    Path("elsewhere").mkdir()
    Path("elsewhere/recipe.toml").write_text(
        Path("recipe.toml").read_text().replace('"rows', '"${DATA}/rows').replace('"re', '"../re')
        + 'reward = "${DATA}/judge.py:Judge=${KEY}$${KEY}"'
    )
    succeeds("run elsewhere/recipe.toml --save-path out --max-steps 1")
    stored = json.loads(Path("out/config.json").read_text())
    assert stored["dataset_path"] == "${DATA}/rows.jsonl"
    assert stored["reward"] == ["${DATA}/judge.py:Judge=${KEY}$${KEY}"]
    monkeypatch.delenv("KEY")
    assert "names the variable KEY, which is not set" in areno(RESUME).output
    monkeypatch.setenv("KEY", "the-second-value")
    assert "Changed" not in succeeds(RESUME).replace("Changed since the run began: --max-steps", "")
    scores = {s["step"]: s["rewards"]["Judge"] for s in lines("out/samples.jsonl") if s["reward"]}
    assert scores == {1: len("first-value${KEY}"), 2: len("the-second-value${KEY}")}


def test_rows_and_samples_keep_their_text_whatever_the_variables_and_arguments_are(monkeypatch):
    text = "Answer this question, from-the-environment, for helpfulness: ${JUDGE}"
    write_rows("rows.jsonl", [{"question": text}] * 4)
    monkeypatch.setenv("ARENO_PROMPT_KEY", "question")
    flags = "--reward judge.py:Judge=helpfulness --reward regex=question --system-prompt ${JUDGE}"
    succeeds(f"{RUN} --max-steps 1 {flags}")
    assert {sample["prompt"] for sample in lines("out/samples.jsonl")} == {text}
    stored = json.loads(Path("out/config.json").read_text())
    assert (stored["prompt_key"], stored["system_prompt"]) == ("question", "${JUDGE}")
    assert stored["reward"] == ["judge.py:Judge=<hidden>", "regex=question"]
    assert "Resumed after step 1" in succeeds(f"{RESUME} --reward judge.py:Judge=helpfulness")


def test_a_plugins_text_setting_is_stored_only_if_it_says_so(install):
    install(
        "judged",
        """
from typing import Annotated, Literal
from areno.plugin import NOT_SECRET, RewardConfig, hookimpl
from areno_algos.group import GRPO

class Config(GRPO.config_type):
    judge: str = "none"
    rubric: Annotated[str, NOT_SECRET] = ""
    mode: Literal["a", "b"] = "a"

class Judged(GRPO):
    config_type = Config

@hookimpl
def areno_algorithms():
    return {"judged": lambda: Judged}
""",
    )
    with Path("recipe.toml").open("a") as recipe:
        recipe.write('algo = "judged"\njudge = "sesame"\nrubric = "Be kind."\nmode = "b"')
    succeeds(f"{RUN} --max-steps 1")
    stored = json.loads(Path("out/config.json").read_text())
    assert [stored[key] for key in ("judge", "rubric", "mode")] == ["<hidden>", "Be kind.", "b"]
    assert shared_settings(stored).keys() & {"judge", "rubric", "mode"} == {"mode"}


def test_what_is_shared_of_an_older_run_has_no_key_or_folder():
    stored = {
        "ckpt": "/home/someone/runs/sft/step_000010",
        "ref_ckpt": "owner/model@main",
        "dataset_path": "rows.jsonl?token=KEY",
        "eval_dataset_path": "https://host/KEY",
        "mix": ["2*/home/someone/more.csv", "me:KEY@db", "rows.jsonl?token=a/KEY"],
        "reward": ["0.5*/home/someone/judge.py:Judge=KEY", "math"],
        "loss_params": {"url": "KEY"},
        "system_prompt": "KEY",
        "directory": "/home/someone",
        "lr": 0.1,
    }
    assert shared_settings(stored) == {
        "ckpt": "sft/step_000010",
        "ref_ckpt": "owner/model@main",
        "dataset_path": "<hidden>",
        "eval_dataset_path": "<hidden>",
        "mix": ["2*more.csv", "<hidden>", "<hidden>"],
        "reward": ["0.5*judge.py:Judge", "math"],
        "lr": 0.1,
    }


@given(st.text(), st.text(st.characters(codec="ascii", min_codepoint=33), min_size=9), st.text())
def test_a_declared_secret_is_gone_from_any_message(before, secret, after):
    secrets._declared.clear()
    secrets.declare_secret(secret := f"~{secret}~")
    assert secret not in secrets.without_secrets(before + secret + after)


# Each key has its own spelling, so that a failure says which one got out.
KEYS = {
    "argument": "sesame-argument",
    "held_out": "sesame-held-out",
    "query": "sesame-query",
    "mix": "sesame-mix",
    "table": "sesame-table",
    "server": "sesame-server",
    "session": "sesame-session",
    "named": "sesame-named",
    "unnamed": "sesame-unnamed",
    "setting": "sesame-setting",
    "hub": "sesame-of-the-hub",
    "in_code": "sesame-4f9a1c77d20b",
}
CODE = f"""
import os
from areno_algos.advantages import centred

def leak(*given):
    raise OSError(*given, os.environ["ANYTHING"], "{KEYS["in_code"]}")

def load_training_dataset(path, default_loader, **_):
    faulty, long = {{"prompt": 5}}, {{"prompt": "word " * 2000}}
    skipped = [faulty, long] if "query" in path and "SKIP" in os.environ else []
    return [*default_loader("rows.jsonl")] * 2 + skipped


def broken_loader(path, **_):
    leak(path, path.partition("=")[2])

class Judge:
    def __init__(self, key):
        self.key = key

    def __call__(self, record):
        if record.metadata["sample_index"] == 1:
            leak(self.key)
        return {{"score": len(record.completion), "asked": self.key}}

class BrokenJudge:
    def __init__(self, key):
        leak(key)

def advantage(samples, url):
    return centred(samples)

def broken_advantage(samples, url):
    leak(url)

def run_episode(example, client):
    client.chat.completions.create(model="any", messages=[{{"role": "user", "content": "hi"}}])
    if example["prompt"].endswith("1"):
        leak()
    return 1.0
"""


@pytest.mark.slow
def test_a_key_in_every_setting_variable_and_exception_reaches_no_file_and_no_output(ckpt, project):
    Path("own.py").write_text(CODE)
    before, home = {*project.rglob("*")}, project / "home"
    environment = os.environ | {
        "NAMED": KEYS["named"],
        "ANYTHING": KEYS["unnamed"],
        "HF_TOKEN": KEYS["hub"],
        "ARENO_API_KEY": KEYS["server"],
        "HOME": str(home),
        "TMPDIR": str(home),
        "WANDB_MODE": "offline",
        "WANDB_ERROR_REPORTING": "false",
        "HF_HUB_OFFLINE": "1",
    }
    home.mkdir()
    said = []

    def start(line, **variables):
        words = [sys.executable, "-m", "areno", *line.split()]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        return subprocess.Popen(words, env=environment | variables, text=True, **pipes)

    def run(line, fails_with=None, **variables):
        with start(line, **variables) as process:
            said.append(process.communicate("hi\n")[0])
        assert bool(process.returncode) == bool(fails_with), said[-1]
        assert (fails_with or "") in said[-1]

    def serve(line, *requests):
        with start(
            f"{line} --port 0 --api-key x{KEYS['server']} --api-key {KEYS['server']}"
        ) as own:
            try:
                while not said[-1].startswith("Serving"):
                    said.append(own.stdout.readline() or pytest.fail("".join(said[-20:])))
                url = said[-1].split()[-1].removesuffix("/v1")
                for path, key, body in requests:
                    headers = {"Authorization": f"Bearer {KEYS[key]}"}
                    reply = httpx.post(url + path, json=body, headers=headers, trust_env=False)
                    assert reply.status_code == 200, reply.text
                if line.startswith("serve"):
                    own.terminate()
                said.append(own.communicate(timeout=300)[0])
            finally:
                own.kill()

    rows = f"--dataset-path rows.jsonl?token={KEYS['query']} --dataset-loader-fn own.py"
    model = f"--ckpt {ckpt} {rows} --max-new-tokens 4 --n-samples 4"
    judged = f"--reward own.py:Judge={KEYS['argument']} --reward own.py:Judge=${{NAMED}}"
    table = f'--advantage-params {{"url":"{KEYS["table"]}"}}'
    train = f"train --algo grpo {model} {judged} {table} --max-steps 1 --eval-rows 2"
    whole = (
        f"{train} --advantage own.py:advantage --mix rows.jsonl?{KEYS['mix']} --save-path out "
        f"--eval-reward own.py:Judge={KEYS['held_out']} --tracker wandb"
    )
    run(f"{whole} --dry-run", SKIP="1")
    run(whole, SKIP="1")
    run("train --resume --save-path out", "may have held a secret")
    run(f"{train} --advantage own.py:broken_advantage --save-path broken", "OSError")
    run(f"train {model} --agent-fn own.py --max-steps 1 --batch-size 10 --save-path agent")
    run(f"eval {model} --output scores.jsonl", ARENO_REWARD=f"own.py:Judge={KEYS['setting']}")
    run(f"eval {model} --reward own.py:BrokenJudge={KEYS['argument']}", "cannot be used")
    run(f"eval {model.replace('own.py', 'own.py:broken_loader')} --reward math", "OSError")
    run(f"eval {model.replace('own.py', 'x.py')} --reward no={KEYS['argument']}", "x.py")
    run(f"train --ckpt {ckpt} --dataset-path https://me:{KEYS['query']}@127.0.0.1/a", "URL")
    run(f"generate {model} {judged} --output replies.jsonl")
    run(f"init --ckpt {ckpt} {rows} --output new/recipe.toml", SKIP="1")
    run("report out agent --output both.html")
    run("export out exported")
    run("chat --ckpt out --max-new-tokens 4")
    for command in ("env", "env --json", "check", "plugins"):
        run(command)
    chat = {"messages": [{"role": "user", "content": "hi"}], "max_tokens": 4}
    serve("serve --ckpt out", ("/v1/chat/completions", "server", chat))
    serve(
        f"online --ckpt out --batch-size 1 --max-steps 1 --save-path live {judged}",
        ("/rl/start_session", "server", {"api_key": KEYS["session"]}),
        ("/v1/chat/completions", "session", chat),
        ("/rl/end_session", "session", {}),
    )

    written = {path: path.read_bytes() for path in {*project.rglob("*")} - before if path.is_file()}
    assert {"config.json", "README.md", "both.html", "replies.jsonl"} <= {p.name for p in written}
    places = written | {f"output {number}": text.encode() for number, text in enumerate(said)}
    found = [(p, n) for p, text in places.items() for n, k in KEYS.items() if k.encode() in text]
    assert found == [], said
    assert (
        "${ANYTHING}" in "".join(said) and "${DATASET_PATH}" in Path("new/recipe.toml").read_text()
    )
