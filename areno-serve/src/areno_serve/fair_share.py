"""Fair scheduling: clients share the engine's seats and prefill, so that none is starved.

A seat is a place among the running sequences. A client may bring many sequences, or one long one.
"""

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence

from areno.internal import SequenceState

# A chunk's attention grows with its position. Past this one, the chunk shrinks to match, so that
# a long prompt makes no pass much slower for the others.
_FULL_CHUNK_UP_TO = 1024
_SMALLEST_CHUNK = 16


Sequences = Sequence[SequenceState]


class FairShare:
    """A `SharingPolicy`. It has no state, so a request can carry it to any replica."""

    def in_turn(
        self, running: Sequences, waiting: Sequences, pass_tokens: int
    ) -> list[SequenceState]:
        """Orders `waiting` so that the client with the fewest seats comes first. Among equals a
        short prompt goes first, but a long one yields only for as many passes as it will take."""
        seats, turns = _seats(running), {}
        for sequence in waiting:
            due = sequence.arrival + len(sequence.tokens) / pass_tokens
            turns[sequence] = seats[sequence.client], due
            seats[sequence.client] += 1
        return sorted(waiting, key=turns.__getitem__)

    def is_unfair(self, running: Sequences, waiting: Sequences) -> bool:
        seats = _seats(running)
        return min(seats[each.client] for each in waiting) + 1 < max(seats.values(), default=0)

    def to_preempt(
        self, running: Sequences, waiting: Sequences, free_seats: int
    ) -> Iterator[SequenceState]:
        """Yields the sequences that must give way to `waiting`, which `in_turn` has ordered, until
        the clients' seats differ by at most one."""
        seats, left = _seats(running), list(running)
        for number, sequence in enumerate(list(waiting)):
            if number >= free_seats:
                richest = self.victim(left) if left else None
                if not richest or seats[sequence.client] + 1 >= seats[richest.client]:
                    return
                left.remove(richest)
                seats[richest.client] -= 1
                yield richest
            seats[sequence.client] += 1

    def victim(self, running: Sequences) -> SequenceState:
        """Returns the newest sequence of the client that has the most."""
        seats = _seats(running)
        return max(reversed(running), key=lambda each: seats[each.client])

    def most_tokens(self, sequence: SequenceState, pass_tokens: int) -> int:
        """Returns the longest chunk that `sequence` may prefill beside other clients."""
        scaled = pass_tokens * _FULL_CHUNK_UP_TO // max(sequence.computed, _FULL_CHUNK_UP_TO)
        return max(scaled, _SMALLEST_CHUNK)

    def prefill_shares(
        self,
        prefilling: Sequences,
        newcomers: Sequences,
        budget: int,
        pass_tokens: int,
    ) -> dict[SequenceState, int]:
        """Divides `budget` tokens among the running prompts. The oldest gets a quarter, so that it
        ends. The rest goes to the shortest, among which `newcomers` of other clients count too."""
        if not prefilling or budget <= 0:
            return {}

        def left(sequence: SequenceState) -> int:
            return len(sequence.tokens) - sequence.computed

        def wanted(sequence: SequenceState) -> int:
            return min(left(sequence), self.most_tokens(sequence, pass_tokens))

        oldest, clients = prefilling[0], _seats(prefilling)
        shares = Counter({oldest: min(wanted(oldest), max(1, budget // 4))})
        budget -= shares[oldest]
        others = (each for each in newcomers if each.client not in clients)
        for sequence in sorted([*prefilling, *others], key=left):
            more = min(budget, wanted(sequence) - shares[sequence])
            shares[sequence] += more
            budget -= more
        return {each: shares[each] for each in prefilling if shares[each]}

    def awaits_prefix(self, sequence: SequenceState, running: Sequences, end: int) -> bool:
        """Returns whether a running sequence will compute the first `end` tokens of `sequence`."""
        others = (each for each in running if not each.is_decoding and each.computed < end)
        wants = sequence.scores_top is None and end < len(sequence.tokens)
        alike = (each for each in others if each.adapter == sequence.adapter)
        return wants and any(each.tokens[:end] == sequence.tokens[:end] for each in alike)


def _seats(running: Sequences) -> Counter[Hashable]:
    return Counter(each.client for each in running)
