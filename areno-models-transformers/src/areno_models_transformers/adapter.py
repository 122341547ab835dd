"""Makes the adapter for one checkpoint, with the names that `transformers` gives."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any

from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from areno.plugin import ArenoError, ImageReader, ModelAdapter, Place
from areno_models_transformers.model import HostedModel
from areno_models_transformers.skeleton import instantiate
from areno_models_transformers.trace import trace_model
from areno_models_transformers.vision import ProcessorReader, has_towers

# These conversions only put stored tensors side by side, which a `Place` can say.
_STACKINGS = [("MergeModulelist", 0)], [("MergeModulelist", 0), ("Concatenate", 1)]
_JOINING = [("Concatenate", 0)]


@contextmanager
def _as_refusal() -> Iterator[None]:
    try:
        yield
    except ArenoError:
        raise
    except Exception as error:  # a model's own code may raise anything
        raise ArenoError(f"Trying it raised {type(error).__name__}: {error}") from error


class TransformersAdapter(ModelAdapter):
    def __init__(self, config: dict[str, Any]) -> None:
        with _as_refusal():
            hf, self._trace = instantiate(config), trace_model(config)
            self._conversions = get_model_conversion_mapping(hf)
        found, self._prefix, self._tensors = self._trace, hf.base_model_prefix, hf.state_dict()
        self._has_towers = has_towers(hf, found)
        self.refused_by_peft = ("out_proj",) if hf.config.model_type == "falcon_h1" else ()
        outermost = {name.partition(".")[0] for name in self._tensors}
        self.weight_names = {
            "embedding": found.embedding,
            "layers.{}": f"{found.layers}.{{}}",
            "trunk": found.trunk,
            "head": found.head,
            "score": "score",
            **{f"vision.wrapper.{name}": name for name in outermost},
        }
        experts = (path for path in found.experts if hf.get_submodule(path).is_transposed)
        self._transposed = {f"{path}.weight" for path, flag in found.projections.items() if flag}
        self._transposed |= {
            f"{path}.{m}_proj" for path in experts for m in ("gate_up", "up", "down")
        }

    def build(self, config: dict[str, Any]) -> HostedModel:
        return HostedModel(config, self._trace)

    def locate(self, stored_name: str) -> Place:
        renamings = [each for each in self._conversions if isinstance(each, WeightRenaming)]
        converters = [each for each in self._conversions if isinstance(each, WeightConverter)]
        name, pattern = rename_source_key(
            stored_name, renamings, converters, self._prefix, self._tensors
        )
        if name not in self._tensors:
            name, pattern = stored_name, None
        if pattern is None:
            return Place(name, is_transposed=name in self._transposed)
        converter = next(each for each in converters if pattern in each.source_patterns)
        steps = [(type(each).__name__, getattr(each, "dim", None)) for each in converter.operations]
        if steps not in (*_STACKINGS, _JOINING) or name in self._transposed:
            remedy = " Load it there, and call save_pretrained(save_original_format=False)."
            raise ArenoError(
                f"transformers rearranges {stored_name} as it loads, and the fallback cannot."
                + remedy * (name != stored_name)
            )
        numbers = [word for word in stored_name.split(".") if word.isdigit()]
        sources = converter.source_patterns
        index = None if steps == _JOINING else int(numbers[-1])
        return Place(name, index, sources.index(pattern) if len(sources) > 1 else None)

    def image_reader(self, config: dict[str, Any], folder: Path) -> ImageReader | None:
        return ProcessorReader(config, self._trace, folder) if self._has_towers else None


def adapter_for(config: dict[str, Any]) -> TransformersAdapter:
    return _adapter_for(json.dumps(config))


@lru_cache(8)
def _adapter_for(config: str) -> TransformersAdapter:
    return TransformersAdapter(json.loads(config))
