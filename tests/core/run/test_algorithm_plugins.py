"""A plugin's algorithm brings its own settings, and disturbs no other's."""

import pytest

from areno.cli.flags import options_of
from areno.run.recipe import choose_algorithm, config_types
from helpers.commands import areno
from helpers.plugins import offering

ALGORITHM = """
from areno.plugin import Algorithm, RunConfig
class Config(RunConfig):
    {field}
class Mine(Algorithm):
    {body}
    def step(self, step): pass
"""


def algorithm(field="pass", body="config_type = Config"):
    source = ALGORITHM.format(field=field, body=body)
    return source + offering("areno_algorithms", "mine", "THIS_MODULE:Mine")


@pytest.mark.parametrize(
    ("source", "words"),
    [
        (offering("areno_algorithms", "mine"), "must subclass Algorithm"),
        (algorithm(body="config_type = dict"), "its config_type RunConfig"),
        (algorithm("directory: str = ''"), "must rename its setting 'directory'"),
    ],
)
def test_a_faulty_algorithm_stops_only_itself(install, source, words):
    install("faulty", source)
    assert {"grpo", "mine"} & config_types().keys() == {"grpo"}
    assert words in areno("train --algo mine").output and words in areno("plugins").output


def test_a_plugins_setting_leaves_a_stock_flag_as_it_is(install):
    install("mine", algorithm("clip_eps: bool = True").replace("'mine'", "'aaa'"))
    option = options_of(None, standalone=False, trains=True)["clip_eps"]
    assert not option.is_flag


def test_a_plugins_settings_are_read_by_type_and_not_by_name(install, project):
    install("mine", algorithm("table: dict[str, int] = {}; floor_reward: str = ''"))
    recipe = project / "own.toml"
    recipe.write_text('ckpt="a"\ndataset_path="b"\nfloor_reward="2*low"\n[table]\nx=1')
    config = choose_algorithm(recipe, {"algo": "mine"}).config
    assert (config.table, config.floor_reward) == ({"x": 1}, "2*low")
