"""The original AReno's model registry."""

from pathlib import Path

from areno.base.errors import ArenoError
from areno.checkpoint.export import export_model
from areno.checkpoint.source import Source
from areno.checkpoint.weights import fill_weights
from areno.nn.adapter import ModelAdapter
from areno.nn.model import Model
from areno.plugins.registry import installed

__all__ = ["load_model_weights", "register_adapter", "save_model_weights"]


def register_adapter(adapter: ModelAdapter) -> None:
    """Offers `adapter` to this process, for each of its `architectures`."""
    if not (isinstance(adapter, ModelAdapter) and adapter.architectures):
        raise ArenoError("Give an areno.plugin.ModelAdapter instance that lists `architectures`.")
    for name in adapter.architectures:
        installed().register("model_adapters", name, lambda: adapter)


def load_model_weights(model: Model, config: object, model_path: str | Path) -> None:
    """Loads a checkpoint into `model`. `config` is ignored, because a model carries its own."""
    fill_weights(model, Source(model_path))


def save_model_weights(
    model: Model, config: object, output_path: str | Path, source_path: str | Path
) -> str:
    export_model(model, Source(source_path), Path(output_path))
    return str(output_path)
