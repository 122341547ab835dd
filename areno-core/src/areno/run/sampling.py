"""Rolls examples out and scores them."""

import math
import random
from collections import Counter, deque
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

from areno.chat import Chat, as_chat
from areno.data.rows import Row
from areno.errors import ArenoError
from areno.rewards.calling import Failure
from areno.rewards.record import RewardRecord
from areno.rewards.scorer import Score, Scorer
from areno.run.data import Example
from areno.sequences import RolloutSequence, SamplingParams, TrainSequence
from areno.trainer import Trainer

MADE_UP_ANSWER = "The answer is 1."
# The rewards are judged on at least this many of the latest groups.
_GROUPS_TO_JUDGE = 16


@dataclass(frozen=True)
class Sample:
    example: Example
    group: int  # the same for the samples of one prompt
    response: RolloutSequence
    reward: float  # NaN if it got no score
    rewards: dict[str, float] = field(default_factory=dict)  # each term, before its weight
    failure: Failure | None = None

    @property
    def scored(self) -> bool:
        return not math.isnan(self.reward)

    @property
    def row(self) -> Row:
        return self.example.row

    def to_train(self, advantage: float | Sequence[float] = 0.0) -> TrainSequence:
        return TrainSequence.from_rollout(self.example.prompt_tokens, self.response, advantage)

    def summary(self) -> dict[str, Any]:
        """As samples.jsonl has it."""
        return {
            "group": self.group,
            "row": self.example.index,
            "prompt": self.row["prompt"],
            "completion": self.response.text,
            "reward": self.reward if self.scored else None,
            "rewards": self.rewards,
            "finish_reason": self.response.finish_reason,
        } | ({"failure": self.failure.cause} if self.failure else {})


