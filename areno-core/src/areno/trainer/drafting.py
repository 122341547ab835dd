"""Finds the drafter that --speculate names."""

import logging
from typing import Any

from areno.base.config import ArenoConfig
from areno.checkpoint.source import Source
from areno.engine.engine import Engine
from areno.nn.activation_cache import is_exact
from areno.plugins.registry import hints, installed


def named_drafter(source: Source, config: ArenoConfig) -> Any:
    """Returns the drafter that the user named, checked and not loaded, or None."""
    if (name := config.runtime.speculate) in ("auto", "none"):
        return None
    kind = name if name in installed().names("drafters") else "model"
    return installed().load("drafters", kind)(name, source, config)


def add_drafter(engine: Engine, source: Source, config: ArenoConfig) -> None:
    drafter, default = named_drafter(source, config), hints()["default_drafter"]
    if engine.scheduler.states:
        if drafter:
            why = "a recurrent state cannot take back a wrong draft"
            logging.getLogger("areno").warning("This model runs without --speculate: %s.", why)
        return
    is_open = config.runtime.speculate == "auto" and default in installed().names("drafters")
    if is_open and is_exact(engine.model):
        drafter = installed().load("drafters", default)(default, source, config)
    if drafter:
        drafter.load()
        # A draft needs the last token, and takes pages that a growing cache has not planned for.
        engine.drafter, engine.runs_ahead, engine.mapped_pages = drafter, False, None
