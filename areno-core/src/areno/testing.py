"""This package gives a plugin's tests tiny checkpoints, and checks of a model adapter."""

from areno.testing.checks import (
    CHECKS,
    check_decoding,
    check_export,
    check_forest,
    check_lora,
    check_reference,
    check_tensor_parallel,
)
from areno.testing.tiny import perturb, tiny_checkpoint

__all__ = [
    "CHECKS",
    "check_decoding",
    "check_export",
    "check_forest",
    "check_lora",
    "check_reference",
    "check_tensor_parallel",
    "perturb",
    "tiny_checkpoint",
]
