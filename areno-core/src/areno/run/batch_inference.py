"""Batch inference: samples and scores every row of a dataset once, and trains nothing."""

from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import cached_property, partial

from areno.base.errors import ArenoError
from areno.checkpoint.build import build_skeleton
from areno.data.examples import Encoder, Example
from areno.data.layouts import ColumnMapper
from areno.data.scan import Scan
from areno.lora.plan import WEIGHTS_FILE
from areno.rewards.record import ANSWER_KEYS, RewardRecord
from areno.rollout.samples import Sample
from areno.run.algorithm import check_prompt, encode_prompt
from areno.run.display import Display
from areno.run.inference import inference_driver
from areno.run.inputs import open_collector, open_scorers, read_dataset, reward_roles
from areno.run.notices import context_limit, unused_parts
from areno.settings.groups import RewardSettings
from areno.trainer.role_sources import role_source


class BatchInference:
    def __init__(
        self, config: RewardSettings, stack: ExitStack, reward_is_optional: bool = False
    ) -> None:
        """Checks the settings, the rows and the rewards, and loads no weights."""
        display = Display(stderr=True)
        columns = ColumnMapper(config.column_keys(), as_questions=True)
        if config.n_samples > 1 and config.sampling_params().is_greedy:
            raise ArenoError("Greedy samples are all the same. Drop --greedy or --n-samples.")
        if not config.dataset_path:
            raise ArenoError("This --sample-source reads no dataset, so it can only train.")
        rows = read_dataset(
            config, config.dataset_path, () if reward_is_optional else ("test", "validation")
        )
        scan = Scan(rows, columns, partial(check_prompt, config))
        if scan.faults:  # a score must cover every row
            raise ArenoError(str(scan.faults[min(scan.faults)]))

        scorers = open_scorers(config, scan.columns, (), stack, is_optional=reward_is_optional)
        driver = inference_driver(
            config.ckpt,
            config.model_hub,
            runtime=config.runtime_config(),
            max_running_prompts=config.max_running_prompts or 64,
        )
        roles = [(r, role_source(r, driver.source, driver.config)) for r in reward_roles(config)]
        collector = open_collector(config, driver, scorers, roles, scan.uses_tools, display, stack)
        chat, model = collector.chat, build_skeleton(driver.source).config
        limit = min(model.context_len, config.max_context_len or model.context_len) - 1
        for remark in context_limit(config.max_context_len, model.context_len):
            display.notice(remark)
        encode = partial(encode_prompt, config)
        encoder = Encoder(columns, chat, encode, model.vocab_size, limit, "", ANSWER_KEYS)
        examples = [_whole(encoder(rows, index), limit) for index in range(len(rows))]
        collector.require_scorable(examples, config.n_samples)
        is_unread = collector.source.makes_prompts or reward_is_optional
        for remark in unused_parts(examples, None if is_unread else "rewards can read them"):
            display.notice(remark)
        self.rows, self.examples, self.chat = rows, examples, chat
        self.is_rewarded = bool(collector.rewards.for_training)
        self._config, self._stack, self._display = config, stack, display
        self._driver, self._roles, self._collector = driver, roles, collector

    def record_of(self, sample: Sample) -> RewardRecord:
        """Returns a sample as a reward function would see it, with its reply and its tool calls."""
        whole = replace(sample, failure=None, overran=False)
        return self._collector.rewards.records([whole], {"prompt_index": sample.group})[0]

    @cached_property
    def weights_checksum(self) -> int:
        lora = self._driver.config.lora
        adapter = [lora.adapter_path / WEIGHTS_FILE] if lora and lora.adapter_path else []
        return self._driver.source.weights_checksum(*adapter)

    def load(self, after: "BatchInference | None" = None) -> None:
        """Loads the model in place of `after`'s. A base that the two share is not read again."""
        self._stack.enter_context(closing(self._driver)).start(after._driver if after else None)

    def batches(self, samples_at_once: int, first: int = 0) -> Iterator[list[Sample]]:
        """Loads the model, and yields the samples of the rows from `first` on. A sample's group is
        its row's index."""
        config, collector, count = self._config, self._collector, len(self.examples)
        self._stack.enter_context(self._display).doing("sampling", count - first)
        self.load()
        for role, _ in self._roles:
            self._driver.ensure_role(role)
        size = max(1, samples_at_once // config.n_samples)
        for start in range(first - first % size, count, size):
            part = self.examples[max(first, start) : start + size]
            params = config.sampling_params().model_copy(
                update={"seed": hash((config.seed, start))}
            )
            batch = collector.begin(part, config.n_samples, params)
            yield collector.finish(batch, first_group=part[0].index)
            collector.rewards.check_mostly_scored(at_end=start + size >= count)
            self._display.advance(len(part))


def _whole(example: Example, limit: int) -> Example:
    if example.length > limit:
        raise ArenoError(
            f"{example.place}: the prompt has {example.length} tokens, and at most {limit} fit. "
            "No row is dropped: shorten or remove it, or raise --max-context-len."
            + example.about_images
        )
    return example
