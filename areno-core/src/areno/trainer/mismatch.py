"""Explains an unexpected gap between the trainer's log-probs and the sampler's."""

from collections.abc import Sequence

from areno.batch.sequences import TrainSequence
from areno.trainer.temperatures import Temperatures

# Rounding alone gives no token a gap this large, with activations in fp32 and in 16 bits.
_LARGE_GAP_EXACT, _LARGE_GAP_ROUNDED = 0.1, 1.0


def mismatch_warning(
    rows: Sequence[TrainSequence],
    temperatures: Temperatures,
    weight_version: int,
    gap: float,
    is_exact: bool,
) -> str | None:
    """Returns a warning for an update that began at `weight_version`, if its rows need one."""
    origins = [(row, temperatures.of_row(row)) for row in rows if row.logprobs and not row.draws]
    if any(origin.was_truncated for _, origin in origins):
        return (
            "These rows were sampled with top-k or top-p, but do not say which tokens were kept, "
            "so their importance ratios are off. Pass `draws=sequence.draws` to TrainSequence, or "
            "use TrainSequence.from_rollout."
        )
    if gap <= (_LARGE_GAP_EXACT if is_exact else _LARGE_GAP_ROUNDED):
        return None
    versions = {draw.weight_version for row in rows for draw in row.draws}
    if versions | {origin.weight_version for _, origin in origins} != {weight_version}:
        return None  # older weights sampled some, or nothing is known of them
    sampled = ((row, temperatures.of_row(row)) for row in rows if row.logprobs and not row.restarts)
    if any(each.prompt_length and not each.has_prompt_of(row) for row, each in sampled):
        cause = (
            "Their prompts are not the ones that were sampled from: `rollout_batch` adds the chat "
            "template. Build rows from `result.prompt_tokens`, with TrainSequence.from_rollout."
        )
    else:
        cause = "Check that `logprobs` lines up with `tokens`, and that no token was changed."
        if not is_exact:
            cause += " If so, the cause is 16-bit rounding."
    return (
        "These rows were sampled from the present weights, yet their log-probs differ widely from "
        f"the trainer's (see logprob_gap_max), so tokens are misweighted. {cause}"
    )
