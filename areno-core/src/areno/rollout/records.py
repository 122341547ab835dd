"""This module builds the records that reward functions receive from a prompt's answers."""

import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from areno.batch.sequences import RolloutSequence
from areno.batch.tokens import ids_of
from areno.chat.chat import Chat, as_chat, prefill_of
from areno.chat.replies import ReplyReader, opens_reasoning
from areno.chat.tool_parsers import ToolCall, ToolParser, choose_parser
from areno.data.examples import Example
from areno.data.layouts import tools_of
from areno.data.rows import Row
from areno.rewards.record import RewardRecord, with_prompt_text

ANSWER_KEYS = ("solutions", "answer")
_MARKER_TOKENS = 32  # more than any marker takes


def answer_of(row: Row) -> Any:
    return row.get("answer") if row.get("solutions") is None else row["solutions"]


class AnswerRecords:
    def __init__(
        self, chat: Chat, parser_name: str | None = None, whole_turn: bool = False
    ) -> None:
        """With `whole_turn`, a record's texts begin with what the prompt wrote of the turn."""
        self._chat, self._whole_turn = chat, whole_turn
        self._parser = choose_parser(chat.template, parser_name)
        self.markers = (self._parser or ToolParser).thinking

    def of(
        self,
        example: Example,
        responses: Sequence[RolloutSequence],
        metadata: Callable[[int], dict[str, int]],
    ) -> Iterator[RewardRecord]:
        """Yields a record for each response. `metadata` is called with the response's index."""
        row, prompt = example.row, ids_of(example.prompt_tokens)
        chat, tools = as_chat(row.get("prompt") or ""), tools_of(row) or []
        prefill, opening = prefill_of(chat), self.opening(example)
        history = chat if prefill is None else chat[:-1]
        is_open = self.markers[0].strip() in opening and self.markers[1] not in opening
        shown = opening if self._whole_turn else ""
        prompt_text = self._chat.decode(prompt)
        for index, response in enumerate(responses):
            completion = self._chat.decode(response.resp_tokens)
            turn = {"role": "assistant", "content": (shown or prefill or "") + response.text}
            record = RewardRecord(
                prompt=row.get("prompt") or "",
                completion=shown + completion,
                rendered_completion=shown + completion,
                final_answer=shown + response.text,
                reply=self._chat.chat_template.bare_reply(response.text, self._parser, is_open),
                answer=answer_of(row),
                messages=[*history, turn],
                tools=tools,
                tool_calls=self._calls(opening + completion, tools),
                tokens=prompt + response.resp_tokens,
                logprobs=[0.0] * len(prompt) + response.resp_logprobs,
                loss_mask=[False] * len(prompt) + [True] * len(response.resp_tokens),
                source_record=row,
                metadata=metadata(index),
            )
            yield with_prompt_text(record, prompt_text.removesuffix(shown))

    def opening(self, example: Example) -> str:
        """Returns what the prompt has written of the turn: a prefill, or the start of reasoning."""
        if prefill := prefill_of(as_chat(example.row.get("prompt") or "")):
            return prefill
        end = self._chat.decode(example.prompt_tokens[-_MARKER_TOKENS:])
        is_open = opens_reasoning(end, self.markers)
        return end[end.rindex(self.markers[0].rstrip()) :] if is_open else ""

    def _calls(self, turn: str, tools: list[Any]) -> list[dict[str, Any]]:
        """Returns the turn's calls as an agent's record has them, even those to unknown tools."""
        if not (self._parser and any(start in turn for start in self._parser.call_starts)):
            return []
        functions = (tool["function"] for tool in tools if isinstance(tool.get("function"), dict))
        schemas = {each.get("name"): each.get("parameters") or {} for each in functions}
        reader = ReplyReader(self._parser, schemas, self.markers, any_tool=True)
        return [
            {"name": part.name, "arguments": json.dumps(part.arguments)}
            for part in reader.feed(turn, last=True)
            if isinstance(part, ToolCall)
        ]