class Sampler:
    def __init__(
        self,
        trainer: Trainer,
        chat: Chat,
        scorer: Scorer | None,
        reward_chat: Chat | None,
        notice: Callable[[str], None],
    ) -> None:
        """`reward_chat` renders samples for the reward model, if there is one."""
        self.rewarded = bool(scorer or reward_chat)
        self.metadata: dict[str, int] = {}  # for every record
        self._trainer, self._chat, self._notice = trainer, chat, notice
        self._scorer, self._reward_chat = scorer, reward_chat
        self._latest: deque[list[Sample]] = deque()
        self._reported: set[tuple[str, str]] = set()

    def try_reward(self, examples: Sequence[Example], n_samples: int) -> Score:
        """Scores a made-up answer, so that a broken function shows before the model loads."""
        if self._scorer is None:
            return Score()
        tokens = self._chat.encode(MADE_UP_ANSWER)
        made_up = RolloutSequence(
            resp_tokens=tokens, resp_logprobs=[0] * len(tokens), text=MADE_UP_ANSWER
        )
        faults = []
        for example in examples[:: -(-len(examples) // 3)]:
            records = self._records(example, [made_up] * n_samples, 0)
            score = self._scorer.submit(records)()[0]
            if not score.failure or score.failure.cause == "no score":
                return score
            faults.append(
                f"{example.place}, tried with the answer {MADE_UP_ANSWER!r}: {score.failure.detail}"
            )
        raise ArenoError(f"{faults[0]}\nA wrong answer should get a low number.")

    def sample(
        self, examples: Sequence[Example], n_samples: int, params: SamplingParams
    ) -> list[Sample]:
        prompts = [example.prompt_tokens for example in examples]
        started = {}
        with closing(self._trainer._rollouts(prompts, n_samples, params)) as results:
            for group, result in results:  # one group is scored while the others are sampled
                records = self._records(examples[group], result.sequences, group)
                started[group] = (
                    result.sequences,
                    records,
                    self._scorer and self._scorer.submit(records),
                )
        groups = []
        for group, example in enumerate(examples):
            responses, records, wait = started[group]
            scores = self._with_reward_model(wait() if wait else [Score()] * n_samples, records)
            pairs = zip(responses, scores, strict=True)
            groups.append([self._sample(example, group, *pair) for pair in pairs])
        self._latest += groups
        while len(self._latest) > max(len(groups), _GROUPS_TO_JUDGE):
            self._latest.popleft()
        return [sample for group in groups for sample in group]

    def check_mostly_scored(self, at_end: bool = False) -> None:
        """Too few groups say little, until there will be no more."""
        samples = [sample for group in self._latest for sample in group]
        failed = [(sample.example.place, sample.failure) for sample in samples if sample.failure]
        if 2 * len(failed) > len(samples) and (at_end or 2 * len(self._latest) >= _GROUPS_TO_JUDGE):
            usual = Counter(failure.cause for _, failure in failed).most_common(1)[0][0]
            place, failure = next(each for each in reversed(failed) if each[1].cause == usual)
            raise ArenoError(
                f"{len(failed)} of the last {len(samples)} samples got no reward. A wrong answer "
                f"should get a low number. On {place}: {failure.detail}"
            )

    def _sample(
        self, example: Example, group: int, response: RolloutSequence, score: Score
    ) -> Sample:
        failure = score.failure
        if self.rewarded and not (failure or math.isfinite(score.total)):
            failure = Failure("no score", "No reward gave a finite number.")
        if (
            failure
            and (kind := (failure.cause, failure.detail.partition("\n")[0])) not in self._reported
        ):
            self._reported.add(kind)
            self._notice(f"Warning: a sample of {example.place} is left out. {failure.detail}")
        total = math.nan if failure else score.total
        return Sample(example, group, response, total, dict(score.terms), failure)

    def _with_reward_model(self, scores: list[Score], records: list[RewardRecord]) -> list[Score]:
        if not (chat := self._reward_chat):
            return scores
        # As text, since a reward model has its own tokenizer and template.
        rows = [chat.encode_conversation(record.messages) for record in records]
        values = self._trainer.score_rewards("reward", rows)
        return [score.plus("model", value) for score, value in zip(scores, values, strict=True)]

    def _records(
        self, example: Example, responses: Sequence[RolloutSequence], group: int
    ) -> list[RewardRecord]:
        row, prompt_length = example.row, len(example.prompt_tokens)
        return [
            RewardRecord(
                prompt=row["prompt"],
                completion=(completion := self._chat.decode(response.resp_tokens)),
                rendered_completion=completion,
                final_answer=response.text,
                answer=row.get("solutions", row.get("answer")),
                messages=[*as_chat(row["prompt"]), {"role": "assistant", "content": response.text}],
                tokens=example.prompt_tokens + response.resp_tokens,
                logprobs=[0.0] * prompt_length + response.resp_logprobs,
                loss_mask=[False] * prompt_length + [True] * len(response.resp_tokens),
                source_record=row,
                metadata={"prompt_index": group, "sample_index": index, **self.metadata},
            )
            for index, response in enumerate(responses)
        ]


class Seeds:
    """One seed for each rollout of a run. How many were drawn is all the state there is."""

    def __init__(self, seed: int, drawn: int = 0) -> None:
        self.drawn = 0
        self._random = random.Random(seed)
        for _ in range(drawn):
            self.draw()

    def draw(self) -> int:
        self.drawn += 1
        return self._random.getrandbits(64)


def mean_reward(samples: Sequence[Sample]) -> float | None:
    rewards = [sample.reward for sample in samples if sample.scored]
    return fmean(rewards) if rewards else None


def sample_metrics(samples: Sequence[Sample], prefix: str, rewarded: bool) -> dict[str, float]:
    logprobs = [logprob for sample in samples for logprob in sample.response.resp_logprobs]
    metrics = {
        "generated_tokens": len(logprobs),
        "response_length": len(logprobs) / len(samples),
        "truncated_frac": fmean(sample.response.finish_reason == "length" for sample in samples),
    }
    if prefix == "rollout" and logprobs:  # greedy tokens estimate nothing
        metrics["entropy"] = -fmean(logprobs)
    if rewarded:
        causes = Counter(sample.failure.cause for sample in samples if sample.failure)
        metrics |= {"reward_failures": causes.total(), "reward_timeouts": causes["timeout"]}
        metrics["reward_errors"] = causes["error"]
        if (mean := mean_reward(samples)) is not None:
            metrics["rewards_mean"] = mean
        for name in dict.fromkeys(name for sample in samples for name in sample.rewards):
            metrics[f"reward/{name}"] = fmean(s.rewards[name] for s in samples if name in s.rewards)
    return {f"{prefix}/{name}": value for name, value in metrics.items()}
