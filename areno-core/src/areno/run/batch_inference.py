"""This module samples and scores every row of a dataset once, for commands that train nothing."""

from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import cached_property, partial

from areno.base.errors import ArenoError
from areno.chat.chat import Chat
from areno.checkpoint.build import build_skeleton
from areno.checkpoint.source import Source
from areno.data.examples import Encoder, Example
from areno.data.layouts import ColumnMapper
from areno.data.scan import Scan
from areno.lora.plan import WEIGHTS_FILE
from areno.rollout.records import ANSWER_KEYS
from areno.rollout.reward_manager import RewardSources
from areno.rollout.samples import Sample
from areno.run.algorithm import check_prompt, encode_prompt
from areno.run.display import Display
from areno.run.inputs import (
    open_chat,
    open_sampler,
    open_scorer,
    read_dataset,
    reward_roles,
    with_tool_markup,
)
from areno.run.notices import context_limit, unused_parts
from areno.settings.groups import RewardSettings
from areno.trainer.serving import inference_driver


class BatchInference:
    def __init__(
        self, config: RewardSettings, stack: ExitStack, reward_is_optional: bool = False
    ) -> None:
        """Checks the settings, the rows and the rewards, and loads no weights."""
        display, columns = Display(stderr=True), ColumnMapper(config.column_keys())
        if config.n_samples > 1 and config.sampling_params().is_greedy:
            raise ArenoError("Greedy samples are all the same. Drop --greedy or --n-samples.")
        rows = read_dataset(
            config, config.dataset_path, () if reward_is_optional else ("test", "validation")
        )
        survey = Scan(rows, columns, partial(check_prompt, config))
        if survey.faults:  # a score must cover every row
            raise ArenoError(str(survey.faults[min(survey.faults)]))

        scorer = open_scorer(config, survey.columns, stack, is_optional=reward_is_optional)
        driver = inference_driver(
            config.ckpt,
            config.model_hub,
            runtime=config.runtime_config(),
            max_running_prompts=config.max_running_prompts or 64,
        )
        chat, source = open_chat(driver, config), driver.source
        if survey.uses_tools:
            chat = with_tool_markup(driver, config, chat, display.notice)
        model = build_skeleton(source).config
        limit = min(model.context_len, config.max_context_len or model.context_len) - 1
        for remark in context_limit(config.max_context_len, model.context_len):
            display.notice(remark)
        encode = partial(encode_prompt, config)
        encoder = Encoder(columns, chat, encode, model.vocab_size, limit, "", ANSWER_KEYS)
        examples = [_whole(encoder(rows, index), limit) for index in range(len(rows))]

        roles = reward_roles(config)
        reward_chat = Chat(Source(roles[0].path, source.hub).tokenizer) if roles else None
        sampler = open_sampler(
            config,
            driver,
            chat,
            RewardSources(scorer, reward_chat),
            RewardSources(),
            display.notice,
            stack,
        )
        for example, cause in zip(examples, sampler.unreadable_answers(examples), strict=True):
            if cause:
                raise ArenoError(f"{example.place}: {cause}")
        sampler.try_reward(examples, config.n_samples)
        readers = None if config.agent_fn or reward_is_optional else "rewards can read them"
        for remark in unused_parts(examples, readers):
            display.notice(remark)
        self.rows, self.examples, self.sampler = rows, examples, sampler
        self.chat, self.record_of, self.is_rewarded = chat, sampler.record_of, sampler.rewarded
        self._config, self._stack, self._display = config, stack, display
        self._driver, self._roles = driver, roles

    @cached_property
    def weights_checksum(self) -> int:
        lora = self._driver.config.lora
        adapter = [lora.adapter_path / WEIGHTS_FILE] if lora and lora.adapter_path else []
        return self._driver.source.weights_checksum(*adapter)

    def batches(self, samples_at_once: int, first: int = 0) -> Iterator[list[Sample]]:
        """Loads the model, and yields the samples of the rows from `first` on. A sample's group is
        its row's index."""
        config, sampler, count = self._config, self.sampler, len(self.examples)
        self._stack.enter_context(self._display).doing("sampling", count - first)
        self._stack.enter_context(closing(self._driver)).start()
        for role in self._roles:
            self._driver.ensure_role(role)
        size = max(1, samples_at_once // config.n_samples)
        for start in range(first - first % size, count, size):
            part = self.examples[max(first, start) : start + size]
            params = config.sampling_params().model_copy(
                update={"seed": hash((config.seed, start))}
            )
            fresh = sampler.finish(sampler.begin(part, config.n_samples, params))
            yield [replace(sample, group=sample.example.index) for sample in fresh]
            sampler.reward_manager.check_mostly_scored(at_end=start + size >= count)
            self._display.advance(len(part))


def _whole(example: Example, limit: int) -> Example:
    if example.length > limit:
        raise ArenoError(
            f"{example.place}: the prompt has {example.length} tokens, and at most {limit} fit. "
            "No row is dropped: shorten or remove it, or raise --max-context-len."
        )
    return example
