"""Infers the sampling temperature of a row that has no `draws`.

Such a row still carries numbers that this trainer gave out: a rollout's log-probs, or a role's
scores. They identify the call that gave them, and so its temperature.
"""

from collections import OrderedDict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass

from areno.batch.sequences import Draw, RolloutSequence, TrainSequence

_REMEMBERED = 1 << 17


@dataclass(frozen=True, slots=True)
class Origin:
    temperature: float = 1.0
    was_truncated: bool = False  # by top-k or top-p
    weight_version: int | None = None  # if it was sampled, and is known for certain
    prompt_hash: int = 0
    prompt_length: int = 0

    def has_prompt_of(self, row: TrainSequence) -> bool:
        return hash(tuple(row.tokens[: self.prompt_length])) == self.prompt_hash


class Temperatures:
    def __init__(self) -> None:
        self.last_rollout = Origin()  # for a row that was plainly sampled, but matches no rollout
        self._origins: OrderedDict[Hashable, Origin] = OrderedDict()

    def note_rollout(self, prompt: Sequence[int], response: RolloutSequence) -> None:
        if not (draws := response.draws):
            return
        was_truncated = draws[0].kept is not None
        self.last_rollout = Origin(draws[0].temperature, was_truncated)
        sampled = draws[0].weight_version, hash(tuple(prompt)), len(prompt)
        origin = Origin(draws[0].temperature, was_truncated, *sampled)
        self._remember(hash((*prompt, *response.resp_tokens)), origin)
        self._remember_numbers(response.resp_tokens, response.resp_logprobs, origin)

    def note_scores(self, row: TrainSequence, scores: Sequence[float]) -> None:
        origin = Origin(row.draws[0].temperature if row.draws else 1.0)
        self._remember_numbers(row.tokens, scores, origin)

    def of_tokens(self, tokens: Sequence[int]) -> Origin:
        return self._origins.get(hash(tuple(tokens)), self.last_rollout)

    def of_row(self, row: TrainSequence) -> Origin:
        for numbers in (row.logprobs, row.ref_logprobs):
            known = map(self._origins.get, _keys(row.tokens, numbers))
            if origin := next(filter(None, known), None):
                return origin
        if row.logprobs or row.advantages:
            return self.of_tokens(row.tokens)
        return Origin()  # the row is supervised

    def _remember_numbers(
        self, tokens: Sequence[int], logprobs: Sequence[float], origin: Origin
    ) -> None:
        """Keeps the most distinctive number, and the last: a row may set its prompt's to 0."""
        for index in (-1, logprobs.index(min(logprobs))) if logprobs else ():
            known = self._origins.get(key := (int(tokens[index]), logprobs[index]))
            # A score may equal a rollout's log-prob to the bit, and the rollout says more.
            says_less = (
                origin.weight_version is None and known and known.temperature == origin.temperature
            )
            if not says_less:
                self._remember(key, origin)

    def _remember(self, key: Hashable, origin: Origin) -> None:
        self._origins[key] = origin
        self._origins.move_to_end(key)
        if len(self._origins) > _REMEMBERED:
            self._origins.popitem(last=False)


def at_temperature(row: TrainSequence, temperature: float) -> TrainSequence:
    """Returns `row`, or a copy of it whose tokens are scored at `temperature`."""
    if temperature == 1:
        return row
    draws = [Draw(temperature=temperature)] * len(row.response_indices())
    return row.model_copy(update={"draws": draws})


def _keys(tokens: Sequence[int], logprobs: Sequence[float]) -> Iterator[tuple[int, float]]:
    """Yields each token with its log-prob, last first. A near-certain token identifies nothing."""
    pairs = zip(reversed(tokens), reversed(logprobs), strict=False)
    return ((int(token), logprob) for token, logprob in pairs if logprob < -1e-3)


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
