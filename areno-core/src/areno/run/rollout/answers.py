"""This module builds the records that reward functions receive from a prompt's answers."""

from collections.abc import Callable, Iterator, Sequence

from areno.batch.sequences import RolloutSequence
from areno.batch.tokens import ids_of
from areno.chat.chat import Chat, as_chat
from areno.chat.replies import opens_reasoning, reply_in
from areno.chat.tool_parsers import ToolParser, choose_parser
from areno.rewards.record import RewardRecord
from areno.run.data import Example

_MARKER_TOKENS = 32  # more than any marker takes


class AnswerRecords:
    def __init__(self, chat: Chat) -> None:
        self._chat = chat
        self._markers = (choose_parser(chat.template) or ToolParser).thinking

    def of(
        self,
        example: Example,
        responses: Sequence[RolloutSequence],
        metadata: Callable[[int], dict[str, int]],
    ) -> Iterator[RewardRecord]:
        """Yields a record for each response. `metadata` is called with the response's index."""
        row, prompt = example.row, ids_of(example.prompt_tokens)
        is_open = opens_reasoning(self._chat.decode(prompt[-_MARKER_TOKENS:]), self._markers)
        for index, response in enumerate(responses):
            completion = self._chat.decode(response.resp_tokens)
            yield RewardRecord(
                prompt=row["prompt"],
                completion=completion,
                rendered_completion=completion,
                final_answer=response.text,
                reply=self._reply(completion, response.text, is_open),
                answer=row.get("solutions", row.get("answer")),
                messages=[*as_chat(row["prompt"]), {"role": "assistant", "content": response.text}],
                tokens=prompt + response.resp_tokens,
                logprobs=[0.0] * len(prompt) + response.resp_logprobs,
                loss_mask=[False] * len(prompt) + [True] * len(response.resp_tokens),
                source_record=row,
                metadata=metadata(index),
            )

    def _reply(self, completion: str, text: str, is_open: bool) -> str:
        """Returns the reply without reasoning. `text` lacks markers that are special tokens."""
        reply, end = reply_in(completion, self._markers, is_open), self._markers[1]
        if end in completion and end not in text:
            return self._chat.decode(self._chat.encode(reply), skip_special_tokens=True).strip()
        return reply and reply_in(text, self._markers)
