"""Joins the turns of a conversation into one sample, for a plugin's sample source."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from areno.plugin import Chat, RewardRecord, RolloutSequence, Row, Sample, TrainSequence


def join_turns(samples: Sequence[Sample], chat: Chat) -> Sample:
    """Returns one sample of the first one's example. Each of `samples` is a single completion."""
    responses = [each.response for each in samples]
    joined = RolloutSequence(
        resp_tokens=[token for each in responses for token in each.resp_tokens],
        resp_logprobs=[logprob for each in responses for logprob in each.resp_logprobs],
        draws=[draw for each in responses for draw in each.draws],
        text="\n".join(each.text for each in responses),
        finish_reason=responses[-1].finish_reason,
    )
    turns = [_Turn(each.example.prompt_tokens, each.response) for each in samples]
    return replace(samples[0], response=joined, trajectory=_Turns(turns, joined, chat))


@dataclass(frozen=True)
class _Turn:
    prompt_tokens: list[int]
    response: RolloutSequence


@dataclass(frozen=True)
class _Turns:
    turns: list[_Turn]
    joined: RolloutSequence
    chat: Chat

    @property
    def prompt(self) -> str:
        return self.chat.decode(self.turns[0].prompt_tokens)

    def to_row(self) -> TrainSequence:
        """Each turn is a context of its own. The learner computes what they share only once."""
        row = TrainSequence()
        for turn in self.turns:
            prompt, response = turn.prompt_tokens, turn.response
            row.restarts += [len(row.tokens)] if row.tokens else []
            row.tokens += prompt + response.resp_tokens
            row.prompt_mask += [True] * len(prompt) + [False] * len(response.resp_tokens)
            row.logprobs += [0.0] * len(prompt) + response.resp_logprobs
            row.draws += response.draws
        return row

    def record(self, row: Row) -> RewardRecord:
        replies = [turn.response for turn in self.turns]
        return RewardRecord.of_row(
            row,
            self.prompt,
            "\n".join(self.chat.decode(each.resp_tokens) for each in replies),
            prompt=row.get("prompt") or self.prompt,
            final_answer=replies[-1].text,
            messages=[{"role": "assistant", "content": each.text} for each in replies],
            tokens=self.joined.resp_tokens,
            logprobs=self.joined.resp_logprobs,
            loss_mask=[True] * len(self.joined.resp_tokens),
        )

    def log_fields(self) -> dict[str, Any]:
        return {}
