"""Calling conventions of reward functions: ours, TRL's, verl's and OpenRLHF's.

`form_of` picks one from the function's signature, as docs/rewards.md describes.
"""

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, Literal

from areno.base.errors import ArenoError
from areno.chat.chat import as_chat
from areno.rewards.record import RewardRecord, prompt_text_of

Form = Literal["record", "records", "group", "trl", "verl", "openrlhf"]
ONE_BY_ONE: tuple[Form, ...] = ("record", "verl")

_FORMS = (
    "reward_fn(record) -> float, reward_fn(example, completions) -> list[float], or a function "
    "for TRL, verl or OpenRLHF"
)
# `f(completion, answer)` would pass for `f(example, completions)`, and fail obscurely.
_TEXT_NAMES = {"completion", "response", "text", "output"}
_TRL_KEYWORDS = {"prompts", "completions", "completion_ids"}
_ROW_NAMES = {"example", "row", "record", "sample", "item"}


def form_of(function: Callable[..., Any], name: str, columns: Collection[str]) -> Form:
    signature = inspect.signature(function)
    names = list(signature.parameters)
    first, is_for_batch = next(iter(names), ""), not _TRL_KEYWORDS.isdisjoint(names)
    if first == "queries" and _accepts(signature, 3):
        return "openrlhf"
    if "solution_str" in names or (
        names[1:2] == ["ground_truth"] and not is_for_batch and not _accepts(signature, 1)
    ):
        return "verl"
    if first in _TRL_KEYWORDS:
        return "trl"
    if is_for_batch and _takes_any(signature) and first not in _ROW_NAMES:
        # TRL passes columns by name, so `f(answer, completions, **kwargs)` is written for it.
        is_group = names[1:2] == ["completions"] and _accepts(signature, 2)
        is_column = first in columns or signature.parameters[first].default is not signature.empty
        return "group" if is_group and not is_column else "trl"
    if _accepts(signature, 1) and not is_for_batch:
        return "records" if first in ("records", "episodes") else "record"
    if _accepts(signature, 2) and first not in _TEXT_NAMES:
        return "group"
    raise ArenoError(f"The reward {name} takes {signature}. Write {_FORMS}.")


def call_on_sample(function: Callable[..., Any], form: Form, record: RewardRecord) -> Any:
    if form == "record":
        return function(record)
    row = record.source_record
    keywords = {"data_source": row.get("data_source"), "extra_info": row.get("extra_info") or {}}
    keywords["ground_truth"] = row.get("answer", record.answer)  # before any `solutions`
    if "solution_str" in inspect.signature(function).parameters:
        return function(solution_str=record.final_answer, **_accepted(function, keywords))
    return function(record.final_answer, **_accepted(function, keywords))


def call_on_group(
    function: Callable[..., Any],
    form: Form,
    group: Sequence[RewardRecord],
    as_chats: bool,
    columns: Collection[str],
) -> Any:
    texts = [record.final_answer for record in group]
    if form == "records":
        return function(group)
    if form == "group":
        return function(group[0].source_record, texts)
    if form == "openrlhf":
        prompts = [*map(prompt_text_of, group)]
        labels = [r.source_record.get("label") if r.answer is None else r.answer for r in group]
        queries = [prompt + r.completion for prompt, r in zip(prompts, group, strict=True)]
        return function(queries, prompts, labels)
    # A column that only other rows have is None, as `datasets` gives it.
    keys = [
        key for key in (*group[0].source_record, *columns) if key not in ("prompt", "completion")
    ]
    keywords: dict[str, Any] = {key: [r.source_record.get(key) for r in group] for key in keys}
    keywords |= {
        "prompts": [as_chat(r.prompt) if as_chats else r.prompt for r in group],
        "completions": [_after_prompt(r) for r in group] if as_chats else texts,
        "completion_ids": [record.response_tokens for record in group],
        "trainer_state": SimpleNamespace(
            global_step=group[0].metadata.get("steps_done", 0),
            max_steps=group[0].metadata.get("total_steps", 0),
        ),
        "log_metric": _ignore,
        "log_extra": _ignore,
    }
    return function(**_accepted(function, keywords))


def by_sample(result: Any, count: int) -> Any:
    """Turns a group's result into a list, if it is an array or a mapping of lists.

    OpenRLHF's mapping has the reward under `rewards`, and further fields under `extra_logs`.
    """
    if not (isinstance(result, Mapping) and {"rewards", "score"} & result.keys()):
        return plain(result)
    fields = {**result.get("extra_logs", {}), **result}
    fields = {key: plain(value) for key, value in fields.items() if key != "extra_logs"}
    scores = fields.pop("rewards" if "rewards" in fields else "score")
    scores = scores if isinstance(scores, list | tuple) else [scores]

    def own(value: Any, index: int) -> Any:
        return value[index] if isinstance(value, list) and len(value) == count else value

    return [
        {key: own(value, index) for key, value in fields.items()} | {"score": score}
        for index, score in enumerate(scores)
    ]


def plain(value: Any) -> Any:
    """Returns a tensor or an array as a list or a number, and anything else as it is."""
    return value.tolist() if hasattr(value, "tolist") else value


def _after_prompt(record: RewardRecord) -> list[dict[str, Any]]:
    """Returns the completion's messages. For an agent, that is all after its first request."""
    return record.messages[len(record.trace[0].messages or ()) if record.trace else -1 :]


def _ignore(*_: Any, **__: Any) -> None:
    """Stands in for TRL's logging callbacks."""


def _accepted(function: Callable[..., Any], keywords: dict[str, Any]) -> dict[str, Any]:
    signature = inspect.signature(function)
    takes_any = _takes_any(signature)
    return {key: v for key, v in keywords.items() if takes_any or key in signature.parameters}


def _takes_any(signature: inspect.Signature) -> bool:
    return any(each.kind is each.VAR_KEYWORD for each in signature.parameters.values())


def _accepts(signature: inspect.Signature, count: int) -> bool:
    try:
        signature.bind(*[None] * count)
    except TypeError:
        return False
    return True
