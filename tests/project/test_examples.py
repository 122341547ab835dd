"""The examples' recipes load, and the example plugin stays short."""

from pathlib import Path

import pytest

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
