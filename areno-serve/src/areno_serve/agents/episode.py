"""An episode: one agent run's requests and replies, as the proxy records them for training."""

import random
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from areno.plugin import Failure, RolloutSequence, SamplingParams, TrainSequence

Message = dict[str, Any]


@dataclass(frozen=True)
class Turn:
    """One request and its reply. A request repeats its history, so a turn holds only what follows
    the part that it shares with an earlier turn, its `parent`."""

    new_tokens: list[int]
    response: RolloutSequence
    in_call: list[bool]  # whether each response token is part of a tool call
    new_messages: list[Message]
    reply: Message
    tools: list[dict[str, Any]]
    parent: "Turn | None" = field(default=None, repr=False, compare=False)
    shared_tokens: int = 0  # with the parent's prompt and response
    shared_messages: int = 0  # with the parent's request

    @property
    def prompt_tokens(self) -> list[int]:
        tokens: list[int] = []
        for turn in self._lineage():
            tokens[turn.shared_tokens :] = turn.new_tokens + turn.response.resp_tokens
        return tokens[: self.shared_tokens + len(self.new_tokens)]

    @property
    def messages(self) -> list[Message]:
        """Returns the messages as the request gave them."""
        messages: list[Message] = []
        for turn in self._lineage():
            messages[turn.shared_messages :] = turn.new_messages
        return messages

    def _lineage(self) -> list["Turn"]:
        turns = [self]
        while parent := turns[-1].parent:
            turns.append(parent)
        return turns[::-1]

    def trained(self, text: bool = True, calls: bool = True) -> list[bool]:
        """Returns the response's loss mask. A token that a grammar forced is never trained on."""
        forced = (draw.forced for draw in self.response.draws)
        pairs = zip(forced, self.in_call, strict=True)
        return [not is_forced and (calls if in_call else text) for is_forced, in_call in pairs]


class Episode:
    def __init__(
        self,
        params: SamplingParams,
        max_turns: int | None,
        is_shared: bool = False,
        request_timeout_s: float | None = None,
    ) -> None:
        """Starts an episode. A shared one serves many samples, and `max_turns` covers them all."""
        self.params, self.max_turns, self.is_shared = params, max_turns, is_shared
        self.request_timeout_s = request_timeout_s
        self.turns: list[Turn] = []
        self.overran: str | None = None  # the limit that refused its latest request
        self.had_overlap = False  # requests overlapped, so `turns` is in order of completion
        self._prompt_counts: Counter[int] = Counter()
        self.requests = 0
        self._clock = 0.0, time.monotonic()  # (seconds so far, when the clock last resumed)

    def seed_for(self, prompt: Sequence[int]) -> int:
        """Derives a seed from `prompt`, so the order in which requests arrive has no effect."""
        self._prompt_counts[key := hash(tuple(prompt))] += 1
        return random.Random(f"{self.params.seed} {key} {self._prompt_counts[key]}").getrandbits(64)

    @property
    def own_seconds(self) -> float:
        """Returns the time that the agent has spent on anything but waiting for the model."""
        so_far, since = self._clock
        return so_far + (0 if self.requests else time.monotonic() - since)

    @contextmanager
    def waiting(self) -> Iterator[None]:
        self._clock = self.own_seconds, time.monotonic()
        self.requests += 1
        try:
            yield
        finally:
            self._clock = self._clock[0], time.monotonic()
            self.requests -= 1


@dataclass(frozen=True)
class EpisodeResult:
    turns: Sequence[Turn]
    rewards: float | list[float] | None = None  # from the agent: a total, or one per turn
    truncated: bool = False
    failure: Failure | None = None


def join_responses(turns: Sequence[Turn]) -> RolloutSequence:
    responses = [turn.response for turn in turns]
    return RolloutSequence(
        resp_tokens=[token for each in responses for token in each.resp_tokens],
        resp_logprobs=[logprob for each in responses for logprob in each.resp_logprobs],
        draws=[draw for each in responses for draw in each.draws],
        text="\n".join(each.text for each in responses),
        finish_reason=responses[-1].finish_reason if responses else "stop",
    )


def as_row(turns: Sequence[Turn], text: bool = True, calls: bool = True) -> TrainSequence:
    """Joins `turns` into one training row. A turn that does not extend the last restarts the
    context, with any repeated tokens as prompt, so that each sampled token is trained once."""
    row, start = TrainSequence(), 0
    for turn in turns:
        known, prompt = len(row.tokens) - start, turn.prompt_tokens
        if prompt[:known] != row.tokens[start:]:
            start, known = len(row.tokens), 0
            row.restarts.append(start)
        given, response = prompt[known:], turn.response
        row.tokens += given + response.resp_tokens
        row.prompt_mask += [True] * len(given) + [False] * len(response.resp_tokens)
        row.loss_mask += [False] * len(given) + turn.trained(text, calls)
        row.logprobs += [0.0] * len(given) + response.resp_logprobs
        row.draws += response.draws
    return row
