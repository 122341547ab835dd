"""A request's state in the scheduler."""

from array import array
from collections.abc import Hashable
from dataclasses import dataclass, field

from areno.batch.tokens import Coordinates, coordinates_of
from areno.engine.pages import Page


@dataclass(eq=False)
class SequenceState:
    id: int
    tokens: list[int]
    # Clients share the engine fairly. Sequences with no client are served in their order.
    client: Hashable = None
    adapter: int = 0  # sequences of different adapters share no cache
    arrival: int = 0  # the plans made before it came, or before its client last took a seat
    # If set, the prompt's log-probs are wanted with this many top tokens. `scored` counts them.
    scores_top: int | None = None
    scored: int = 0
    computed: int = 0
    is_decoding: bool = False  # all but its latest token is in the cache
    cached: int | None = None  # prompt tokens that were found in the cache
    pages: list[Page] = field(default_factory=list)
    table: "array[int]" = field(default_factory=lambda: array("q"))  # the indices of `pages`
    first_in_window: int = 0  # the first of `pages` that the sliding window covers
    window_table: "array[int]" = field(default_factory=lambda: array("q"))  # those pages' places
    state: int = -1  # the slot of this sequence's recurrent state
    # The recurrent state is saved at these lengths, because other requests will start there.
    stops: list[int] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.prompt_length = len(self.tokens)
        known = self._coordinates = coordinates_of([*self.tokens, 0])
        # After the prompt, a token's coordinate on every axis is its position plus this.
        self.shift = known[-1][0] - len(self.tokens) if known else 0

    def upcoming(self, count: int) -> list[int]:
        return self.tokens[self.computed : self.computed + count]

    def coordinates(self, start: int, end: int) -> list[Coordinates] | None:
        if (known := self._coordinates) is None:
            return None
        later = range(max(start, len(known)) + self.shift, end + self.shift)
        return known[start:end] + [(each, each, each) for each in later]
