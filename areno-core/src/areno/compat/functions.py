"""These are the original AReno's free functions for rewards and model weights."""

from collections.abc import Sequence
from pathlib import Path
from statistics import mean, pstdev

from areno.base.errors import ArenoError
from areno.checkpoint.export import export_model
from areno.checkpoint.source import Source
from areno.checkpoint.weights import fill_weights
from areno.nn.adapter import ModelAdapter
from areno_models_common.decoder import Decoder
from areno.plugins.registry import installed
from areno.trainer.trainer import Areno

DefaultBackend = Areno


def compute_group_advantages(rewards: Sequence[float], eps: float = 1e-8) -> list[float]:
    scores = [float(reward) for reward in rewards]
    centre, std = (mean(scores), pstdev(scores) + eps) if scores else (0, 1)
    return [(score - centre) / std if score != centre else 0.0 for score in scores]


def register_adapter(adapter: ModelAdapter) -> None:
    """Offers `adapter` to this process, for each of its `architectures`."""
    if not (isinstance(adapter, ModelAdapter) and adapter.architectures):
        raise ArenoError("Give an areno.plugin.ModelAdapter instance that lists `architectures`.")
    for name in adapter.architectures:
        installed().register("model_adapters", name, lambda: adapter)


def load_model_weights(model: Decoder, config: object, model_path: str | Path) -> None:
    """Loads a checkpoint into `model`. `config` is ignored, because a model carries its own."""
    fill_weights(model, Source(model_path))


def save_model_weights(
    model: Decoder, config: object, output_path: str | Path, source_path: str | Path
) -> str:
    export_model(model, Source(source_path), Path(output_path))
    return str(output_path)
