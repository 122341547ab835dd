"""Drafters for speculative decoding."""

from areno.plugin import Loaders, hookimpl, lazy

ARENO_API_VERSION = 4


@hookimpl
def areno_drafters() -> Loaders:
    return {
        "ngram": lazy("areno_drafts.ngram:NgramDrafter"),
        "model": lazy("areno_drafts.model:ModelDrafter"),
    }
