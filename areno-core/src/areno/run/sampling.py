"""Rolls examples out and scores them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from areno.chat import Chat
from areno.errors import ArenoError
from areno.run.data import Example
from areno.run.rewards import Reward, RewardRecord
from areno.run.rows import Row
from areno.sequences import RolloutSequence, SamplingParams, TrainSequence
from areno.trainer import Trainer

# Too few samples say little about whether a reward function works.
_ENOUGH_TO_JUDGE = 64


@dataclass(frozen=True)
class Sample:
    example: Example
    group: int  # the same for the samples of one prompt
    response: RolloutSequence
    reward: float  # NaN if it got no score

    @property
    def scored(self) -> bool:
        return not math.isnan(self.reward)

    @property
    def row(self) -> Row:
        return self.example.row

    def to_train(self, advantage: float | Sequence[float] = 0.0) -> TrainSequence:
        return TrainSequence.from_rollout(self.example.prompt_tokens, self.response, advantage)


class Sampler:
    def __init__(
        self, trainer: Trainer, chat: Chat, reward: Reward | None, reward_chat: Chat | None
    ) -> None:
        """`reward_chat` renders samples for the reward model, if there is one."""
        self.rewarded = bool(reward or reward_chat)
        self._reward_chat = reward_chat
        self._trainer = trainer
        self._chat = chat
        self._reward = reward
        self._seen = self._unscored = 0

    def try_reward(self, example: Example, n_samples: int) -> None:
        """Scores a made-up answer, so that a broken function shows before the model loads."""
        if self._reward is None:
            return
        text = "The answer is 1."
        tokens = self._chat.encode(text)
        response = RolloutSequence(resp_tokens=tokens, resp_logprobs=[0] * len(tokens), text=text)
        records = [self._record(example, response, 0, index) for index in range(n_samples)]
        self._reward.score(records, f"{example.place}, tried with the answer {text!r}")

    def sample(
        self, examples: Sequence[Example], n_samples: int, params: SamplingParams
    ) -> list[Sample]:
        prompts = [example.prompt_tokens for example in examples]
        results = self._trainer.rollout_token_batch(prompts, n_samples, params)
        samples = []
        for group, (example, result) in enumerate(zip(examples, results, strict=True)):
            records = [self._record(example, r, group, i) for i, r in enumerate(result.sequences)]
            rewards = self._score(records, example.place)
            samples += [
                Sample(example, group, response, reward)
                for response, reward in zip(result.sequences, rewards, strict=True)
            ]
        self._seen += len(samples)
        self._unscored += sum(self.rewarded and not sample.scored for sample in samples)
        if self._seen >= _ENOUGH_TO_JUDGE:
            self.check_mostly_scored()
        return samples

    def check_mostly_scored(self) -> None:
        if 2 * self._unscored > self._seen:
            raise ArenoError(
                f"The reward function gave None, NaN or infinity for {self._unscored} of "
                f"{self._seen} samples. Return a number, such as 0, for a wrong answer."
            )

    def _score(self, records: list[RewardRecord], place: str) -> list[float]:
        terms = [self._reward.score(records, place)] if self._reward else []
        if chat := self._reward_chat:
            # As text, since a reward model has its own tokenizer and template.
            rows = [chat.encode_conversation(record.messages) for record in records]
            terms.append(self._trainer.score_rewards("reward", rows))
        return [sum(each) for each in zip(*terms, strict=True)] or [math.nan] * len(records)

    def _record(
        self, example: Example, response: RolloutSequence, group: int, index: int
    ) -> RewardRecord:
        row, prompt_length = example.row, len(example.prompt_tokens)
        prompt, completion = row["prompt"], self._chat.decode(response.resp_tokens)
        asked = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        return RewardRecord(
            prompt=prompt,
            completion=completion,
            rendered_completion=completion,
            final_answer=response.text,
            answer=row.get("solutions", row.get("answer")),
            messages=[*asked, {"role": "assistant", "content": response.text}],
            tokens=example.prompt_tokens + response.resp_tokens,
            logprobs=[0.0] * prompt_length + response.resp_logprobs,
            loss_mask=[False] * prompt_length + [True] * len(response.resp_tokens),
            source_record=row,
            metadata={"prompt_index": group, "sample_index": index},
        )


def mean_reward(samples: Sequence[Sample]) -> float | None:
    rewards = [sample.reward for sample in samples if sample.scored]
    return fmean(rewards) if rewards else None


def sample_metrics(samples: Sequence[Sample], prefix: str, rewarded: bool) -> dict[str, float]:
    metrics = {
        "rewards_mean": mean_reward(samples),
        "generated_tokens": sum(len(sample.response.resp_tokens) for sample in samples),
        "truncated_frac": fmean(sample.response.finish_reason == "length" for sample in samples),
        "reward_failures": sum(not sample.scored for sample in samples) if rewarded else None,
    }
    return {f"{prefix}/{name}": value for name, value in metrics.items() if value is not None}
