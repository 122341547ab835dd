"""This module has a reward score the held-out rows of a run that samples nothing itself."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace

from areno.base.errors import ArenoError
from areno.chat.chat import Chat
from areno.data.examples import Example
from areno.data.image_columns import with_images
from areno.data.rows import Row, errors_at
from areno.rollout.collector import AnswerCollector
from areno.rollout.records import answer_of
from areno.rollout.reward_manager import RewardSources
from areno.rollout.samples import Sample
from areno.run.algorithm import check_prompt, encode_prompt
from areno.run.inputs import Notice, open_scorer
from areno.settings.run import EvalConfig, EvalRewardConfig
from areno.trainer.driver import Driver


class HeldOutAnswers:
    def __init__(
        self,
        config: EvalRewardConfig,
        driver: Driver,
        chat: Chat,
        held_out: Sequence[Example],
        notice: Notice,
        stack: ExitStack,
    ) -> None:
        settings = EvalConfig.model_construct(
            **config.model_dump(include={"ckpt", "dataset_path", "max_context_len"}),
            reward=config.eval_reward,
            max_new_tokens=config.eval_max_new_tokens,
        )
        self._params, self._examples = settings.sampling_params(), []
        for example in held_out:
            with errors_at(f"--eval-reward needs a prompt. {example.place}"):
                check_prompt(settings, row := _as_question(example.row))
                shown = with_images(row, example.image_folder) if example.image_folder else row
                sequences = encode_prompt(settings, shown, chat)
            self._examples.append(replace(example, row=row, sequences=sequences))
        columns = {key for example in self._examples for key in example.row}
        sources = RewardSources(open_scorer(settings, columns, stack))
        self._sampler = AnswerCollector(settings, driver, chat, sources, sources, notice)
        causes = self._sampler.unreadable_answers(self._examples)
        for example, cause in zip(self._examples, causes, strict=True):
            if cause:
                raise ArenoError(f"{example.place}: {cause}")
        self._sampler.try_reward(self._examples, 1)

    def sample(self) -> list[Sample]:
        return self._sampler.finish(self._sampler.begin(self._examples, 1, self._params, True))


def _as_question(row: Row) -> Row:
    """Gives a row without an answer its wanted reply as one, and any prompt that the reply has."""
    wanted = row.get("response") or row.get("chosen")
    if isinstance(wanted, list):
        row, wanted = {"prompt": wanted[:-1]} | row, wanted[-1]["content"]
    return row | {"answer": wanted} if answer_of(row) is None and wanted else row
