"""This module lists the public commands, settings, routes, keys and files."""

import contextlib
import io
import json
import tempfile
from pathlib import Path
from typing import Literal, get_args, get_origin
from unittest.mock import MagicMock

import click

import areno
from areno.api import TrainSequence
from areno.cli.main import main
from areno.plugins.registry import KINDS, installed
from areno.run.recipe import config_types
from areno.settings.run import EvalConfig, RewardConfig
from areno_serve.http.app import Api
from areno_serve.http.chat import ChatBody
from areno_serve.http.completions import CompletionBody
from areno_serve.http.messages import MessagesBody
from areno_serve.http.metrics import Metrics
from areno_serve.http.responses import ResponseBody
from areno_serve.online import sessions
from helpers.commands import lines, succeeds

FIXTURE = Path(__file__).parents[1] / "fixtures/format_1"
RL_BODIES = {
    "start_session": sessions.StartBody,
    "set_reward": sessions.RewardBody,
    "end_session": sessions.EndBody,
}
INTERNAL_KINDS = {"export_formats", "kernels", "proxies"}


def registered():
    for kind in KINDS.keys() - INTERNAL_KINDS:
        yield f"hook areno_{kind}"
        yield from (f"hook areno_{kind} has {name}" for name in installed().names(kind))


def commands(command=main, path="command areno"):
    yield path
    command.get_params(click.Context(command))  # a command may make its flags on first use
    for each in command.params:
        yield from (f"{path} {flag}" for flag in (*each.opts, *each.secondary_opts))
        choices = getattr(each.type, "choices", ())
        yield from (f"{path} {each.opts[0]} takes {choice}" for choice in choices)
        if type(each.default) in (int, float, str):
            yield f"{path} {each.opts[0]} = {each.default}"
    if isinstance(command, click.Group):
        context = click.Context(command)
        for name in command.list_commands(context):
            yield from commands(command.get_command(context, name), f"{path} {name}")


def settings():
    """Those of an algorithm, or of `eval`, only where they differ from the usual ones."""

    def facts(kind):
        for key, field in kind.model_fields.items():
            if type(field.default) in (bool, int, float, str):
                yield f"{key} = {field.default}"
            if get_origin(field.annotation) is Literal:
                yield from (f"{key} takes {choice}" for choice in get_args(field.annotation))

    usual = set(facts(RewardConfig))
    yield from (f"setting {fact}" for fact in usual)
    for name, kind in (config_types() | {"eval": EvalConfig}).items():
        yield from (f"setting of {name}: {fact}" for fact in set(facts(kind)) - usual)


def routes():
    application = Api(MagicMock(), MagicMock(), 1).application(also_without_v1=True)
    object.__new__(sessions.Sessions).add_routes(application)
    router = application.router
    yield from (f"route {route.method} {route.resource.canonical}" for route in router.routes())
    for path, body in RL_BODIES.items():
        yield from (f"route POST /rl/{path} {key}" for key in body.model_fields)
    bodies = {"chat/completions": ChatBody, "completions": CompletionBody}
    for path, body in (bodies | {"responses": ResponseBody, "messages": MessagesBody}).items():
        yield from (f"route POST /v1/{path} {key}" for key in body.model_fields)
    names = (family.name for family in Metrics(MagicMock()).registry.collect())
    yield from (f"route GET /metrics {name}" for name in names if name.startswith("areno"))


def keys():
    found = {"areno env --json": json.loads(succeeds("env --json"))}
    found["areno plugins --json"] = json.loads(succeeds("plugins --json"))[0]
    inputs = f"--ckpt {FIXTURE}/base --dataset-path {FIXTURE}/rows.jsonl --reward length=9"
    said = succeeds(f"eval {inputs} --max-new-tokens 2 --reward-in-process --json")
    found["areno eval --json"] = json.loads(said[said.index("{") :])

    def loss_fn(data_pack, logprobs):
        found["data_pack"] = data_pack
        return logprobs.mean()

    each = {name: [0, 0] for name in ("ref_logprobs", "values", "returns")}
    with areno.Trainer(1, FIXTURE / "base") as trainer:
        trainer.rollout_token_batch([[3]])
        found["Trainer.train"] = trainer.train([TrainSequence(tokens=[3, 4], **each)], loss_fn)
    return (f"key of {name}: {key}" for name, table in found.items() for key in table)


def run_episode(example, client):
    client.chat.completions.create(model="any", messages=[{"role": "user", "content": "q"}])
    return 1


def run_files():
    metadata = {}

    def reward(record):
        metadata.update(record.metadata)
        return None if record.metadata["sample_index"] == 2 else sum(record.tokens)

    sampling = {"max_new_tokens": 2, "n_samples": 3}
    rewarded = sampling | {"rewards": reward, "reward_in_process": True}
    row = {"prompt": "q", "response": "a", "chosen": "a", "rejected": "b"}
    for algo, own in {
        "ppo": rewarded | {"critic_warmup_steps": 0, "max_staleness": 1},
        "grpo": sampling | {"agent_fn": run_episode, "agent_in_process": True},
        "distill": sampling | {"teacher_ckpt": FIXTURE / "base"},
        "sft": {"lora_rank": 2},
        "dpo": {},
    }.items():
        with tempfile.TemporaryDirectory() as scratch, contextlib.redirect_stdout(io.StringIO()):
            common = {"ckpt": FIXTURE / "base", "dataset": [row] * 3, "eval_rows": 1}
            run = areno.train(algo=algo, max_steps=1, save_path=scratch, **common, **own).path
            for path in (*run.glob("[!.]*"), *run.glob("step_000001/*")):
                yield f"file {path.relative_to(run)}"
            for path in (run / "config.json", run / "step_000001/areno.json"):
                keys = json.loads(path.read_text()).keys() & {"format_version"}
                yield from (f"file {path.relative_to(run)} {key}" for key in keys)
            for path in run.glob("*.jsonl"):
                names = (key for line in lines(path) for key in line if "/reward/" not in key)
                yield from (f"file {path.name} {name}" for name in names)
    yield from (f"key of RewardRecord.metadata: {key}" for key in metadata)


def everything():
    return {*registered(), *commands(), *settings(), *routes(), *keys(), *run_files()}
