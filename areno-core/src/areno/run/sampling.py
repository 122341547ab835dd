"""Rolls examples out, as single answers or as an agent's episodes, and has them scored."""

import random
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import closing

from areno.chat import Chat, as_chat
from areno.errors import ArenoError
from areno.rewards.record import RewardRecord
from areno.rewards.scorer import Score
from areno.run.data import Example
from areno.run.judge import Judge, Terms
from areno.run.samples import Sample
from areno.sequences import RolloutSequence, SamplingParams
from areno.trainer import Trainer

MADE_UP_ANSWER = "The answer is 1."

# For each group, by its index: a function that waits for its scored samples.
Started = dict[int, Callable[[], list[Sample]]]


class Sampler(ABC):
    def __init__(
        self,
        trainer: Trainer,
        chat: Chat,
        terms: Terms,
        eval_terms: Terms,
        notice: Callable[[str], None],
    ) -> None:
        self.chat, self.judge = chat, Judge(trainer, notice)
        self.rewarded = bool(terms)
        self.metadata: dict[str, int] = {}  # for every record
        self._trainer, self._notice = trainer, notice
        self._terms = {False: terms, True: eval_terms or terms}  # by whether the rows are held out

    def sample(
        self,
        examples: Sequence[Example],
        n_samples: int,
        params: SamplingParams,
        held_out: bool = False,
    ) -> list[Sample]:
        started = self._roll_out(examples, n_samples, params, self._terms[held_out])
        groups = [started[group]() for group in range(len(examples))]
        self.judge.note(groups)
        return [sample for group in groups for sample in group]

    def try_reward(
        self, examples: Sequence[Example], n_samples: int, held_out: bool = False
    ) -> Score:
        return Score()

    @abstractmethod
    def _roll_out(
        self, examples: Sequence[Example], n_samples: int, params: SamplingParams, terms: Terms
    ) -> Started:
        """A group's scoring starts as it ends, while the others are still being sampled."""

    def _metadata(self, group: int, index: int) -> dict[str, int]:
        return {"prompt_index": group, "sample_index": index, **self.metadata}


class AnswerSampler(Sampler):
    def try_reward(
        self, examples: Sequence[Example], n_samples: int, held_out: bool = False
    ) -> Score:
        """Scores a made-up answer, so that a broken function shows before the model loads."""
        if (scorer := self._terms[held_out].scorer) is None:
            return Score()
        tokens = self.chat.encode(MADE_UP_ANSWER)
        made_up = RolloutSequence(
            resp_tokens=tokens, resp_logprobs=[0] * len(tokens), text=MADE_UP_ANSWER
        )
        faults = []
        for example in examples[:: -(-len(examples) // 3)]:
            records = self._records(example, [made_up] * n_samples, 0)
            score = scorer.submit(records)()[0]
            if not score.failure or score.failure.cause == "no score":
                return score
            faults.append(
                f"{example.place}, tried with the answer {MADE_UP_ANSWER!r}: {score.failure.detail}"
            )
        raise ArenoError(f"{faults[0]}\nA wrong answer should get a low number.")

    def _roll_out(
        self, examples: Sequence[Example], n_samples: int, params: SamplingParams, terms: Terms
    ) -> Started:
        prompts, started = [example.prompt_tokens for example in examples], {}
        with closing(self._trainer._rollouts(prompts, n_samples, params)) as results:
            for group, result in results:
                samples = [Sample(examples[group], group, each) for each in result.sequences]
                records = self._records(examples[group], result.sequences, group)
                started[group] = self.judge.start(samples, records, terms)
        return started

    def _records(
        self, example: Example, responses: Sequence[RolloutSequence], group: int
    ) -> list[RewardRecord]:
        row, prompt_length = example.row, len(example.prompt_tokens)
        return [
            RewardRecord(
                prompt=row["prompt"],
                completion=(completion := self.chat.decode(response.resp_tokens)),
                rendered_completion=completion,
                final_answer=response.text,
                answer=row.get("solutions", row.get("answer")),
                messages=[*as_chat(row["prompt"]), {"role": "assistant", "content": response.text}],
                tokens=example.prompt_tokens + response.resp_tokens,
                logprobs=[0.0] * prompt_length + response.resp_logprobs,
                loss_mask=[False] * prompt_length + [True] * len(response.resp_tokens),
                source_record=row,
                metadata=self._metadata(group, index),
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
