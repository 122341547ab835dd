"""Normalization of chats, from the many formats that people write into one.

Datasets, the server and agents all come through here. The forms are OpenAI's (chat completions old
and new, and the Responses API), Anthropic's, ShareGPT's, and those of LLaMA-Factory, ms-swift,
axolotl, TRL and verl. Reading a chat that has already been read changes nothing.
"""

import json
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from itertools import groupby
from typing import Any, NotRequired, TypedDict, cast

from areno.base.errors import ArenoError
from areno.chat.documents import is_attachment, opened
from areno.chat.images import is_visual, kind_of, source_of, with_source
from areno.chat.nesting import shallow, too_deep
from areno.chat.tool_parsers import read_json


class Function(TypedDict):
    name: str
    arguments: dict[str, Any] | str  # text only if it is not a JSON object


class Call(TypedDict):
    type: str
    function: Function
    id: NotRequired[str]


class Message(TypedDict):
    """A message has a field only if it is not empty, because templates test whether a key is there.
    Fields that are not listed here are kept for the template."""

    role: str
    content: str | list[dict[str, Any]]  # a list only if it holds an image or a video
    reasoning_content: NotRequired[str]
    tool_calls: NotRequired[list[Call]]
    tool_call_id: NotRequired[str]
    name: NotRequired[str]
    weight: NotRequired[float]  # left out if it is the usual one: see `weight_of`


Fields = dict[str, Any]

MAX_MESSAGES = 10_000  # some templates scan the whole chat for each message
MAX_WEIGHT = 1_000_000

_ROLES = {
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "model", "bot", "ai"), "assistant"),
    **dict.fromkeys(("observation", "function", "ipython"), "tool"),
    **dict.fromkeys(("tool_response", "tool_result", "function_response"), "tool"),
    "developer": "system",
    "function_call": "tool_call",
}
_ARGUMENT_KEYS = ("arguments", "input", "parameters", "params", "args")
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_WEIGHT_KEYS = ("weight", "loss_weight", "loss", "loss_scale", "train", "training")
_LEADING_THOUGHT = re.compile(r"\s*<think>(.*?)</think>", re.DOTALL)
_SPAN_KEYS = ("train_detail", "training_detail")
_TEXT_PARTS = ("text", "input_text", "output_text", "refusal", "reasoning_text", "summary_text")
# APIs put these fields on the messages that they return, and none is meant for the model.
_BOOKKEEPING = ("id", "type", "status", "annotations", "cache_control", "index")


def weight_of(message: Mapping[str, Any]) -> float:
    """Returns the message's weight in the loss. Only the assistant's messages usually have any."""
    return message.get("weight", float(message["role"] == "assistant"))


def is_message(value: Any) -> bool:
    """Returns whether `value` is plainly a message, and not other data with a key like `from`."""
    role = str(_first(value, "role", "from")).lower() if isinstance(value, Mapping) else None
    is_known = role in (*_ROLES, *_ROLES.values())
    return is_known and not {"content", "value", "tool_calls"}.isdisjoint(value)


def read_chat(written: Iterable[Any]) -> list[Message]:
    chat: list[Fields] = []
    reply_is_open = False  # the last item was a piece of a reply, which the next may continue
    for count, item in enumerate(written, 1):
        if count > MAX_MESSAGES:
            raise ArenoError(f"the chat has over {MAX_MESSAGES:,} messages. Split it.")
        item = item.model_dump() if hasattr(item, "model_dump") else item
        if not isinstance(item, Mapping):
            raise ArenoError(
                f"a message must have a 'role' and a 'content', and one is {item!r:.40}."
            )
        fields, is_piece = _as_message(_present(item))
        for message in _read_message(fields):
            if (is_piece or reply_is_open) and chat and _are_one_reply(chat[-1], message):
                _extend(chat[-1], message)
            else:
                chat.append(message)
        reply_is_open = is_piece and "role" not in item and "from" not in item
    return cast(list[Message], _with_results_in_order(chat))


def read_call(written: Any) -> Call:
    function = written.get("function") or written if isinstance(written, Mapping) else None
    if not (isinstance(function, Mapping) and isinstance(function.get("name"), str)):
        raise ArenoError("a tool call needs a 'name' and 'arguments'.")
    arguments = _first(function, *_ARGUMENT_KEYS) or {}
    if not arguments and (
        other := next((k for k, v in function.items() if v and isinstance(v, Mapping)), None)
    ):
        raise ArenoError(f"a tool call has its arguments under '{other}'. Call that 'arguments'.")
    if isinstance(arguments, str):
        arguments = _json_object(arguments)
    call: Call = {
        "type": "function",
        "function": {"name": function["name"], "arguments": arguments},
    }
    if call_id := _first(written, "call_id", "id"):
        call["id"] = call_id
    return call


