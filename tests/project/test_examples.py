"""The examples' recipes load, and the example plugin stays short."""

from areno.data.locate import open_rows
from areno.run.recipe import choose_algorithm


def test_the_example_plugin_is_short(root):
    files = (root / "examples/plugin/src").rglob("*.py")
    assert sum(len(path.read_text().splitlines()) for path in files) < 150


def test_the_examples_load(root):
    for recipe in (root / "examples").rglob("*.toml"):
        if recipe.name == "pyproject.toml":
            continue
        config = choose_algorithm(recipe, {}).config
        path, loader = config.dataset_path, config.dataset_loader_fn
        assert "/data/" in path or open_rows(path, loader=loader)  # those in data/ are downloads
