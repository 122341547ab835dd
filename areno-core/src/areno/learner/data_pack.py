"""Builds the original AReno's `data_pack` for a `loss_fn(data_pack, logprobs)`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from areno.learner.targets import Targets, column, sequence_ids


def data_pack(rows: Sequence[Targets], logprobs: Tensor) -> dict[str, Any]:
    """Packs `rows`. Their targets, and the `packed_` entries, are every token but the first."""
    sequences, device = [row.sequence for row in rows], logprobs.device
    masks = [torch.zeros(len(sequence.tokens), dtype=torch.bool) for sequence in sequences]
    for mask, sequence in zip(masks, sequences, strict=True):
        mask[sequence.trained_indices()] = True

    def padded(name: str, blank: float) -> Tensor:
        lists = [getattr(s, name) or [blank] * len(s.tokens) for s in sequences]
        return pad_sequence([torch.tensor(values) for values in lists], batch_first=True)

    pack = {
        "packed_response_mask": torch.cat([mask[1:] for mask in masks]),
        "packed_logprobs": column(rows, "logprobs", device, fallback=logprobs),
        "packed_proximal_logprobs": column(rows, "proximal_logprobs", device, fallback=logprobs),
        "packed_advantages": column(rows, "advantages", device),
        "packed_seq_ids": sequence_ids(rows, device),
        "packed_num_sequences": len(rows),
        "input_ids": torch.tensor([[token for s in sequences for token in s.tokens]]),
        "lengths": torch.tensor([len(sequence.tokens) for sequence in sequences]),
        "prompt_mask": padded("prompt_mask", False),
        "logprobs": padded("logprobs", 0.0),
        "advantages": padded("advantages", 0.0),
    }
    for name in ("ref_logprobs", "values", "returns"):
        if all(getattr(sequence, name) for sequence in sequences):
            pack[f"packed_{name}"] = column(rows, name, device)
    return {k: v.to(device) if isinstance(v, Tensor) else v for k, v in pack.items()}
