"""Rows that are already tokenised, as `transformers` and TRL write them."""

import json

from areno.plugin import ArenoError, Row, SkipRow, TrainSequence

_IGNORED_LABEL = -100
_TRAINED_MASKS = ("completion_mask", "assistant_masks", "loss_mask")


def encode_token_row(row: Row) -> TrainSequence:
    ids = _numbers(row, "input_ids")
    if any(token < 0 for token in ids):
        raise ArenoError("'input_ids' has a negative id.")
    trained = [True] * len(ids)
    if labels := _numbers(row, "labels", len(ids)):
        if any(
            label not in (token, _IGNORED_LABEL) for token, label in zip(ids, labels, strict=True)
        ):
            raise ArenoError("each of 'labels' must be its token's id or -100. Do not shift them.")
        trained = [label != _IGNORED_LABEL for label in labels]
    for mask in filter(None, (_numbers(row, key, len(ids)) for key in _TRAINED_MASKS)):
        trained = [bool(so_far and own) for so_far, own in zip(trained, mask, strict=True)]
    attended = _numbers(row, "attention_mask", len(ids)) or [1] * len(ids)
    kept = [index for index, is_attended in enumerate(attended) if is_attended]
    sequence = TrainSequence(
        tokens=[ids[i] for i in kept], prompt_mask=[not trained[i] for i in kept]
    )
    if not sequence.trained_indices():
        raise SkipRow("none of its tokens has a label.")
    return sequence


def _numbers(row: Row, key: str, length: int | None = None) -> list[int]:
    values = row.get(key) or []
    values = json.loads(values) if isinstance(values, str) else values
    if not (isinstance(values, list) and all(isinstance(value, int) for value in values)):
        raise ArenoError(f"'{key}' must be a list of whole numbers.")
    if values and length not in (None, len(values)):
        raise ArenoError(f"'{key}' must have one entry for each of 'input_ids'.")
    return values
