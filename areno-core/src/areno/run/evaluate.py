"""`areno eval` scores a model once on every row of a dataset."""

import json
from collections import Counter
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from typing import Any

from areno.base.errors import ArenoError
from areno.chat.chat import Chat
from areno.checkpoint.build import build_skeleton
from areno.checkpoint.source import Source
from areno.data.layouts import ColumnMapper
from areno.run.algorithm import check_prompt, encode_prompt
from areno.run.config import EvalConfig
from areno.run.display import Display
from areno.run.estimates import mean_and_interval, pass_at
from areno.run.examples import Encoder, Example
from areno.run.inputs import (
    open_chat,
    open_sampler,
    open_scorer,
    read_dataset,
    reward_roles,
    with_tool_markup,
)
from areno.run.notices import context_limit, unused_parts
from areno.run.rollout.answers import ANSWER_KEYS
from areno.run.rollout.reward_manager import RewardSources
from areno.run.rollout.samples import Sample, sample_metrics
from areno.run.secrets import Secrets
from areno.run.survey import Survey
from areno.trainer.serving import inference_driver

# A rollout has this many samples. Each ends with a few stragglers, so it should be long.
_SAMPLES_AT_ONCE = 1024


def evaluate(config: EvalConfig) -> dict[str, Any]:
    display, columns = Display(stderr=True), ColumnMapper(config.column_keys())
    params = config.sampling_params()
    if config.n_samples > 1 and params.is_greedy:
        raise ArenoError("Greedy samples are all the same. Drop --greedy or --n-samples.")
    if config.output and (config.output.exists() or not config.output.parent.is_dir()):
        raise ArenoError(f"--output {config.output} must be a new file in a folder that exists.")
    rows = read_dataset(config, config.dataset_path, ("test", "validation"))
    survey = Survey(rows, columns, partial(check_prompt, config))
    if survey.faults:  # a score must cover every row
        raise ArenoError(str(survey.faults[min(survey.faults)]))

    with ExitStack() as stack:
        scorer = open_scorer(config, survey.columns, stack)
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
        readers = None if config.agent_fn else "rewards can read them"
        for remark in (*unused_parts(examples, readers), *sampler.remarks(examples)):
            display.notice(remark)
        stack.enter_context(display).doing("evaluating", len(examples))
        stack.enter_context(closing(driver)).start()
        for role in roles:
            driver.ensure_role(role)
        output = (
            stack.enter_context(
                config.output.open("x", encoding="utf-8", errors="backslashreplace")
            )
            if config.output
            else None
        )

        secrets = Secrets(config.model_dump(mode="json"), sampler.secret_arguments())
        samples: list[Sample] = []
        size = max(1, _SAMPLES_AT_ONCE // config.n_samples)
        for start in range(0, len(examples), size):
            part = examples[start : start + size]
            seeded = params.model_copy(update={"seed": hash((config.seed, start))})
            fresh = [
                replace(s, group=start + s.group)
                for s in sampler.finish(sampler.begin(part, config.n_samples, seeded))
            ]
            for sample in fresh if output else ():
                print(
                    json.dumps(secrets.hide(sample.summary(chat)), ensure_ascii=False, default=str),
                    file=output,
                )
            sampler.reward_manager.check_mostly_scored(at_end=start + size >= len(examples))
            samples += fresh
            display.advance(len(part))
    return _results(samples, len(examples), config)


def _whole(example: Example, limit: int) -> Example:
    if example.length > limit:
        raise ArenoError(
            f"{example.place}: the prompt has {example.length} tokens, and at most {limit} fit. "
            "Evaluation drops no row: shorten or remove it, or raise --max-context-len."
        )
    return example


def _results(samples: list[Sample], rows: int, config: EvalConfig) -> dict[str, Any]:
    by_row: dict[int, list[float]] = {}
    for sample in samples:
        if sample.scored:
            by_row.setdefault(sample.group, []).append(sample.reward)
    groups = list(by_row.values())
    mean, interval = mean_and_interval(groups)
    results: dict[str, Any] = {
        key[1:]: value for key, value in sample_metrics(samples, "", True).items()
    }
    results |= {"rows": rows, "scored_rows": len(groups), "samples": len(samples)}
    results["scored_samples"] = sum(map(len, groups))
    results |= {"rewards_mean": mean, "interval_95": interval}
    passed = Counter(
        s.group for s in samples if s.reward >= config.pass_threshold and not s.overran
    )
    counts = [(len(rewards), passed[row]) for row, rewards in by_row.items()]
    for k in sorted({config.n_samples, *(2**n for n in range(config.n_samples.bit_length()))}):
        if chances := [pass_at(k, *count) for count in counts if count[0] >= k]:
            results[f"pass@{k}"] = sum(chances) / len(chances)
    return results
