"""`areno generate` writes each row of a dataset again, with a model's reply."""

import json
import math
import zlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self

import click
from pydantic import model_validator

from areno.internal import choice_keys, stored_settings
from areno.plugin import ArenoError, Count, Row
from areno_tools.eval.settings import EvalConfig
from areno_tools.output_file import held_output
from areno_tools.shared_settings import shared_settings

if TYPE_CHECKING:
    from areno.plugin import BatchInference, Chat, Sample

_SAMPLES_AT_ONCE = 256
_LABEL_KEYS = ("label", "kto_tag")
_VERDICTS = ("true", "false", "1", "0", "1.0", "0.0")
_NOT_HERE = (
    "compare",
    "pass_threshold",
    "agent_fn",
    "sample_source",
    "source_params",
    "max_turns",
    "max_episodes",
    "agent_timeout_s",
    "agent_in_process",
    "truncated_reward",
    "failure_reward",
)
# A column of one of these names would be overwritten, or would be trained in place of the reply.
_IN_THE_WAY = {
    *("response", "reward", "finish_reason", "row_index", "generated_by", "generated_with"),
    *("chosen", "rejected", "messages", "conversations", "conversation"),
}
# A file is continued only with the same values of these.
_SHAPE_REPLIES = (
    *("max_new_tokens", "temperature", "top_p", "top_k", "n_samples", "seed"),
    *("system_prompt", "disable_thinking", "chat_template", "add_tool_markup", "tool_parser"),
    *("dtype", "quantize", "reward", "reward_fn_path", "reward_ckpt", "reward_whole_turn"),
    *("reward_label", "max_image_pixels", "max_video_tokens", "max_video_frames"),
)


class GenerateConfig(EvalConfig):
    keys_without_flags: ClassVar = _NOT_HERE

    output: Path
    """The JSONL file to write. If an earlier call was cut short, it is continued."""
    max_new_tokens: Count = 1024
    """The longest response."""
    keep_best: bool = False
    """Keep a row's best sample as `response` and `chosen`, and its worst as `rejected`."""

    @model_validator(mode="after")
    def _check_choice(self) -> Self:
        self.refuse_given("in `areno generate`", *_NOT_HERE)
        if self.keep_best and not (
            self.n_samples > 1 and (self.reward_specs() or self.reward_ckpt)
        ):
            raise ValueError("--keep-best needs a --reward, and --n-samples above 1.")
        return self


def generate(config: GenerateConfig) -> None:
    from areno.internal import as_lines, leaving_out_outputs
    from areno.plugin import BatchInference  # torch

    output = config.output.expanduser()
    with held_output(output) as file, ExitStack() as stack:
        path = output.absolute()  # users' code may change the working folder
        with leaving_out_outputs(output):
            inference = BatchInference(config, stack, reward_is_optional=True)
        origin = _origin(config, inference.weights_checksum)
        done, size = _rows_done(path, inference, config, origin)
        if size < file.tell():
            file.truncate(size)
        if done:
            click.echo(
                f"{output} has {done} of {len(inference.examples)} rows already, which stay."
            )
        ties = 0
        for samples in (
            inference.batches(_SAMPLES_AT_ONCE, done) if done < len(inference.examples) else ()
        ):
            groups = ([*group] for _, group in groupby(samples, lambda sample: sample.group))
            lines = [line for each in groups for line in _lines(each, inference, config, origin)]
            ties += sum(config.keep_best and line["chosen"] == line["rejected"] for line in lines)
            file.write(as_lines(lines))
            file.flush()
    click.echo(f"Wrote {len(inference.examples) - done} rows to {output}")
    if ties:
        click.echo(f"In {ties} of them, no sample was worse than the best, so DPO will skip them.")


def _origin(config: GenerateConfig, weights_checksum: int) -> Row:
    """Returns the columns that say what wrote a row. Text that may not be shared, such as a system
    prompt, counts by a checksum of its stored form, which holds no secret."""
    stored = stored_settings(config)
    shared = shared_settings(stored | {"choices": choice_keys(type(config))})
    keys = config.model_dump(include={*_SHAPE_REPLIES}, exclude_defaults=True)
    chosen = {key: shared[key] for key in keys if key in shared}
    if texts := {key: stored[key] for key in keys if shared.get(key) != stored[key]}:
        chosen["texts"] = f"{zlib.crc32(json.dumps(texts).encode()):08x}"
    chosen["greedy"] = config.sampling_params().greedy
    chosen["weights"] = f"{weights_checksum:08x}"  # a run's name outlives its weights
    settings = " ".join(f"{key}={value}" for key, value in chosen.items())
    return {"generated_by": shared["ckpt"], "generated_with": settings}


def _kept(index: int, inference: "BatchInference", config: GenerateConfig) -> Row:
    """Returns the part of an output row that comes from the dataset."""
    written, read = inference.rows[index], inference.examples[index].row
    if inference.chat.image_reader and inference.examples[index].image_folder:
        written = inference.chat.image_reader.rows.for_json(written)
    in_the_way = _IN_THE_WAY | ({"prompt"} if config.prompt_key not in (None, "prompt") else set())
    if _has_judged_reply(read):  # the label would seem to judge the new reply
        in_the_way |= {*_LABEL_KEYS}
    row = {_aside(k, written) if str(k).lower() in in_the_way else k: v for k, v in written.items()}
    if row.get("prompt") is None:
        row["prompt"] = read["prompt"]
    return row | {"row_index": index}


