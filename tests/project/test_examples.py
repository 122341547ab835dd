"""The examples' recipes load, the notebook runs, and the example plugin stays short."""

import json
from pathlib import Path

import pytest
from jupyter_client.manager import start_new_kernel

from areno.data.layouts import ColumnMapper
from areno.data.locate import open_rows
from areno.run.recipe import choose_algorithm


def test_the_example_plugin_is_short(root):
    files = (root / "examples/plugin/src").rglob("*.py")
    assert sum(len(path.read_text().splitlines()) for path in files) < 150


EXAMPLES = Path(__file__).parents[2] / "examples"
RECIPES = sorted(
    str(path.relative_to(EXAMPLES))
    for path in EXAMPLES.rglob("*.toml")
    if path.name != "pyproject.toml"
)
# The user downloads these recipes' files to examples/data. Each is in this folder of shared/data.
DOWNLOADS = {"recipes/sft.toml": "sft", "recipes/dpo.toml": "preference"}
NEEDED_KEYS = {"sft": {"messages"}, "dpo": {"prompt", "chosen", "rejected"}}


@pytest.mark.parametrize("recipe", RECIPES)
def test_an_example_recipe_names_rows_that_its_algorithm_can_read(request, recipe):
    config = choose_algorithm(EXAMPLES / recipe, {}).config
    path = config.dataset_path
    if recipe in DOWNLOADS:
        assert Path(path).resolve().parent == (EXAMPLES / "data").resolve()
        path = str(request.getfixturevalue("shared") / DOWNLOADS[recipe] / Path(path).name)
    first = next(iter(open_rows(path, loader=config.dataset_loader_fn)))
    is_for_an_agent = getattr(config, "agent_fn", None)  # an agent reads any keys that it likes
    needed = set() if is_for_an_agent else NEEDED_KEYS.get(config.algo, {"prompt"})
    assert first and needed <= ColumnMapper({})(first).keys()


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
