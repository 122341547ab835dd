"""Builds the `RewardRecord` that reward functions receive for a sample."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

from areno.batch.tokens import ids_of
from areno.chat.chat import Chat, as_chat, prefill_of
from areno.chat.replies import ReplyReader, opens_reasoning
from areno.chat.tool_parsers import ToolCall, ToolParser
from areno.data.examples import Example
from areno.data.layouts import tools_of
from areno.rewards.record import RewardRecord
from areno.rollout.samples import Sample

_MARKER_TOKENS = 32  # more than any marker takes


class RewardRecords:
    def __init__(
        self, chat: Chat, parser_name: str | None = None, whole_turn: bool = False
    ) -> None:
        """With `whole_turn`, a record's texts begin with what the prompt wrote of the turn."""
        self._chat, self._whole_turn = chat, whole_turn
        self._parser = chat.tool_parser(parser_name)
        self.markers = (self._parser or ToolParser).thinking

    def of(self, group: Sequence[Sample]) -> Iterator[RewardRecord]:
        """Yields a record for each of the samples of one example."""
        example, row = group[0].example, group[0].row
        prompt = ids_of(example.prompt_tokens)
        prompt_text = self._chat.decode(prompt)
        for sample in group:
            if sample.trajectory:
                yield sample.trajectory.record(row)
            else:
                yield self._of_completion(sample, prompt, prompt_text)

    def _of_completion(self, sample: Sample, prompt: list[int], prompt_text: str) -> RewardRecord:
        row, response = sample.row, sample.response
        chat, tools = as_chat(row.get("prompt") or ""), tools_of(row) or []
        prefill, opening = prefill_of(chat), self.opening(sample.example)
        is_open = self.markers[0].strip() in opening and self.markers[1] not in opening
        shown = opening if self._whole_turn else ""
        completion = self._chat.decode(response.resp_tokens)
        turn = {"role": "assistant", "content": (shown or prefill or "") + response.text}
        return RewardRecord.of_row(
            row,
            prompt_text.removesuffix(shown),
            shown + completion,
            final_answer=shown + response.text,
            reply=self._chat.chat_template.bare_reply(response.text, self._parser, is_open),
            messages=[*(chat if prefill is None else chat[:-1]), turn],
            tools=tools,
            tool_calls=self._calls(opening + completion, tools),
            tokens=prompt + response.resp_tokens,
            logprobs=[0.0] * len(prompt) + response.resp_logprobs,
            loss_mask=[False] * len(prompt) + [True] * len(response.resp_tokens),
        )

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