def _has_judged_reply(row: Row) -> bool:
    """Returns whether a row, with our keys, holds a reply that is labelled good or bad."""
    ends_in_reply = row.get("messages") and row["messages"][-1]["role"] == "assistant"
    has_reply = ends_in_reply or row.get("response") not in (None, "", [])
    return bool(has_reply) and any(
        str(row.get(k)).strip().lower() in _VERDICTS for k in _LABEL_KEYS
    )


def _aside(column: str, row: Row) -> str:
    while column in row:
        column = f"original_{column}"
    return column


def _lines(
    group: Sequence["Sample"], inference: "BatchInference", config: GenerateConfig, origin: Row
) -> Iterator[Row]:
    def reply(sample: "Sample") -> Any:
        chat, text = inference.chat, sample.response.text
        if not (record := inference.record_of(sample)).tool_calls:
            # A template that frames each reply would frame this one again when it is trained on.
            is_framed = any(marker in text for marker in chat.chat_template.reply_frame)
            return record.reply if is_framed else text
        texts = _beside_calls(sample, chat, config.tool_parser)
        made = [{"type": "function", "function": call} for call in record.tool_calls]
        return [{"role": "assistant", **texts, "tool_calls": made}]

    def line(sample: "Sample") -> Row:
        own = {"response": reply(sample), "finish_reason": sample.response.finish_reason}
        reward = (
            {"reward": sample.reward if sample.scored else None} if inference.is_rewarded else {}
        )
        return _kept(sample.group, inference, config) | origin | own | reward

    if not config.keep_best:
        yield from map(line, group)
        return
    # Of equal rewards, a reply that ends is better than one that was cut off.
    best = max(
        group,
        key=lambda s: (s.reward if s.scored else -math.inf, s.response.finish_reason == "stop"),
    )
    worse = (each for each in group if each.reward < best.reward and each.response.text.strip())
    worst = min(worse, key=lambda sample: sample.reward, default=best)  # DPO skips a tie
    yield line(best) | {"chosen": reply(best), "rejected": reply(worst)}


def _beside_calls(sample: "Sample", chat: "Chat", parser_name: str | None) -> dict[str, str]:
    """Returns the text and any reasoning of a reply with tool calls, as a message's fields."""
    from areno.plugin import ReplyReader, ToolCall, as_chat

    parser = chat.tool_parser(parser_name)
    assert parser is not None  # it has found the calls
    is_thinking = chat.opens_reasoning(chat.decode(sample.example.prompt_tokens), parser.thinking)
    reader = ReplyReader(parser, {}, parser.thinking, is_thinking, any_tool=True)
    last = as_chat(sample.example.row["prompt"])[-1]
    if last["role"] == "assistant" and not is_thinking:
        reader.feed(str(last["content"]))  # a prefill stays in the prompt, but may open markup
    parts = reader.feed(chat.decode(sample.response.resp_tokens), last=True)
    texts = [part for part in parts if not isinstance(part, ToolCall)]

    def joined(kind: str) -> str:
        text = "".join(part.text for part in texts if part.kind == kind)
        return chat.chat_template.stop_marker.sub("", text).strip()

    reasoning = joined("reasoning")
    return {"content": joined("content")} | ({"reasoning_content": reasoning} if reasoning else {})


def _rows_done(
    output: Path, inference: "BatchInference", config: GenerateConfig, origin: Row
) -> tuple[int, int]:
    """Returns the number of rows that `output` has in full, and their size in bytes."""
    from areno.internal import as_lines

    each, ends = 1 if config.keep_best else config.n_samples, [0]
    start = as_lines([_kept(0, inference, config) | origin]).removesuffix(b"}\n")
    with output.open("rb") as file:
        for number, raw in enumerate(file):
            is_ours = number or start.startswith(raw) or raw.startswith(start)
            if is_ours and not raw.endswith(b"\n"):
                break
            if not _continues(raw, number // each, inference, config, origin):
                raise ArenoError(
                    f"{output} was not written by this command, from these rows and with these "
                    "weights and these settings. A line's `generated_with` has the settings that "
                    "wrote it. Choose another --output."
                )
            ends.append(ends[-1] + len(raw))
    done = (len(ends) - 1) // each
    return done, ends[done * each]


def _continues(
    raw: bytes, index: int, inference: "BatchInference", config: GenerateConfig, origin: Row
) -> bool:
    with suppress(ValueError, IndexError, TypeError):
        line, kept = json.loads(raw), _kept(index, inference, config) | origin
        keys = "row_index", "generated_with", "prompt"
        wanted = json.loads(json.dumps([kept[key] for key in keys], default=str))
        return ("chosen" in line) == config.keep_best and [*map(dict(line).get, keys)] == wanted
    return False
