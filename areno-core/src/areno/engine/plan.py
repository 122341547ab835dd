"""A plan is the scheduler's description of one forward pass. It holds no tensors."""

from array import array
from dataclasses import dataclass, field

from areno.batch.forest import StateSlots
from areno.batch.tokens import Coordinates

Copies = list[tuple[int, int]]  # (from slot, to slot)


@dataclass(slots=True)
class Context:
    """A `Context` says where one kind of layer caches a chunk's tokens and those they attend to."""

    slots: list[int]
    pages: "array[int]"  # packed, so that joining a batch's page lists is a memory copy
    length: int  # the number of tokens in those pages, which end with the chunk's own


@dataclass(slots=True)
class Chunk:
    """A `Chunk` is a span of one request's tokens: all or part of a prompt, or a decoded token."""

    request_id: int
    tokens: list[int]
    position: int
    context: Context
    samples: bool  # the chunk reaches the request's last token, so its logits are wanted
    coordinates: list[Coordinates] | None = None
    window: Context | None = None
    states: StateSlots | None = None

    @property
    def only_decodes(self) -> bool:
        """Returns whether this is one text token that samples, and updates any state in place."""
        in_place = not self.states or self.states[1] == (self.states[0],)
        return len(self.tokens) == 1 and self.tokens[0] >= 0 and self.samples and in_place


@dataclass
class Plan:
    chunks: list[Chunk] = field(default_factory=list)
    # These cache slots are copied before the forward pass.
    copies: Copies = field(default_factory=list)
    window_copies: Copies = field(default_factory=list)