def read_tool(written: Mapping[str, Any]) -> Fields:
    """Returns a tool's schema as OpenAI's chat completions write it, and as templates expect it."""
    if "function" in written:
        return dict(written)
    function = {key: value for key, value in written.items() if key not in _BOOKKEEPING}
    if "input_schema" in function:
        function["parameters"] = function.pop("input_schema")
    return {"type": "function", "function": function}


def unpacked(value: Any, key: str) -> Any:
    """Parses `value` if it is a string. Tables and many datasets hold structures as JSON text."""
    if not isinstance(value, str):
        return value
    try:
        parsed = json.loads(value)
    except ValueError as error:
        raise ArenoError(f"'{key}' is not valid JSON: {error}") from error
    except RecursionError as error:
        raise too_deep(f"'{key}'") from error
    return shallow(parsed, f"'{key}'")


def _as_message(item: Fields) -> tuple[Fields, bool]:
    """Gives `item` one of our roles, and says whether it is only a piece of a reply."""
    if "from" in item and "role" not in item:
        item["role"] = item.pop("from")
    if "content" not in item and (key := next(filter(item.__contains__, ("value", "parts")), None)):
        item["content"] = item.pop(key)
    match item.get("role"), item.get("type"):
        case None, "function_call":
            return {"role": "assistant", "tool_calls": [item]}, True
        case None, "function_call_output":
            call_id = {"tool_call_id": item.get("call_id")}
            return {"role": "tool", "content": item.get("output", "")} | call_id, False
        case None, "reasoning":
            parts = item.get("content") or item.get("summary")
            return {"role": "assistant", "reasoning_content": parts}, True
        case str(written), _:
            role = written.strip().lower()
            item["role"] = _ROLES.get(role, role)
        case _:
            raise ArenoError("a message needs a 'role'.")
    if item["role"] != "tool_call":
        return item, item["role"] == "assistant" and item.get("type") == "message"
    calls, thought = item.get("content"), ""
    if isinstance(calls, str) and (found := _LEADING_THOUGHT.match(calls)):
        calls, thought = calls[found.end() :], found[1].strip()
    reasoning = {"reasoning": thought} if thought else {}
    return item | {"role": "assistant", "tool_calls": calls, "content": ""} | reasoning, True


def _read_message(fields: Fields) -> Iterator[Fields]:
    """Yields the message, after the tool results that Anthropic's form puts inside it."""
    role, content = fields.pop("role"), fields.pop("content", None)
    if content is None and role != "assistant":
        raise ArenoError(f"a {role} message needs 'content'.")
    if spans := next(filter(fields.get, _SPAN_KEYS), None):
        raise ArenoError(f"'{spans}' trains part of a message, and only whole ones can be trained.")
    weights = _weights(fields)
    reasoning = list(dict.fromkeys(_text(fields.pop(key, "")) for key in _REASONING_KEYS))
    calls = [call for key in ("tool_calls", "function_call") for call in _calls(fields, key)]
    shown: list[Fields] = []
    results: list[Fields] = []
    for part in _parts(content or fields.pop("refusal", content), role):
        weights |= _weights(part)
        match "thinking" if part.get("thought") else part.get("type"):
            case "thinking" | "reasoning":
                reasoning.append(_text(_first(part, "thinking", "reasoning", "text", "value")))
            case "redacted_thinking":
                fields["redacted_thinking"] = True  # no template shows it, so a run names it
            case "tool_use" | "tool_call" | "function_call":
                calls += _calls(part, "value") or [read_call(part.get("tool_call", part))]
            case "tool_result":
                result = {"role": "tool", "content": _checked_blocks(part.get("content", ""))}
                result |= {
                    "tool_call_id": part.get("tool_use_id"),
                    "is_error": part.get("is_error") or None,
                }
                results += _read_message(result)
            case _:
                shown.append(_shown_part(part))
    yield from results
    if results and not shown:
        return

    others = {key: value for key, value in fields.items() if key not in _BOOKKEEPING}
    others |= {"reasoning_content": "\n".join(filter(None, reasoning)), "tool_calls": calls}
    message = {"role": role, "content": _joined(shown)}
    message |= {key: value for key, value in others.items() if value not in (None, "", [], {})}
    if len(weights) > 1:
        raise ArenoError("a message or its parts give different weights. Give it one.")
    unusual = weights - {weight_of(message)}
    yield message | ({"weight": unusual.pop()} if unusual else {})


def _parts(content: Any, role: str) -> list[Fields]:
    if content is None:
        return []
    parts = content if isinstance(content, list | tuple) else [content]
    are_parts = (parts and all(map(_is_typed_part, parts))) or any(map(is_attachment, parts))
    if role == "tool" and not (isinstance(content, str) or are_parts):
        parts = [json.dumps(content, ensure_ascii=False, default=str)]  # the result is data
    parts = [inner for part in parts for inner in opened(part)]
    return [_present(p) if isinstance(p, Mapping) else {"type": "text", "text": p} for p in parts]


