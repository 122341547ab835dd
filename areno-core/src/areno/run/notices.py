"""A run's opening notices: what it will not use, and what looks wrong."""

import shlex
from collections import defaultdict
from collections.abc import Iterator, Sequence

from areno.base.config import ArenoConfig
from areno.base.errors import ArenoError
from areno.chat.chat import Chat
from areno.checkpoint.embeddings import tokens_without_embedding, untrained_tokens
from areno.checkpoint.formats import stored_format
from areno.checkpoint.source import Source
from areno.data.dataset import Dataset
from areno.data.examples import Example
from areno.data.scan import Fault
from areno.nn.lora import LowRank, active
from areno.nn.model import Model
from areno.trainer.memory_advice import Roles

_MOST_CAUSES = 5
_MOST_NAMES = 12


def skipped_rows(dataset: Dataset, verb: str = "Skipping") -> Iterator[str]:
    by_cause: dict[str, list[Fault]] = defaultdict(list)
    for _, fault in sorted(dataset.faults.items()):
        by_cause[fault.cause].append(fault)
    groups = sorted(by_cause.values(), key=len, reverse=True)
    for faults in groups[:_MOST_CAUSES]:
        yield f"{verb} {counted(len(faults))} of {dataset.name}, such as {faults[0]}"
    if rest := sum(map(len, groups[_MOST_CAUSES:])):
        yield f"{verb} {counted(rest)} more of {dataset.name}, for other causes."


def long_rows(dataset: Dataset) -> Iterator[str]:
    if count := dataset.long_rows:
        limit = f"{dataset.encoder.limit} tokens ({dataset.encoder.limit_flag})"
        yield (
            f"Skipping {'about ' * (not dataset.is_counted)}{counted(count)} of {dataset.name}, "
            f"for being longer than {limit}. That leaves {counted(dataset.usable_rows)}. "
            f"One is {dataset.first_long_place}.{dataset.about_images}"
        )


def unused_parts(examples: Sequence[Example], columns_go_to: str | None) -> Iterator[str]:
    """Lists the examples' notes, and the columns that reach no tokens. Those are not listed if
    `columns_go_to` is None, as where an agent makes its own prompts."""
    places: dict[str, list[str]] = defaultdict(list)
    for example in examples:
        for note in example.notes:
            places[note].append(example.place)
    for note, found in places.items():
        yield f"{note} (in {len(found)} of {counted(len(examples))} tried, first {found[0]})."
    columns = [*dict.fromkeys(name for example in examples for name in example.unused_columns)]
    if columns and columns_go_to is not None:
        kind = "columns" if len(columns) > 1 else "column"
        if columns_go_to:
            yield f"Not shown to the model: the {kind} {_names(columns)}. Only {columns_go_to}."
        else:
            yield f"Not used: the {kind} {_names(columns)}."


def overlap(training: Dataset, held_out: Dataset) -> Iterator[str]:
    trained, questions = set(training.questions), held_out.questions
    if count := sum(question in trained for question in questions):
        yield (
            f"Warning: {count} of the {len(questions)} held-out rows of {held_out.name} have a "
            f"prompt that is also in the training rows of {training.name}, so their score will be "
            "too good."
        )


def context_limit(wanted: int | None, context: int) -> Iterator[str]:
    if wanted and wanted > context:
        yield f"Warning: --max-context-len is {wanted}, over the model's {context}, which holds."


def missing_embeddings(source: Source, vocab_size: int, template: str) -> Iterator[str]:
    # Some published tokenizers have spare special tokens that nothing writes.
    spare = {*source.tokenizer.all_special_tokens}
    missing = tokens_without_embedding(source, vocab_size).values()
    if names := [name for name in missing if name not in spare or name in template]:
        yield (
            f"Warning: {source.name} has no embedding for its added tokens {_names(names)}, so a "
            "row with one cannot be used. Give them to --add-tokens."
        )


def implementation(source: Source) -> str:
    own = f"the {source.fallback} fallback" if source.fallback else "its native adapter"
    return f"{source.architecture} runs on {own}."


def quantization(roles: Roles, actor: Source, config: ArenoConfig) -> Iterator[str]:
    """Says what is not quantized as the user may think, and refuses a flag that does nothing."""
    if config.lora:
        return
    if stored := stored_format(actor):
        yield (
            f"{actor.name} is dequantized from {stored.name}, to be trained in full. With "
            "--lora-rank it stays quantized."
        )
    if (name := config.runtime.quantize) not in (None, "none"):
        frozen = [role.name for role, its in roles if not (role.trainable or its.classifier)]
        if not frozen:
            raise ArenoError(
                "--quantize is for frozen models, and this run loads none. Add --lora-rank, or "
                "give the reference as --ref-ckpt."
            )
        yield f"Only the frozen {_names(frozen)} will be in {name}, and not the model that trains."


def unlearnable_stop(source: Source, chat: Chat, model: Model) -> Iterator[str]:
    """Warns of an untrained stop token that a saved adapter or the user's own list leaves out."""
    stop, adapter = chat.chat_template.stop_after(is_call=False), active(model.adapters, "head")
    is_trained = model.head_weight.requires_grad or isinstance(adapter, LowRank)
    if is_trained or model.score or not chat.template:
        return
    if untrained_tokens(source, {*chat.encode(stop)} - {*(adapter.tokens if adapter else ())}):
        yield (
            f"Warning: the embedding of {stop!r}, which ends a turn, looks untrained. LoRA does "
            "not train it, so the model may never learn to stop. Add --lora-trainable-tokens "
            f"{shlex.quote(stop)}, or start from the instruct model."
        )


def counted(count: int, noun: str = "row") -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def _names(names: Sequence[str]) -> str:
    more = f" and {len(names) - _MOST_NAMES} more" * (len(names) > _MOST_NAMES)
    return ", ".join(map(repr, names[:_MOST_NAMES])) + more
