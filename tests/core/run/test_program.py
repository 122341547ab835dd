"""`areno.train` works in a program and in a real Jupyter kernel."""

import re
import threading
import time
from pathlib import Path

import datasets
import pytest
import torch
import transformers
from jupyter_client.manager import start_new_kernel

import areno
from areno.api import ArenoError
from helpers import tiny
from helpers.commands import lines, succeeds


@pytest.mark.spawns
def test_areno_train_saves_the_same_weights_as_the_command(project, ckpt):
    succeeds("run recipe.toml --max-steps 3 --reward 0.5*length=2 --eval-dataset-path rows.jsonl")
    rows = lines("rows.jsonl")
    result = areno.train(
        ckpt=ckpt,
        dataset=rows,
        eval_dataset=datasets.Dataset.from_list(rows),
        rewards=[lambda r: sum(map(str.isdigit, r.final_answer)) / 4, (0.5, "length=2")],
        max_steps=3,
        max_new_tokens=4,
        lr=1e-2,
        lr_decay_steps=1000,
    )
    name = "model.safetensors"
    assert (result.checkpoint / name).read_bytes() == Path("out/best", name).read_bytes()
    assert result.metrics == lines(result.path / "metrics.jsonl")


def test_a_function_can_stand_in_for_a_recipes_file(project):
    result = areno.train("recipe.toml", max_steps=1, loss=lambda batch: 0 * batch.logprobs + 7)
    assert result.metrics[0]["train/loss"] == pytest.approx(7)


@pytest.mark.parametrize(
    ("datasets", "prompts"),
    [
        ({"eval_dataset": [{"prompt": "given"}]}, {"train": "loaded", "eval": "given"}),
        (
            {"dataset": [{"prompt": "given"}], "eval_dataset": "rows.jsonl"},
            {"train": "given", "eval": "loaded"},
        ),
    ],
)
def test_a_loader_reads_the_path_and_leaves_rows_as_they_are(project, datasets, prompts):
    def loader(path, **_):
        return [{"prompt": "loaded"}]

    areno.train(
        "recipe.toml", max_steps=1, dataset_loader_fn=loader, reward_in_process=True, **datasets
    )
    assert {line["split"]: line["prompt"] for line in lines("out/samples.jsonl")} == prompts


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"max_stpes": 1}, "Unknown key 'max_stpes'. Did you mean 'max_steps'?"),
        ({"dataset": ["text"]}, "row 1: a row must be a dict"),
        ({"dataset": {"prompt": ["a"]}}, "Give a list of dicts"),
        ({"dataset": [{"prompt": "q"}], "dataset_loader_fn": "a.py"}, "only rows were given"),
        ({"dataset": [], "dataset_path": "a"}, "given twice"),
        ({"rewards": lambda record, lock=threading.Lock(): 0}, "reward_in_process=True"),  # noqa: B008
    ],
)
def test_bad_arguments_are_explained_before_any_weights_load(project, no_weights, options, words):
    with pytest.raises(ArenoError, match=re.escape(words)):
        areno.train("recipe.toml", **options)


SETUP = """
import areno, asyncio, gc, torch
scale = 4
def digits(record): return sum(map(str.isdigit, record.final_answer)) / scale
async def short(completions, **_):
    await asyncio.sleep(0)
    return [-len(text) / 100 for text in completions]
def held():
    tensors = (t for t in gc.get_objects() if type(t) in (torch.Tensor, torch.nn.Parameter))
    return sum(t.numel() for t in tensors if not t.is_meta)
options = dict(ckpt="wide", dataset=[{"prompt": f"q{n}"} for n in range(8)], max_new_tokens=4,
               rewards=[digits, short], save_path="out", resume=True)
"""


def test_a_notebook_interrupts_frees_the_model_and_goes_on(project, ckpt, monkeypatch):
    config = transformers.AutoConfig.from_pretrained(ckpt, intermediate_size=8192)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    model.save_pretrained("wide")
    tiny.tokenizer().save_pretrained("wide")
    monkeypatch.setenv("IPYTHONDIR", str(project / "ipython"))
    manager, client = start_new_kernel()

    def value(code, expression):
        content = client.execute(code, user_expressions={"v": expression}, reply=True, timeout=120)[
            "content"
        ]
        assert content["status"] == "ok", content
        return int(content["user_expressions"]["v"]["data"]["text/plain"])

    try:
        value(SETUP, "0")
        client.execute("areno.train(max_steps=10**6, **options)", stop_on_error=False)
        deadline, log = time.monotonic() + 120, Path("out/metrics.jsonl")
        while not (log.exists() and log.read_text().count("\n") >= 2):
            assert time.monotonic() < deadline
            time.sleep(0.01)
        manager.interrupt_kernel()
        assert client.get_shell_msg(timeout=60)["content"]["ename"] == "KeyboardInterrupt"
        assert value("", "held()") < model.num_parameters() / 20
        steps = int(Path("out/final").readlink().name[5:]) + 2
        again = f"result = areno.train(max_steps={steps}, reward_in_process=True, **options)"
        assert value(again, "len(result.metrics)") == steps
        assert value("", "held()") < model.num_parameters() / 20
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
