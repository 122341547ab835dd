"""This module computes rotary position angles, and stretches them to longer contexts.

The tables of `transformers` are not used: for Llama 3.2 and YaRN they differ from these in the last
bit of a few frequencies, and a resumed run must go on with the bits that it began with.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from areno import ops
from areno.base.errors import ArenoError
from areno.batch.forest import Forest

RopeParameters = Mapping[str, Any]


class Rotary:
    """`settings` are a Hugging Face config's `rope_parameters`."""

    def __init__(self, head_dim: int, settings: RopeParameters) -> None:
        kind = settings.get("rope_type", "default")
        if kind not in _SCALINGS:
            raise ArenoError(
                f"RoPE scaling '{kind}' is not supported. Supported: {', '.join(_SCALINGS)}."
            )
        size = int(head_dim * settings.get("partial_rotary_factor", 1))
        # "proportional" pairs across the whole head, and leaves the slower pairs still.
        self.size = head_dim if kind == "proportional" else size
        # On the CPU even while the model is being built on the meta device.
        with torch.device("cpu"):
            exponents = torch.arange(0, self.size, 2, dtype=torch.float32) / self.size
            plain = 1.0 / settings["rope_theta"] ** exponents
            plain[size // 2 :] = 0
            self._frequencies, self._gain = _SCALINGS[kind](plain, settings)
            # The coordinate that each pair turns with: time, row and column take turns.
            self._axes = torch.zeros(len(plain), dtype=torch.long)
            for axis, pairs in enumerate(settings.get("mrope_section", ())):
                self._axes[axis : 3 * pairs : 3] = axis

    def __call__(self, x: Tensor, forest: Forest) -> Tensor:
        """Rotates the start of each head of [tokens, heads, dim]."""
        if self.size == x.shape[-1]:
            return ops.rope(x, *self._angles(forest))
        turned = ops.rope(x[..., : self.size], *self._angles(forest))
        return torch.cat([turned, x[..., self.size :]], dim=-1)

    def _angles(self, forest: Forest) -> tuple[Tensor, Tensor]:
        """Cos and sin, [tokens, size / 2]. Every layer asks; one computes."""
        if self not in forest.memo:
            if self._axes.device != forest.positions.device:
                self._axes, self._frequencies = map(forest.upload, (self._axes, self._frequencies))
            grid = forest.coordinates
            places = forest.positions[:, None] if grid is None else grid[:, self._axes]
            # The fp32 product is what checkpoints were trained with. fp64 after it keeps the
            # result free of which vector lane a token fell in.
            angles = (places * self._frequencies).double()
            cos, sin = angles.cos() * self._gain, angles.sin() * self._gain
            forest.memo[self] = cos.float(), sin.float()
        return forest.memo[self]


def _blend(frequencies: Tensor, factor: float, unchanged: Tensor) -> Tensor:
    """Slows each frequency by `factor`, but for the share `unchanged` (cut to 0..1) of it."""
    return torch.lerp(frequencies / factor, frequencies, unchanged.clamp(0, 1))


def _llama3(frequencies: Tensor, settings: RopeParameters) -> tuple[Tensor, float]:
    turns = settings["original_max_position_embeddings"] * frequencies / math.tau
    low, high = settings["low_freq_factor"], settings["high_freq_factor"]
    return _blend(frequencies, settings["factor"], (turns - low) / (high - low)), 1.0


def _yarn(frequencies: Tensor, settings: RopeParameters) -> tuple[Tensor, float]:
    """Peng et al. 2023, "YaRN": interpolation by parts, and a sharper attention."""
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
