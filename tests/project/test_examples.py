"""The examples' recipes run, the notebook runs, and the example plugin stays short."""

import json
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from jupyter_client.manager import start_new_kernel

from areno.data.locate import open_rows
from areno.run.recipe import choose_algorithm
from helpers.commands import lines, succeeds, write_rows
from helpers.marks import slow
from helpers.servers import server_process


def test_the_example_plugin_is_short(root):
    files = (root / "examples/plugin/src").rglob("*.py")
    assert sum(len(path.read_text().splitlines()) for path in files) < 150


EXAMPLES = Path(__file__).parents[2] / "examples"
RECIPES = sorted(
    str(path.relative_to(EXAMPLES))
    for path in EXAMPLES.rglob("*.toml")
    if path.name != "pyproject.toml"
)
# The online and judge examples have tests of their own, and the calculator's recipes run in order.
ALONE = [n for n in RECIPES if not n.startswith(("online/", "calculator/", "environments/judge"))]
QUICK = (
    "environments/",
    "tasks/",
    "recipes/sft",
    "recipes/kto",
    "recipes/reward_model",
    "quickstart",
)


def run_briefly(recipe, model, *more):
    """The recipe is as it is shipped, but for its models and its length."""
    settings = tomllib.loads((EXAMPLES / recipe).read_text())
    flags = [f"--{key.replace('_', '-')} {model}" for key in settings if key.endswith("ckpt")]
    flags += ["--eval-rows 2"] * any(key.startswith("eval_") and settings[key] for key in settings)
    flags += ["--critic-warmup-steps 0"] * (settings.get("algo") == "ppo")
    flags += ["--n-samples 2"] * ("agent_fn" in settings)
    flags += ["--max-steps 1 --batch-size 2 --save-path out", *more]
    succeeds(f"run {EXAMPLES / recipe} {' '.join(flags)}")
    assert lines("out/metrics.jsonl")[-1]["step"] == 1 and Path("out/final").is_dir()


@pytest.mark.parametrize("recipe", [r if r.startswith(QUICK) else slow(r) for r in ALONE])
def test_an_example_recipe_runs(project, byte_ckpt, recipe, request):
    more = []
    if recipe == "tasks/mbpp.toml":  # these rows stand for the hub's
        request.getfixturevalue("sandbox")
        row = {"task_id": 1, "text": "Set f.", "code": "f = 1", "test_list": ["assert f == 1"]}
        write_rows("task.jsonl", [row] * 2)
        more = ["--dataset-path task.jsonl --eval-dataset-path task.jsonl --max-new-tokens 4"]
    elif recipe == "tasks/gsm8k.toml":
        write_rows("task.jsonl", [{"question": "What is 1 + 1?", "answer": "Two.\n#### 2"}] * 2)
        more = ["--dataset-path task.jsonl --max-new-tokens 4"]
    run_briefly(recipe, byte_ckpt, *more)
    if recipe.startswith("environments/"):
        assert all(sample["reward"] is not None for sample in lines("out/samples.jsonl"))


@pytest.mark.parametrize(
    "recipe", [name for name in RECIPES if not name.startswith(("online/", "tasks/"))]
)
def test_an_example_recipe_is_valid_and_names_rows(recipe):
    config = choose_algorithm(EXAMPLES / recipe, {}).config
    assert next(iter(open_rows(config.dataset_path, loader=config.dataset_loader_fn)))


def test_the_online_example_trains_on_its_clients_episodes(project, byte_ckpt):
    flags = f"--ckpt {byte_ckpt} --max-steps 1 --batch-size 8 --eval-rows 2 --save-path out"
    with server_process(
        EXAMPLES / "online/recipe.toml", *flags.split(), command="online"
    ) as server:
        url = server.url.removesuffix("/v1")
        client = [sys.executable, EXAMPLES / "online/client.py", "--url", url, "--episodes", "8"]
        subprocess.run(client, check=True)
        server.process.communicate(timeout=120)
    assert server.process.returncode == 0 and lines("out/metrics.jsonl")[1]["online/episodes"] == 8


@pytest.mark.slow
def test_the_notebook_learns_in_a_real_kernel(root, smollm, tmp_path, monkeypatch):
    cells = json.loads((EXAMPLES / "notebook.ipynb").read_text())["cells"]
    install, *others = ("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    manager, client = start_new_kernel()
    try:
        # `make dist-check` installs from a git URL. Here pip's command is only noted.
        noting = "commands = []; get_ipython().system = commands.append"
        install = install.replace('REPOSITORY = ""', f'REPOSITORY = "{root.as_uri()}"')
        for code in (noting, install, *others):
            wanted = {"command": "commands[0]", "gain": "accuracy[-1] - accuracy[0]"}
            reply = client.execute(code, user_expressions=wanted, reply=True, timeout=900)
            assert reply["content"]["status"] == "ok", reply["content"]
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    found = {k: v["data"]["text/plain"] for k, v in reply["content"]["user_expressions"].items()}
    assert f"pip install --quiet git+{root.as_uri()}" in found["command"]
    assert float(found["gain"]) > 0.2
