"""The fork server of `forked` imports this module before it forks."""

import gc
from contextlib import suppress
from importlib import import_module

from areno.base.errors import ArenoError
from areno.plugins.registry import KINDS, installed

for name in (
    *("areno.cli.train", "areno.run.loop", "areno.learner.training_state", "tensorboardX"),
    *("transformers.models.auto.tokenization_auto", "torch._dynamo", "pytest"),
    *("helpers.commands", "helpers.tiny"),
):
    import_module(name)
for kind in KINDS.keys() - {"kernels"}:
    for name in installed().names(kind):
        with suppress(ArenoError):
            installed().load(kind, name)
installed.cache_clear()
gc.freeze()  # or each fork's collector would copy every page