def _checked_blocks(content: Any) -> Any:
    """Refuses a block of an unknown type in Anthropic's tool result, which would pass for data."""
    if isinstance(content, list) and all(isinstance(p, Mapping) and "type" in p for p in content):
        for part in _parts(content, "user"):
            _shown_part(part)
    return content


def _is_typed_part(part: Any) -> bool:
    if not isinstance(part, Mapping):
        return False
    if kind_of(part) == "video":  # a search's result may be of that type, and have a `url`
        return source_of({**part, "url": None, "path": None}) is not None
    return part.get("type") in _TEXT_PARTS or is_visual(part)


def _shown_part(part: Fields) -> Fields:
    """Returns a text part, or a visual part with its source where `source_of` finds it."""
    if is_visual(part):
        if isinstance(source := part.get("source"), Mapping):
            inline = f"data:{source.get('media_type')};base64,{source.get('data')}"
            return with_source(part, source.get("url") or inline)
        return with_source(part, part["value"]) if "value" in part else part
    text = _first(part, "text", "value", "refusal", "content")
    if part.get("type", "text") not in _TEXT_PARTS:
        raise ArenoError(
            f"a part of type '{part['type']}' is not supported, only text, images and video."
        )
    is_data = "type" not in part and part.keys() != {"text"}
    if is_data or not isinstance(text, str | int | float):
        raise ArenoError(
            f"a message's content must be text or typed parts, and one is {part!r:.60}."
        )
    return {"type": "text", "text": str(text)} | (
        {"is_cited": True} if part.get("citations") else {}
    )


def _joined(parts: list[Fields]) -> str | list[Fields]:
    # Anthropic cuts a sentence into parts where a citation starts and ends.
    separator = "" if any([part.pop("is_cited", False) for part in parts]) else "\n"  # noqa: C419
    return parts if any(map(is_visual, parts)) else separator.join(part["text"] for part in parts)


def _text(content: Any) -> str:
    return str(_joined([*map(_shown_part, _parts(content, "assistant"))]))


def _calls(fields: Fields, key: str) -> list[Call]:
    calls = unpacked(fields.pop(key, None) or [], key)
    return [read_call(unpacked(c, key)) for c in (calls if isinstance(calls, list) else [calls])]


def _weights(fields: Fields) -> set[float]:
    """Takes any weight out of `fields`. Several multiply, as a switch and a scale do."""
    given = {key: fields.pop(key) for key in _WEIGHT_KEYS if key in fields}
    for key, value in given.items():
        if not (isinstance(value, int | float) and 0 <= value <= MAX_WEIGHT):
            raise ArenoError(
                f"a message's '{key}' is {value!r:.40}. Give true, false or a number, from 0 to "
                f"{MAX_WEIGHT:,}."
            )
    return {math.prod(map(float, given.values()))} if given else set()


def _are_one_reply(earlier: Fields, later: Fields) -> bool:
    return earlier["role"] == later["role"] == "assistant" and weight_of(earlier) == weight_of(
        later
    )


def _extend(reply: Fields, piece: Fields) -> None:
    for key, value in piece.items():
        adds_up = key in ("content", "reasoning_content", "tool_calls") and reply.get(key)
        reply[key] = reply[key] + value if adds_up else value


def _with_results_in_order(chat: list[Fields]) -> list[Fields]:
    """Sorts each run of results as their calls were made. Most templates show no ids."""
    ordered: list[Fields] = []
    for are_results, run in groupby(chat, lambda message: message["role"] == "tool"):
        calls = ordered[-1].get("tool_calls", ()) if ordered and are_results else ()
        places = {repr(call.get("id")): place for place, call in [*enumerate(calls)][::-1]}
        messages = list(run)
        if all(repr(message.get("tool_call_id", "")) in places for message in messages):
            messages.sort(key=lambda message: places[repr(message["tool_call_id"])])
        ordered += messages
    return ordered


def _json_object(text: str) -> dict[str, Any] | str:
    try:
        value, end = read_json(text)
        json.dumps(value, ensure_ascii=False).encode()  # raises on a lone surrogate
    except ValueError:
        return text
    return value if isinstance(value, dict) and not text[end:].strip() else text


def _present(fields: Mapping[str, Any]) -> Fields:
    """Drops null fields. Arrow gives every message and part the keys of all the others."""
    return {key: value for key, value in fields.items() if value is not None}


def _first(fields: Mapping[str, Any], *keys: str) -> Any:
    return next((fields[key] for key in keys if fields.get(key) is not None), None)
