"""What the scheduler asks of one forward pass. No tensors here."""

from array import array
from dataclasses import dataclass, field

from areno.batch.forest import StateSlots
from areno.batch.tokens import Coordinates

Copies = list[tuple[int, int]]  # (from slot, to slot)


@dataclass(slots=True)
class Context:
    """Where one kind of layer keeps a chunk's tokens, and those that they see."""

    slots: list[int]
    pages: "array[int]"  # packed, so that a batch's join up at the speed of memory
    length: int  # the tokens in those pages, the chunk's own the last


@dataclass(slots=True)
class Chunk:
    """Consecutive tokens of one request: a whole prompt, a piece of one, or one decoded token."""

    request_id: int
    tokens: list[int]
    position: int
    context: Context
    samples: bool  # it reaches the request's last token, so its logits are wanted
    coordinates: list[Coordinates] | None = None
    window: Context | None = None
    states: StateSlots | None = None

    @property
    def only_decodes(self) -> bool:
        """It is one plain token, and any recurrent state moves on where it is."""
        in_place = not self.states or self.states[1] == (self.states[0],)
        return len(self.tokens) == 1 and self.tokens[0] >= 0 and self.samples and in_place


@dataclass
class Plan:
    chunks: list[Chunk] = field(default_factory=list)
    # Before the forward pass.
    copies: Copies = field(default_factory=list)
    window_copies: Copies = field(default_factory=list)
