"""Tokenization of chats for supervised training, with loss on the replies and their stop tokens.

Each reply follows the very prompt that it would be generated from. Replies share a row where each
prompt continues the turn before it, and otherwise have a row each.

Rendering every prompt whole is quadratic in a chat's length. So a long chat is encoded a turn at a
time, and the joined turns are used only if they equal the last one's whole rendering.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import groupby, pairwise
from typing import Any, NamedTuple

from areno.plugin import ArenoError, Chat, TrainSequence
from areno_algos.reply_text import Messages, Reply, read_reply, reply_text

MAX_CONTEXTS = 256  # replies of one chat whose prompts are rendered whole
_FEW_REPLIES = 16
_OPENING = {"role": "user", "content": "Go on."}

_Weighted = tuple[list[int], list[float]]  # tokens, and their weights in the loss


class _Addition(NamedTuple):
    """The tokens from the end of one trained reply to the end of the next."""

    tokens: list[int]
    weights: list[float]
    notes: list[str]


def is_trained(message: Mapping[str, Any]) -> bool:
    """Returns whether a message is a reply that has a weight and says something."""
    says = str(message["content"]).strip() or {"tool_calls", "reasoning_content"} & message.keys()
    return message["role"] == "assistant" and bool(Chat.weight_of(message) and says)


def encode_turns(
    chat: Chat, messages: Messages, tools: Sequence[Any] | None = None, first: int = 0
) -> list[TrainSequence]:
    """Encodes the replies from `first` on, as one row unless the template edits history.

    If a reply's weight is neither 0 nor 1, each row's `advantages` hold its tokens' weights.
    """
    first = max(1, len(Chat.read_messages(messages[:first])))
    messages = [_without_stop(chat, message) for message in Chat.read_messages(messages)]
    trained = [index for index in range(first, len(messages)) if is_trained(messages[index])]
    if not trained:
        raise ArenoError("no reply with any text follows another message, so nothing is trained.")
    if any(
        Chat.weight_of(m) and not is_trained(m)
        for m in messages[first:]
        if m["role"] == "assistant"
    ):
        chat.note("Not trained: a reply that is empty")
    if trained[-1] + 1 < len(messages):
        chat.note("Not used: the messages after the last trained reply")

    rows = _rows(chat, messages, tools, trained)
    is_weighted = any(Chat.weight_of(messages[index]) != 1 for index in trained)
    return [
        TrainSequence(
            tokens=tokens,
            prompt_mask=[not weight for weight in weights],
            advantages=weights if is_weighted else [],
        )
        for tokens, weights in rows
    ]


def encode_response(
    chat: Chat, prompt: str | Messages, response: str, tools: Sequence[Any] | None = None
) -> TrainSequence:
    """Encodes `prompt`, wrapped as for generation, and then `response` and a stop token."""
    messages = chat.as_messages(prompt)
    if messages and Chat.prefill_of(messages) is None and response.strip():
        turn = {"role": "assistant", "content": response}
        return encode_turns(chat, [*messages, turn], tools, first=len(messages))[0]
    head = chat.encode_prompt(prompt, tools)
    chat.refuse_huge(response)
    stop = chat.encode(chat.chat_template.stop_after(is_call=False))
    return TrainSequence(
        tokens=head + _ended(chat, chat.encode(response), stop), prompt_len=len(head)
    )


def encode_text(chat: Chat, text: str) -> TrainSequence:
    eos = chat.tokenizer.eos_token_id
    return TrainSequence(tokens=_ended(chat, chat.encode_whole(text), [] if eos is None else [eos]))


def _ended(chat: Chat, tokens: list[int], stop: list[int]) -> list[int]:
    """Adds `stop` to `tokens`, unless they have a stop token with only spacing after it."""
    for token in reversed(tokens):
        if token in chat.eos_ids or [token] == stop:
            return tokens
        if chat.decode([token]).strip():
            break
    return tokens + stop


def _without_stop(chat: Chat, message: Mapping[str, Any]) -> Mapping[str, Any]:
    """Drops a stop token that the author has put at the end of a reply. The template adds one."""
    if message["role"] == "assistant" and isinstance(content := message["content"], str):
        end = len(content.rstrip())
        for stop in chat.chat_template.stop_marker.finditer(content):
            if stop.end() >= end:
                return {**message, "content": content[: stop.start()]}
    return message


def _rows(
    chat: Chat, messages: Messages, tools: Sequence[Any] | None, trained: list[int]
) -> list[_Weighted]:
    turns, added = [*pairwise([-1, *trained])], {}
    if len(trained) > _FEW_REPLIES:
        _refuse_long(chat, messages, tools, trained)
        added = {
            i: each for p, i in turns[1:] if (each := _added(chat, messages[p : i + 1], tools))
        }
    rows: list[_Weighted] = []
    contexts = len(turns) - len(added)
    for is_added, group in groupby(turns, lambda turn: turn[1] in added):
        run = [*group]
        if is_added:
            whole = _whole(chat, messages[: run[-1][1] + 1], tools)
            if _extend(chat, rows[-1], [added[index] for _, index in run], *whole):
                continue
            contexts += len(run)
        if contexts > MAX_CONTEXTS:
            raise ArenoError(
                f"the chat template rewrites earlier turns, so over {MAX_CONTEXTS} replies would "
                "each need a context of their own. Split the chat, or give some a weight of 0."
            )
        for previous, index in run:
            tokens, start = _turn(chat, messages[: index + 1], tools, previous + 1)
            weights = [0.0] * start + [Chat.weight_of(messages[index])] * (len(tokens) - start)
            if rows and _continues(rows[-1][0], tokens, start):
                earlier = rows.pop()[1]
                weights[: len(earlier)] = earlier
            rows.append((tokens, weights))
    return rows


def _continues(earlier: list[int], tokens: list[int], start: int) -> bool:
    return len(earlier) <= start and tokens[: len(earlier)] == earlier


def _refuse_long(
    chat: Chat, messages: Messages, tools: Sequence[Any] | None, trained: list[int]
) -> None:
    """Tries ever longer starts of the chat, so that the work depends only on the limit."""
    count = _FEW_REPLIES // 4
    while chat.token_limit and count < len(trained):
        count = min(4 * count, len(trained))
        chat.refuse_long(_whole(chat, messages[: trained[count - 1] + 1], tools)[0])


def _added(chat: Chat, messages: Messages, tools: Sequence[Any] | None) -> _Addition | None:
    """Encodes what follows the reply that `messages` start with, after a stand-in for the chat so
    far. Returns None if the template rewrites that reply, or refuses the stand-in."""
    notes: list[str] = []
    window, tools = [_OPENING, *messages], tools and tools[:1]
    with suppress(ArenoError):
        before, _ = _whole(chat, window[:2], tools)
        tokens, start = _turn(chat.with_options({}, notes.append), window, tools, 2)
        if _continues(before, tokens, start):
            reply = [Chat.weight_of(messages[-1])] * (len(tokens) - start)
            return _Addition(tokens[len(before) :], [0.0] * (start - len(before)) + reply, notes)
    return None


def _extend(
    chat: Chat, row: _Weighted, additions: list[_Addition], whole: list[int], start: int
) -> bool:
    """Appends `additions` to `row`, if that gives the tokens `whole` with a reply at `start`."""
    tokens = [token for each in additions for token in each.tokens]
    if row[0] + tokens != whole or sum(map(bool, additions[-1].weights)) != len(whole) - start:
        return False
    for each in additions:
        row[0].extend(each.tokens)
        row[1].extend(each.weights)
        for note in each.notes:
            chat.note(note)
    return True


def _whole(chat: Chat, messages: Messages, tools: Sequence[Any] | None) -> tuple[list[int], int]:
    """Returns what `_turn` does, and leaves the checks and the notes to it."""
    return _turn(chat.with_options({}, lambda _: None), messages, tools, None)


def _turn(
    chat: Chat, messages: Messages, tools: Sequence[Any] | None, unchecked: int | None
) -> tuple[list[int], int]:
    """Returns the tokens of the last message after its prompt, and where the message starts.
    No earlier turn has shown the messages from `unchecked` on."""
    history, template = messages[:-1], chat.chat_template
    prompt, markers = chat.render(history, tools), template.thinking
    reply = read_reply(
        messages[-1], markers, bool(markers and Chat.opens_reasoning(prompt, markers))
    )
    if reply.message.get("reasoning_content") and (thinker := chat.allowed_to_reason()):
        chat, prompt = thinker, thinker.render(history, tools)
    if unchecked is not None:
        _check(chat, history, reply, tools, unchecked)
    text = reply_text(chat, history, reply, tools, prompt)
    chat.note_quotes(prompt + text)

    head, tokens = chat.encode_rendered(prompt), chat.encode_rendered(prompt + text)
    if tokens[: len(head)] != head:  # a token spans the seam, and generation could not produce it
        tokens = chat.encode_rendered(prompt, text)
    length = len(tokens) - len(head)
    tokens = chat.with_images(tokens, list(Chat.visuals_in(messages)), messages=messages)
    return tokens, len(tokens) - length


def _check(
    chat: Chat, history: Messages, reply: Reply, tools: Sequence[Any] | None, unchecked: int
) -> None:
    for call in reply.message.get("tool_calls", ()):
        if not isinstance(call["function"]["arguments"], Mapping):
            raise ArenoError("a tool call's 'arguments' is not a valid JSON object.")
    context = chat.coverage()
    history = [*history[:unchecked], *map(context.message, history[unchecked:])]
    tools = tools if unchecked else context.tools(tools)
    context.check(prompt := chat.render(history, tools))

    notes: list[str] = []
    own = chat.with_options({}, notes.append).coverage(series="b")
    tagged = replace(reply, message=own.message(reply.message, is_trained=True))
    own.check(reply_text(chat, history, tagged, tools, prompt))
    only_reasons = not (str(reply.message["content"]).strip() or "tool_calls" in reply.message)
    if only_reasons and (notes or not reply.message.get("reasoning_content")):
        raise ArenoError("a reply has no text, and no reasoning that the chat template shows.")
    for note in notes:
        chat.note(note)
