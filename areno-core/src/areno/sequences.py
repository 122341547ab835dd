"""Pickles of rollouts and rows from the first release look for their classes in this module."""

from areno.batch.sequences import (
    Draw,
    RolloutResult,
    RolloutSequence,
    SamplingParams,
    TrainSequence,
)

__all__ = ["Draw", "RolloutResult", "RolloutSequence", "SamplingParams", "TrainSequence"]
