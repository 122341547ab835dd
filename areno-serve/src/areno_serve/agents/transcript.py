"""An episode's transcript: as a training row, a record for rewards, and text for the log."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from areno.internal import shared_length
from areno.plugin import ArenoError, Chat, RewardEvent, RewardRecord, Row, TrainSequence
from areno_serve.agents.episode import Message, Turn, as_row, join_responses
from areno_serve.agents.types import Claim


@dataclass(frozen=True)
class Transcript:
    """An episode as core's `Trajectory`."""

    turns: Sequence[Turn]
    chat: Chat

    @property
    def prompt(self) -> Any:
        return self.turns[0].messages if self.turns else ""

    def to_row(self) -> TrainSequence:
        return as_row(self.turns)

    def record(self, row: Row) -> RewardRecord:
        return _record_of(row, self.turns, self.chat)

    def log_fields(self) -> dict[str, Any]:
        tools = {"tools": self.turns[0].tools} if self.turns and self.turns[0].tools else {}
        contexts = marked_text(self.turns, self.chat)
        return tools | {"messages": messages_of(self.turns), "contexts": contexts}


def claimed(turns: Sequence[Turn], claims: Iterable[Claim]) -> dict[tuple[int, int], list[Turn]]:
    """Assigns a batch's turns to the samples that claim them. A turn goes to one sample only."""
    free = defaultdict(list)
    for turn in turns:
        free[tuple(turn.response.resp_tokens), tuple(turn.response.resp_logprobs)].append(turn)
    owned = defaultdict(list)
    for prompt, sample, tokens, logprobs in claims:
        if not (same := free[tuple(tokens), tuple(logprobs)]):
            raise ArenoError(
                "run_agent returned a turn that the model did not sample, or the same turn twice. "
                "Give each turn the `response` that it got."
            )
        owned[prompt, sample].append(same.pop(0))
    return owned


def messages_of(turns: Sequence[Turn]) -> list[Message]:
    """Returns all the messages in order. One that a later request sends again is listed once."""
    messages: list[Message] = []
    chats: dict[str | None, Any] = {}  # a trie of the chats. The key None marks where a reply came
    listed: Counter[str] = Counter()
    gists: dict[int, str] = {}  # requests share their messages, so each is read once
    for turn in turns:
        request, node, known = turn.messages, chats, 0
        gists |= {id(each): _gist(each) for each in request if id(each) not in gists}
        sent = [gists[id(message)] for message in request]
        while known < len(sent) and sent[known] in node:
            node, known = node[sent[known]], known + 1
        # An agent may send a reply back in its own words, such as without its reasoning.
        if None in node and known < len(sent) and request[known]["role"] == "assistant":
            listed[sent[known]] += 1
        earlier = Counter({gist: listed[gist] for gist in sent[known:]}) - Counter(sent[:known])
        for index in range(known, len(sent)):
            node = node.setdefault(sent[index], {})
            # What a request ends with is new to the model, even if an earlier one said the same.
            if earlier[sent[index]] and index + 1 < len(sent):
                earlier[sent[index]] -= 1
            else:
                messages.append(request[index])
                listed[sent[index]] += 1
        messages.append(turn.reply)
        listed[reply := _gist(turn.reply)] += 1
        node[None] = node.setdefault(reply, {})
    return messages


def _gist(message: Message) -> str:
    calls = [call["function"] for call in message.get("tool_calls", ())]
    return repr((message["role"], str(message["content"]).strip(), calls))


def _record_of(row: Row, turns: Sequence[Turn], chat: Chat) -> RewardRecord:
    response, messages, trace = join_responses(turns), messages_of(turns), []
    replies = {id(turn.reply): turn for turn in turns}
    called = {c["id"]: c["function"]["name"] for t in turns for c in t.reply.get("tool_calls", ())}
    results: set[tuple[Any, str]] = set()
    for message in messages:
        if turn := replies.get(id(message)):
            # Validation would copy every message of every request.
            trace.append(RewardEvent.model_construct(type="request", messages=turn.messages))
            if message["content"]:
                trace.append(RewardEvent(type="assistant_text", text=message["content"]))
            for call in message.get("tool_calls", ()):
                name = call["function"]["name"]
                arguments = json.dumps(call["function"]["arguments"])
                trace.append(
                    RewardEvent(type="assistant_tool_call", name=name, arguments=arguments)
                )
            trace.append(
                RewardEvent(type="finish", metadata={"reason": turn.response.finish_reason})
            )
        elif (
            message["role"] == "tool"
            and (key := (message.get("tool_call_id"), str(message["content"]))) not in results
        ):
            results.update([key] if key[0] in called else [])  # a rewritten history repeats them
            trace.append(
                RewardEvent(
                    type="tool_result",
                    name=message.get("name", called.get(key[0])),
                    content=message["content"],
                )
            )
    return RewardRecord.of_row(
        row,
        chat.decode(turns[0].prompt_tokens),
        "\n".join(chat.decode(turn.response.resp_tokens) for turn in turns),
        prompt=row["prompt"] if isinstance(row.get("prompt"), str | list) else turns[0].messages,
        final_answer=turns[-1].reply["content"],
        reply=(turns[-1].reply["content"] or "").strip(),
        answer=row.get("answer", row.get("solutions")),
        messages=messages,
        tools=list({json.dumps(tool): tool for turn in turns for tool in turn.tools}.values()),
        trace=trace,
        tool_calls=[
            e.model_dump(include={"name", "arguments"})
            for e in trace
            if e.type == "assistant_tool_call"
        ],
        tool_results=[
            e.model_dump(include={"name", "content"}) for e in trace if e.type == "tool_result"
        ],
        tokens=response.resp_tokens,
        logprobs=response.resp_logprobs,
        loss_mask=[trained for turn in turns for trained in turn.trained()],
    )


def marked_text(turns: Sequence[Turn], chat: Chat) -> list[list[tuple[str, bool]]]:
    """Returns each context as (text, is trained) spans, less any prefix shared with the last."""
    row, contexts = as_row(turns), []
    previous: list[int] = []
    for start, end in row.spans if turns else ():
        shared = min(
            shared_length(previous, row.tokens[start:end]),
            row.prompt_mask.index(False, start) - start,
        )
        runs = groupby(range(start + shared, end), row.loss_mask.__getitem__)
        contexts.append(
            [(chat.decode([row.tokens[i] for i in run]), trained) for trained, run in runs]
        )
        previous = row.tokens[start:end]
    return contexts
