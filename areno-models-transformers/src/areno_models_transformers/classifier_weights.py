"""Loads a sequence classifier and its adapter, and refuses one with a weight left at random."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForSequenceClassification
from transformers.utils import logging

from areno.internal import Source, adapter_shapes, refuse_changed_base
from areno.plugin import ArenoError

_LAST_LAYER = re.compile(r"(score|classifier|(classifier|classification_head)\.out_proj)\.weight")


def label_count(adapter: Path) -> int | None:
    """Returns the outputs of the adapter's own head, or None if it has no such head."""
    refuse_changed_base(adapter)
    shapes = adapter_shapes(adapter)
    return next((shapes[name][0] for name in shapes if _LAST_LAYER.fullmatch(name)), None)


def load_classifier(
    base: Source, adapter: Path | None, config: Any, dtype: torch.dtype, vocab_size: int
) -> Any:
    name, folder = adapter or base.name, base.folder
    assert base.weight_files  # this fetches them, and refuses pickles
    try:
        with _quietly():
            model, report = AutoModelForSequenceClassification.from_pretrained(
                folder,
                config=config,
                dtype=dtype,
                use_safetensors=True,
                trust_remote_code=False,
                ignore_mismatched_sizes=True,
                output_loading_info=True,
            )
            missing = {*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])}
            if adapter:
                if vocab_size > len(model.get_input_embeddings().weight):  # it has added tokens
                    model.resize_token_embeddings(vocab_size, mean_resizing=False)
                    missing |= _embedding_names(model)
                missing -= adapter_shapes(adapter).keys()
                model = _with_adapter(model, adapter)
    except Exception as error:  # a model's own code may raise anything
        raise ArenoError(f"transformers cannot load {name}: {error}") from error
    if missing:
        advice = " Train the adapter with that module in its modules_to_save." if adapter else ""
        raise ArenoError(f"{name} lacks {min(missing)}, so its scores would be random.{advice}")
    return model


def _embedding_names(model: Any) -> set[str]:
    weight = model.get_input_embeddings().weight
    return {name for name, parameter in model.named_parameters() if parameter is weight}


def _with_adapter(model: Any, adapter: Path) -> Any:
    import peft

    config = peft.PeftConfig.from_pretrained(str(adapter))
    config.base_model_name_or_path = None  # the base is here, and may have another name
    adapted = peft.get_peft_model(model, config)
    report = adapted.load_adapter(str(adapter), "default", torch_device="cpu")
    if unfit := [*report.missing_keys, *report.unexpected_keys]:
        raise ArenoError(f"the adapter does not fit its base, at {unfit[0]}.")
    return adapted


@contextmanager
def _quietly() -> Iterator[None]:
    """Hides the report of weights that an adapter goes on to supply, and keeps their random
    initialisation from moving the run's generator."""
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        logging.set_verbosity(verbosity)
