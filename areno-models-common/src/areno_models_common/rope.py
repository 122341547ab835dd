"""Rotary position embeddings (RoPE), with scaling for longer contexts.

The tables of `transformers` are not used: for "llama3" and "yarn" they differ from these in the
last bit of a few frequencies, and a resumed run must go on with the bits that it began with.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from areno.internal import rope
from areno.plugin import ArenoError, Forest

RopeParameters = Mapping[str, Any]


class Rotary:
    """A `Rotary` applies RoPE. Its `settings` are a Hugging Face config's `rope_parameters`."""

    def __init__(self, head_dim: int, settings: RopeParameters) -> None:
        kind = settings.get("rope_type", "default")
        if kind not in _SCALINGS:
            raise ArenoError(
                f"RoPE scaling '{kind}' is not supported. Supported: {', '.join(_SCALINGS)}."
            )
        size = int(head_dim * settings.get("partial_rotary_factor", 1))
        # "proportional" pairs channels across the whole head, and does not rotate the slower pairs.
        self.size = head_dim if kind == "proportional" else size
        # These tables are made on the CPU, even while the model is built on the meta device.
        with torch.device("cpu"):
            exponents = torch.arange(0, self.size, 2, dtype=torch.float32) / self.size
            plain = 1.0 / settings["rope_theta"] ** exponents
            plain[size // 2 :] = 0
            self._frequencies, self._gain = _SCALINGS[kind](plain, settings)
            # In M-RoPE each pair rotates by one coordinate: time, row or column.
            self._axes, first = torch.zeros(len(plain), dtype=torch.long), 0
            for axis, pairs in enumerate(settings.get("mrope_section", ())):
                in_turn, together = slice(axis, 3 * pairs, 3), slice(first, first := first + pairs)
                self._axes[together if settings.get("mrope_in_blocks") else in_turn] = axis

    def __call__(self, x: Tensor, forest: Forest) -> Tensor:
        """Rotates the first `size` channels of each head of `x` [tokens, heads, dim]."""
        if self.size == x.shape[-1]:
            return rope(x, *self._angles(forest))
        turned = rope(x[..., : self.size], *self._angles(forest))
        return torch.cat([turned, x[..., self.size :]], dim=-1)

    def _angles(self, forest: Forest) -> tuple[Tensor, Tensor]:
        """Returns cos and sin [tokens, size / 2], computed once per forest for all layers."""
        if self not in forest.memo:
            if self._axes.device != forest.positions.device:
                self._axes, self._frequencies = map(forest.upload, (self._axes, self._frequencies))
            grid = forest.coordinates
            places = forest.positions[:, None] if grid is None else grid[:, self._axes]
            # Checkpoints were trained with the fp32 product. Taking cos and sin in fp64 keeps the
            # result independent of the SIMD lane that a token falls in.
            angles = (places * self._frequencies).double()
            cos, sin = angles.cos() * self._gain, angles.sin() * self._gain
            forest.memo[self] = cos.float(), sin.float()
        return forest.memo[self]


def _blend(frequencies: Tensor, factor: float, unchanged: Tensor) -> Tensor:
    """Divides each frequency by `factor`, except for its share `unchanged` (clamped to 0..1)."""
    return torch.lerp(frequencies / factor, frequencies, unchanged.clamp(0, 1))


def _llama3(frequencies: Tensor, settings: RopeParameters) -> tuple[Tensor, float]:
    turns = settings["original_max_position_embeddings"] * frequencies / math.tau
    low, high = settings["low_freq_factor"], settings["high_freq_factor"]
    span = (high - low) or 1e-9  # Llama 4 Scout's two factors are equal
    return _blend(frequencies, settings["factor"], (turns - low) / span), 1.0


def _yarn(frequencies: Tensor, settings: RopeParameters) -> tuple[Tensor, float]:
    """Returns the frequencies and the attention factor of YaRN (Peng et al. 2023)."""
    pairs, factor = len(frequencies), settings["factor"]

    def pair_turning(turns: float) -> float:
        wavelength = settings["original_max_position_embeddings"] / turns
        return pairs * math.log(wavelength / math.tau, settings["rope_theta"])

    def sharpening(strength: float) -> float:
        return 1 + 0.1 * strength * math.log(max(factor, 1))

    fast = pair_turning(settings.get("beta_fast") or 32)
    slow = pair_turning(settings.get("beta_slow") or 1)
    if settings.get("truncate", True):
        fast, slow = math.floor(fast), math.ceil(slow)
    fast, slow = max(fast, 0), min(slow, 2 * pairs - 1)
    unchanged = 1 - (torch.arange(pairs) - fast) / ((slow - fast) or 0.001)

    gain = settings.get("attention_factor")
    if gain is None:
        own, shared = settings.get("mscale"), settings.get("mscale_all_dim")
        gain = sharpening(own) / sharpening(shared) if own and shared else sharpening(1)
    return _blend(frequencies, factor, unchanged), gain


_SCALINGS: dict[str, Callable[[Tensor, RopeParameters], tuple[Tensor, float]]] = {
    "default": lambda frequencies, _: (frequencies, 1.0),
    "linear": lambda frequencies, settings: (frequencies / settings["factor"], 1.0),
    "proportional": lambda frequencies, settings: (frequencies / settings.get("factor", 1), 1.0),
    "llama3": _llama3,
    "yarn": _yarn,
}
