"""This module turns chats into training rows, with loss on the replies and their stop tokens.

Each reply follows the very prompt that it would be generated from. Replies share a row where each
prompt continues the turn before it, and otherwise have a row each.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from areno.base.errors import ArenoError
from areno.batch.sequences import TrainSequence
from areno.chat.chat import Chat, Prompt, prefill_of
from areno.chat.coverage import Coverage
from areno.chat.images import images_in
from areno.chat.messages import read_chat, weight_of
from areno.chat.quoting import quote_marks
from areno.chat.replies import opens_reasoning
from areno.chat.reply_text import Reply, read_reply, reply_text
from areno.chat.template import Messages


def is_trained(message: Mapping[str, Any]) -> bool:
    """Returns whether a message is a reply that has a weight and says something."""
    says = str(message["content"]).strip() or {"tool_calls", "reasoning_content"} & message.keys()
    return message["role"] == "assistant" and bool(weight_of(message) and says)


def encode_turns(
    chat: Chat, messages: Messages, tools: Sequence[Any] | None = None, first: int = 0
) -> list[TrainSequence]:
    """Encodes the replies from `first` on, as one row unless the template edits history.

    If a reply's weight is neither 0 nor 1, each row's `advantages` hold its tokens' weights.
    """
    first = max(1, len(read_chat(messages[:first])))
    messages = [_without_stop(chat, message) for message in read_chat(messages)]
    trained = [index for index in range(first, len(messages)) if is_trained(messages[index])]
    if not trained:
        raise ArenoError("no reply with any text follows another message, so nothing is trained.")
    if any(
        weight_of(m) and not is_trained(m) for m in messages[first:] if m["role"] == "assistant"
    ):
        chat.note("Not trained: a reply that is empty")
    if trained[-1] + 1 < len(messages):
        chat.note("Not used: the messages after the last trained reply")

    rows: list[tuple[list[int], list[float]]] = []
    for previous, index in zip([-1, *trained], trained, strict=False):
        tokens, start = _turn(chat, messages[: index + 1], tools, previous + 1)
        weights = [0.0] * start + [weight_of(messages[index])] * (len(tokens) - start)
        if rows and len(last := rows[-1][0]) <= start and tokens[: len(last)] == last:
            weights[: len(last)] = rows.pop()[1]
        rows.append((tokens, weights))
    is_weighted = any(weight_of(messages[index]) != 1 for index in trained)
    return [
        TrainSequence(
            tokens=tokens,
            prompt_mask=[not weight for weight in weights],
            advantages=weights if is_weighted else [],
        )
        for tokens, weights in rows
    ]


def encode_response(
    chat: Chat, prompt: Prompt, response: str, tools: Sequence[Any] | None = None
) -> TrainSequence:
    """Encodes `prompt`, wrapped as for generation, and then `response` and a stop token."""
    messages = chat.as_messages(prompt)
    if messages and prefill_of(messages) is None and response.strip():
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
        for stop in chat.chat_template.stop_marker.finditer(content):
            if not content[stop.end() :].strip():
                return {**message, "content": content[: stop.start()]}
    return message


def _turn(
    chat: Chat, messages: Messages, tools: Sequence[Any] | None, unchecked: int
) -> tuple[list[int], int]:
    """Returns the tokens of the last message after its prompt, and where the message starts.
    No earlier turn has shown the messages from `unchecked` on."""
    history, template = messages[:-1], chat.chat_template
    prompt, markers = chat.render(history, tools), template.thinking
    reply = read_reply(messages[-1], markers, bool(markers and opens_reasoning(prompt, markers)))
    if reply.message.get("reasoning_content") and (thinker := chat.allowed_to_reason()):
        chat, prompt = thinker, thinker.render(history, tools)
    _check(chat, history, reply, tools, unchecked)
    text = reply_text(chat, history, reply, tools, prompt)
    chat.note_quotes(prompt + text)

    head, tokens = chat.encode_rendered(prompt), chat.encode_rendered(prompt + text)
    if tokens[: len(head)] != head:  # a token spans the seam, and generation could not produce it
        tokens = chat.encode_rendered(prompt + quote_marks() + text)
    length = len(tokens) - len(head)
    tokens = chat.with_images(tokens, list(images_in(messages)))
    return tokens, len(tokens) - length


def _check(
    chat: Chat, history: Messages, reply: Reply, tools: Sequence[Any] | None, unchecked: int
) -> None:
    for call in reply.message.get("tool_calls", ()):
        if not isinstance(call["function"]["arguments"], Mapping):
            raise ArenoError("a tool call's 'arguments' is not a valid JSON object.")
    context = Coverage(chat.chat_template, chat.note)
    history = [*history[:unchecked], *map(context.message, history[unchecked:])]
    tools = tools if unchecked else context.tools(tools)
    context.check(prompt := chat.render(history, tools))

    notes: list[str] = []
    own = Coverage(chat.chat_template, notes.append, series="b")
    tagged = replace(reply, message=own.message(reply.message, is_trained=True))
    own.check(reply_text(chat, history, tagged, tools, prompt))
    only_reasons = not (str(reply.message["content"]).strip() or "tool_calls" in reply.message)
    if only_reasons and (notes or not reply.message.get("reasoning_content")):
        raise ArenoError("a reply has no text, and no reasoning that the chat template shows.")
    for note in notes:
        chat.note(note)
