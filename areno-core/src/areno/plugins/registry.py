"""Finds plugins by entry point, and looks up what they offer."""

import tomllib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cache
from importlib import metadata, resources
from typing import Any

import pluggy

from areno.base.errors import ArenoError, MissingExtra, did_you_mean
from areno.plugins import hookspecs
from areno.plugins.lazy import how_to_install

# This table maps a hook's name without `areno_` to what messages call one of its entries.
KINDS = {
    "algorithms": "algorithm",
    "losses": "loss",
    "advantages": "advantage",
    "model_adapters": "model",
    "model_fallbacks": "model implementation",
    "classifiers": "classifier implementation",
    "tool_parsers": "tool parser",
    "rewards": "reward",
    "trackers": "tracker",
    "commands": "command",
    "sample_sources": "sample source",
    "drafters": "drafter",
    "readers": "dataset reader",
    "layouts": "dataset layout",
    "parallelism": "multi-rank component",
    "optimizer_states": "optimizer state",
    "kernels": "kernels",
    "weight_formats": "weight format",
    "quantizers": "quantizer",
    "export_formats": "export format",
}
_BY_HAND = "this program"


@dataclass
class Plugin:
    name: str
    distribution: str
    version: str
    offers: dict[str, dict[str, Callable[[], Any]]] = field(default_factory=dict)
    error: str | None = None


class Registry:
    """A `Registry` lists the installed plugins. A broken one is recorded, and the rest work."""

    def __init__(self, entry_points: Iterable[metadata.EntryPoint]) -> None:
        self.plugins: list[Plugin] = []
        for entry in sorted(entry_points, key=lambda entry: entry.name):
            assert entry.dist is not None
            plugin = Plugin(entry.name, entry.dist.name, entry.dist.version)
            try:
                plugin.offers = _offers(entry.load())
            except (Exception, SystemExit) as error:
                plugin.error = _describe(error)
            self.plugins.append(plugin)
        for plugin in self.plugins:
            twins = [other.distribution for other in self.plugins if other.name == plugin.name]
            if len(twins) > 1:
                plugin.offers = {}
                plugin.error = (
                    f"{' and '.join(twins)} both use the entry point name '{plugin.name}'. "
                    "Uninstall or rename one."
                )

    def register(
        self, kind: str, name: str, loader: Callable[[], Any], replace: bool = False
    ) -> None:
        """Adds a name for this process only, with no distribution behind it."""
        if name in self.names(kind) and not replace:
            raise ArenoError(f"The {KINDS[kind]} '{name}' is already registered.")
        for plugin in self.plugins:
            plugin.offers.get(kind, {}).pop(name, None)
        self.plugins.append(Plugin(name, _BY_HAND, "", {kind: {name: loader}}))

    def registered_by_hand(self) -> list[Plugin]:
        """Returns the model adapters that `register` added, which the other ranks need too."""
        return [
            p for p in self.plugins if p.distribution == _BY_HAND and "model_adapters" in p.offers
        ]

    def adopt(self, plugins: Iterable[Plugin]) -> None:
        for kind, loaders in (offer for plugin in plugins for offer in plugin.offers.items()):
            for name, loader in loaders.items():
                self.register(kind, name, loader, replace=True)

    def names(self, kind: str) -> list[str]:
        return sorted({name for plugin in self.plugins for name in plugin.offers.get(kind, {})})

    def load(self, kind: str, name: str) -> Any:
        owners = [plugin for plugin in self.plugins if name in plugin.offers.get(kind, {})]
        if not owners:
            raise ArenoError(self.explain_missing(kind, name))
        if len(owners) > 1:
            both = " and ".join(plugin.distribution for plugin in owners)
            raise ArenoError(f"{both} both offer the {KINDS[kind]} '{name}'. Uninstall one.")
        try:
            return owners[0].offers[kind][name]()
        except MissingExtra:
            raise
        except (Exception, SystemExit) as error:
            raise ArenoError(
                f"The {KINDS[kind]} '{name}' of {owners[0].distribution} failed to load: "
                f"{_describe(error)}"
            ) from error

    def explain_missing(self, kind: str, name: str) -> str:
        message = f"No {KINDS[kind]} '{name}' is installed."
        owner = next((dist for dist, names in hints().get(kind, {}).items() if name in names), None)
        if owner:
            message += f" {how_to_install(owner)}"
        else:
            names = self.names(kind)
            message += did_you_mean(name, names, 0.9 if kind == "model_adapters" else 0.6)
            if kind != "model_adapters":
                message += f" Installed: {', '.join(names) or 'none'}. Others need a plugin."
            elif self.names("model_fallbacks"):
                message += " It needs a plugin."
            else:
                fallback = next(iter(hints()["model_fallbacks"]))
                message += f" It needs a plugin: {fallback} runs most architectures."
        for plugin in self.plugins:
            if plugin.error:
                message += f"\nThe plugin {plugin.distribution} failed to load: {plugin.error}"
        return message


def _offers(module: object) -> dict[str, dict[str, Callable[[], Any]]]:
    wanted, ours = getattr(module, "ARENO_API_VERSION", 1), hookspecs.API_VERSION
    if type(wanted) is not int or not 1 <= wanted <= ours:
        is_newer = type(wanted) is int and wanted > ours
        remedy = "Upgrade areno-core, or install an older" if is_newer else "Install another"
        raise ArenoError(
            f"It is built for plugin API {wanted!r}, and this areno-core has {ours}. {remedy} "
            "release of the plugin."
        )
    # Each plugin gets its own manager, so that an error is traced to the plugin that caused it.
    manager = pluggy.PluginManager("areno")
    manager.add_hookspecs(hookspecs)
    manager.register(module)
    manager.check_pending()
    if not manager.get_hookcallers(module):
        raise ArenoError("It has no hook. Mark each with @hookimpl.")
    offers = {kind: each for kind in KINDS for each in getattr(manager.hook, f"areno_{kind}")()}
    for kind, loaders in offers.items():
        if not (isinstance(loaders, Mapping) and all(isinstance(name, str) for name in loaders)):
            raise ArenoError(f'Its areno_{kind} must return {{"name": lazy("module:object")}}.')
    return {kind: dict(loaders) for kind, loaders in offers.items()}


def _describe(error: BaseException) -> str:
    if isinstance(error, ImportError) and error.name == "areno.plugin":
        return (
            f"{error.msg.partition(' (')[0]}. It may need a newer plugin API than this "
            f"areno-core's, which is {hookspecs.API_VERSION}. Upgrade areno-core."
        )
    return str(error) if isinstance(error, ArenoError) else f"{type(error).__name__}: {error}"


@cache
def hints() -> dict[str, Any]:
    return tomllib.loads(resources.files(__package__).joinpath("install_hints.toml").read_text())


@cache
def installed() -> Registry:
    return Registry(metadata.entry_points(group="areno"))
