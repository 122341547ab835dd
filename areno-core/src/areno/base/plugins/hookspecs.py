"""The hooks. Each only registers: it returns names with loaders, and imports nothing heavy."""

from collections.abc import Callable, Mapping
from functools import partial
from pkgutil import resolve_name
from typing import Any

import pluggy

hookspec = pluggy.HookspecMarker("areno")
hookimpl = pluggy.HookimplMarker("areno")

# Raised when the plugin API gains something. A plugin states the one that it needs.
API_VERSION = 2

Loaders = Mapping[str, Callable[[], Any]]


def lazy(target: str) -> Callable[[], Any]:
    """Returns a loader for `"package.module:name"`, which imports nothing until it is called."""
    return partial(resolve_name, target)


@hookspec
def areno_algorithms() -> Loaders | None:
    """`Algorithm` subclasses, by the name that `--algo` takes."""


@hookspec
def areno_losses() -> Loaders | None:
    """`Loss` objects. `areno.api` offers each as `<name>_loss_fn`."""


@hookspec
def areno_advantages() -> Loaders | None:
    """Functions from a step's samples to their advantages, by the name `--advantage` takes."""


@hookspec
def areno_model_adapters() -> Loaders | None:
    """`ModelAdapter` instances, by the entry in a checkpoint's `architectures`."""


@hookspec
def areno_tool_parsers() -> Loaders | None:
    """`ToolParser` instances, by the name that `--tool-parser` takes."""


@hookspec
def areno_rewards() -> Loaders | None:
    """Reward functions, or classes of them, by the name that `--reward` takes."""


@hookspec
def areno_trackers() -> Loaders | None:
    """`Tracker` subclasses, by the name that `--tracker` takes."""


@hookspec
def areno_commands() -> Loaders | None:
    """`click` commands, by the word after `areno`."""


@hookspec
def areno_proxies() -> Loaders | None:
    """This hook is internal. It gives the agents' "server", their "runner" and their "client"."""


@hookspec
def areno_kernels() -> Loaders | None:
    """Internal. `Kernels` objects, by the type of device they run on."""
