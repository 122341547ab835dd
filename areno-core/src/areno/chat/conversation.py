"""This module turns chats into training rows, with loss on the assistant's text and end marker.

The code knows no template's markup. A turn is the text that rendering it adds to its generation
prompt, so each turn is trained under the context that it would be generated in.
"""

from collections.abc import Sequence
from typing import Any

from areno.base.errors import ArenoError
from areno.batch.sequences import TrainSequence
from areno.batch.tokens import shared_length
from areno.chat.chat import Chat, Messages, Prompt


def encode_turns(
    chat: Chat, messages: Messages, tools: Sequence[Any] | None = None, first: int = 0
) -> list[TrainSequence]:
    """Encodes the assistant turns from `first` on, as one row unless the template edits history."""
    rows: list[TrainSequence] = []
    for index in range(max(first, 1), len(messages)):
        if messages[index]["role"] != "assistant":
            continue
        tokens, start = _turn(chat, messages[: index + 1], tools)
        mask = [True] * start + [False] * (len(tokens) - start)
        if rows and len(last := rows[-1].tokens) <= start and tokens[: len(last)] == last:
            mask[: len(last)] = rows.pop().prompt_mask
        rows.append(TrainSequence(tokens=tokens, prompt_mask=mask))
    if not rows:
        raise ArenoError("no assistant turn follows another message, so nothing can be trained.")
    return rows


def encode_response(
    chat: Chat, prompt: Prompt, response: str, tools: Sequence[Any] | None = None
) -> TrainSequence:
    """Encodes `prompt`, wrapped as for generation, and then `response` and an end marker."""
    if messages := chat.as_messages(prompt):
        turn = {"role": "assistant", "content": response}
        return encode_turns(chat, [*messages, turn], tools, first=len(messages))[0]
    head = chat.encode_prompt(prompt)
    return TrainSequence(tokens=_ended(chat, head + chat.encode(response)), prompt_len=len(head))


def encode_text(chat: Chat, text: str) -> TrainSequence:
    return TrainSequence(tokens=_ended(chat, chat.tokenizer.encode(text)))


def _ended(chat: Chat, tokens: list[int]) -> list[int]:
    eos = chat.tokenizer.eos_token_id
    return tokens if eos is None or tokens[-1:] == [eos] else [*tokens, eos]


def _turn(chat: Chat, messages: Messages, tools: Sequence[Any] | None) -> tuple[list[int], int]:
    """Returns the tokens up to the last message's end marker, and where that message starts."""
    prompt = chat.encode_chat(messages[:-1], tools)
    tokens = chat.encode_chat(messages, tools, add_generation_prompt=False)
    start = shared_length(prompt, tokens)
    # The two renderings may diverge in the generation prompt, or at a space before the first word.
    history = (
        chat.encode_chat(messages[:-1], tools, add_generation_prompt=False)
        if start < len(prompt)
        else prompt
    )
    if chat.decode(prompt[start : shared_length(history, prompt)]).strip():
        raise ArenoError(
            "this chat template rewrites earlier turns when a reply is added, so the reply cannot "
            "be told from them. Use `prompt` and `response` rows, with the prompt rendered."
        )

    end = next((i + 1 for i in range(start, len(tokens)) if tokens[i] in chat.eos_ids), len(tokens))
    while end > start and tokens[end - 1] not in chat.eos_ids:
        if chat.decode(tokens[end - 1 : end]).strip():
            break
        end -= 1  # drop the separator after the end marker

    reply = chat.decode(tokens[start:end])
    calls = [call.get("function", call) for call in messages[-1].get("tool_calls") or ()]
    names = (chat.decode(chat.encode(call.get("name", ""))).strip() for call in calls)
    if not reply or any(name not in reply for name in names):
        raise ArenoError(
            "this chat template does not show an assistant turn or its tool calls. Write the "
            "calls into `content`, or give a --chat-template that shows them."
        )
    return tokens[:end], start
