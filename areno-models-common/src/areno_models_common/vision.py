"""Turns images into token embeddings with a model family's vision tower."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from areno.internal import Image, upload
from areno.plugin import Forest

_KEPT_BYTES = 512 << 20


class Vision(nn.Module):
    """A `Vision` wraps a vision tower of `transformers` modules, replicated on every rank."""

    def __init__(
        self,
        build: Callable[[], Mapping[str, nn.Module]],
        encode: Callable[[Any, Any], Tensor],
    ) -> None:
        """Makes the tower's modules with `build`. `encode(modules, inputs)` must return one image's
        embeddings, as [image tokens, hidden]."""
        super().__init__()
        self._build, self._encode = build, encode
        self._known: dict[int, Tensor] = {}
        self.rebuild()

    def rebuild(self) -> None:
        """Builds the tower again, as leaving the meta device loses its non-persistent buffers."""
        for name, module in self._build().items():
            self.add_module(name, module.float().eval().requires_grad_(False))

    def fill_in(self, x: Tensor, forest: Forest) -> Tensor:
        """Returns `x` [tokens, hidden] with the images' embeddings in the placeholders' rows."""
        found: dict[int, tuple[Image, list[int], list[int]]] = {}
        for place, token in forest.marks:
            if token.image:
                _, places, offsets = found.setdefault(token.image.digest, (token.image, [], []))
                places.append(place)
                offsets.append(token.offset)
        for image, places, offsets in found.values():
            own = self._embeddings(image, x).index_select(0, forest.upload(offsets))
            x = x.index_copy(0, forest.upload(places), own)
        return x

    def _encoded(self, image: Image, like: Tensor) -> Tensor:
        """Runs the tower on `image` in the dtype of `like`. The tower's weights stay in fp32."""
        inputs = {
            name: upload(value, like.device) if isinstance(value, Tensor) else value
            for name, value in image.inputs.items()
        }
        is_narrow = like.dtype != torch.float32
        with torch.autocast(like.device.type, like.dtype) if is_narrow else nullcontext():
            return self._encode(self, inputs).to(like.dtype)

    def _embeddings(self, image: Image, like: Tensor) -> Tensor:
        if next(self.parameters()).requires_grad:
            return self._encoded(image, like)
        # A frozen tower's output is cached, since each chunk and micro-batch of a group needs it.
        embeddings = self._known.pop(image.digest, None)
        if embeddings is None:
            with torch.inference_mode(False), torch.no_grad():
                embeddings = self._encoded(image, like)
        self._known[image.digest] = embeddings
        while sum(each.nbytes for each in self._known.values()) > _KEPT_BYTES:
            del self._known[next(iter(self._known))]
        return embeddings
