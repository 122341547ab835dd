"""Flags, variables and the recipe together settle a run's settings."""

from pathlib import Path

from areno.run.recipe import choose_algorithm
from helpers.commands import areno


def test_a_flag_beats_a_variable_beats_the_recipe(project, monkeypatch):
    def lr(**flags):
        return choose_algorithm(project / "recipe.toml", flags).config.lr

    assert lr() == 1e-2
    monkeypatch.setenv("ARENO_LR", "0.5")
    assert (lr(), lr(lr="0.25")) == (0.5, 0.25)


def test_a_recipes_paths_are_beside_it(project, monkeypatch):
    monkeypatch.chdir("/")
    assert choose_algorithm(project / "recipe.toml", {}).config.save_path == project / "out"


def test_variables_are_parsed_and_a_misspelt_one_is_refused(project, monkeypatch):
    for name in ("ARENO_WORLD_SIZE", "ARENO_BUILD_EXT", "ARENO_MAX_STEP"):
        assert choose_algorithm(project / "recipe.toml", {"lr": "0"}).config.world_size == 1
        monkeypatch.setenv(name, "1")
    assert "Did you mean 'ARENO_MAX_STEPS'?" in areno("run recipe.toml").output


def test_a_deeply_nested_recipe_or_variable_is_refused(project, monkeypatch):
    nested = "[" * 5000 + "]" * 5000
    Path("deep.toml").write_text(f"mix = {nested}")
    assert "deep.toml is nested" in areno("run deep.toml").output
    monkeypatch.setenv("ARENO_LOSS_PARAMS", f'{{"a": {nested}}}')
    assert "variable is nested" in areno("run recipe.toml").output
