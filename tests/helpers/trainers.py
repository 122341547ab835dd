"""This helper opens a seeded `Trainer` in a chosen precision."""

from areno import Trainer
from areno.api import (
    ArenoConfig,
)


def opened(folder, world_size=1, dtype="bfloat16", runtime=None, **settings):
    config = ArenoConfig(runtime={"dtype": dtype, **(runtime or {})}, seed=0, **settings)
    return Trainer(world_size, folder, custom_config=config)
