"""Gives images to a model through its own processor and vision tower.

The model's wrapper runs as usual, on one image's tokens, until it calls the text model. What it
would have handed over holds the image's embeddings, and shows whether that is all the model needs.
"""

from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from transformers import AutoProcessor

from areno.plugin import ArenoError, ImageReader, Prepared, Vision
from areno_models_transformers.skeleton import MASKED, UNMASKED, attending, use_attention
from areno_models_transformers.trace import Trace, no_attention, without_matmuls


class _HandedOver(Exception):
    pass


class _TextModelStub(nn.Module):
    """A `_TextModelStub` answers for the text model, and ends the pass when it is called."""

    def __init__(self, trunk: nn.Module) -> None:
        super().__init__()
        vars(self).update(trunk=trunk, given={})

    def __getattr__(self, name: str) -> Any:
        return getattr(self.trunk, name)

    def forward(self, *inputs: Any, **named: Any) -> None:
        self.given.update(named, inputs=inputs)
        raise _HandedOver


def has_towers(hf: nn.Module, trace: Trace) -> bool:
    inside = f"{trace.trunk}.", f"{trace.head}."
    others = [name for name, _ in hf.named_parameters() if not name.startswith(inside)]
    if others and not getattr(hf.config, "sub_configs", None):
        raise ArenoError(f"It has more than one matrix after its last layer, such as {others[0]}.")
    return bool(others)


class HostedVision(Vision):
    """A `HostedVision` holds all of the model but its text model and its head."""

    def __init__(self, hf: nn.Module, trace: Trace) -> None:
        stub = _TextModelStub(hf.get_submodule(trace.trunk))
        hf.set_submodule(trace.trunk, stub)
        hf.set_submodule(trace.head, nn.Identity())
        super().__init__(lambda: {"wrapper": hf}, HostedVision.encode)
        vars(self)["_stub"] = stub
        self.is_encoding = self.is_bidirectional = False

    def encode(self, inputs: Mapping[str, Any]) -> Tensor:
        wrapper, stub = self.get_submodule("wrapper"), vars(self)["_stub"]
        self.is_encoding = True
        use_attention(stub.trunk, MASKED)
        try:
            with suppress(_HandedOver):
                wrapper(**inputs, use_cache=False)
            given, ids = dict(stub.given), inputs["input_ids"]
            is_image = ids[0] == wrapper.config.image_token_id  # type: ignore[union-attr]
            text = (
                stub.trunk.get_input_embeddings()(ids[:, ~is_image])[0]
                if not is_image.all()
                else None
            )
        finally:
            self.is_encoding = False
            stub.given.clear()
            use_attention(stub.trunk, UNMASKED)
        if (x := given.pop("inputs_embeds", None)) is None or x.shape[1] != len(is_image):
            raise _refusal("is not given one embedding for each token")
        if text is not None and not torch.equal(x[0, ~is_image], text):
            raise _refusal("is given other embeddings for the text beside an image")
        self.is_bidirectional = _is_bidirectional(given.pop("attention_mask", None), is_image)
        positions = given.pop("position_ids", None)
        if positions is not None and not (positions.diff() == 1).all():
            raise _refusal("gives an image's tokens positions of their own")
        for name, value in given.items():
            if any(map(torch.is_tensor, tree_leaves(value))):
                raise _refusal(f"also takes {name}")
        return x[0, is_image]


def _refusal(reason: str) -> ArenoError:
    return ArenoError(
        f"The transformers fallback cannot give this model images, because its text model "
        f"{reason}. Text alone works."
    )


def _is_bidirectional(masks: Any, is_image: Tensor) -> bool:
    """Returns whether an image's tokens see each other. No other token may see a later one."""
    ahead = [mask[0, 0].triu(1) for mask in tree_leaves(masks) if mask is not None]
    if not all(hasattr(mask, "rule") for mask in tree_leaves(masks) if mask is not None):
        raise _refusal("is given a mask of the model's own")
    if not any(each.any() for each in ahead):
        return False
    if not all(torch.equal(each, (is_image[:, None] & is_image).triu(1)) for each in ahead):
        raise _refusal("lets tokens see later ones")
    return True


class ProcessorReader(ImageReader):
    def __init__(self, config: dict[str, Any], trace: Trace, folder: Path) -> None:
        self._config, self._trace, self._folder = config, trace, folder
        self._image_token_id: int | None = None

    @cached_property
    def _processor(self) -> Any:
        try:
            processor = AutoProcessor.from_pretrained(self._folder, trust_remote_code=False)
            str(processor.image_token), processor.image_processor
        except (ImportError, OSError, ValueError, TypeError, AttributeError) as error:
            raise ArenoError(f"Cannot load the model's image processor: {error}") from error
        return processor

    @cached_property
    def placeholder(self) -> int:  # type: ignore[override]
        return self._processor.tokenizer.convert_tokens_to_ids(str(self._processor.image_token))

    def prepare(self, picture: Any, number: int, tokenizer: Any) -> Prepared:
        text, options = str(self._processor.image_token), {"add_special_tokens": False}
        inputs = dict(
            self._processor(text=[text], images=[[picture]], return_tensors="pt", **options)
        )
        inputs.pop("attention_mask", None)
        if self._image_token_id is None:
            self._image_token_id = self._rehearse(inputs)
        return Prepared(inputs["input_ids"][0].tolist(), inputs, repeated=self._image_token_id)

    @torch.no_grad()
    def _rehearse(self, inputs: Mapping[str, Any]) -> int:
        """Encodes the first image with no weights, so that a refusal does not come in mid-pass."""
        hf = without_matmuls(self._config)
        use_attention(hf, MASKED)
        try:
            with attending(no_attention):
                HostedVision(hf, self._trace).encode(inputs)
        except (RuntimeError, TypeError, AttributeError, IndexError) as error:
            raise _refusal(f"was not reached: {error}") from error
        return hf.config.image_token_id
