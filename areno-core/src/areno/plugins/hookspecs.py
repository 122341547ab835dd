"""The hooks. Each only registers loaders by name, and must import nothing heavy."""

from collections.abc import Callable, Mapping
from functools import partial
from pkgutil import resolve_name
from typing import Any

import pluggy

hookspec = pluggy.HookspecMarker("areno")
hookimpl = pluggy.HookimplMarker("areno")

# This number goes up when the plugin API gains something. A plugin states the version it needs.
API_VERSION = 4

Loaders = Mapping[str, Callable[[], Any]]


def lazy(target: str) -> Callable[[], Any]:
    """Returns a loader for `"package.module:name"`, which imports nothing until it is called."""
    return partial(resolve_name, target)


@hookspec
def areno_algorithms() -> Loaders | None:
    """Returns loaders of `Algorithm` subclasses, by the name that `--algo` takes."""


@hookspec
def areno_losses() -> Loaders | None:
    """Returns loaders of `Loss` objects. `areno.api` offers each loss as `<name>_loss_fn`."""


@hookspec
def areno_advantages() -> Loaders | None:
    """Returns loaders of functions from a step's samples to advantages, by `--advantage` name."""


@hookspec
def areno_model_adapters() -> Loaders | None:
    """Returns loaders of `ModelAdapter` objects, by the name in a checkpoint's `architectures`."""


@hookspec
def areno_model_fallbacks() -> Loaders | None:
    """Returns loaders of functions from a checkpoint's config to a `ModelAdapter`, by the name that
    `--model-impl` takes. They serve architectures that have no adapter. This hook is internal."""


@hookspec
def areno_classifiers() -> Loaders | None:
    """Returns loaders of what runs the reward models that core cannot. This hook is internal."""


@hookspec
def areno_tool_parsers() -> Loaders | None:
    """Returns loaders of `ToolParser` objects, by the name that `--tool-parser` takes."""


@hookspec
def areno_rewards() -> Loaders | None:
    """Returns loaders of reward functions or classes, by the name that `--reward` takes."""


@hookspec
def areno_trackers() -> Loaders | None:
    """Returns loaders of `Tracker` subclasses, by the name that `--tracker` takes."""


@hookspec
def areno_commands() -> Loaders | None:
    """Returns loaders of `click` commands, by the word that follows `areno`."""


@hookspec
def areno_sample_sources() -> Loaders | None:
    """Returns loaders of `SampleSource` subclasses, by the name that `--sample-source` takes."""


@hookspec
def areno_drafters() -> Loaders | None:
    """Returns loaders of `Drafter` subclasses, by the name that `--speculate` takes."""


@hookspec
def areno_readers() -> Loaders | None:
    """Returns loaders of functions from a `DataFile` to its rows, by lower-case suffix: ".csv"."""


@hookspec
def areno_layouts() -> Loaders | None:
    """Returns loaders of `Layout` subclasses, by any name. They are tried in order of name."""


@hookspec
def areno_parallelism() -> Loaders | None:
    """Returns loaders of the parts that run a model on several ranks. This hook is internal."""


@hookspec
def areno_export_formats() -> Loaders | None:
    """Returns loaders of writers, by the name that `--format` takes. This hook is internal."""


@hookspec
def areno_optimizer_states() -> Loaders | None:
    """Returns loaders of other ways to store AdamW's moments. This hook is internal."""


@hookspec
def areno_kernels() -> Loaders | None:
    """Returns loaders of `Kernels` objects, by device type. This hook is internal."""


@hookspec
def areno_weight_formats() -> Loaders | None:
    """Returns loaders of `WeightFormat` subclasses, by a checkpoint's `quant_method`."""


@hookspec
def areno_quantizers() -> Loaders | None:
    """Returns loaders of `Quantizer` subclasses, by the name that `--quantize` takes."""
