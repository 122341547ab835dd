"""Turns prompts into token ids."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

from areno.errors import ArenoError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Messages = Sequence[Mapping[str, Any]]
Prompt = str | Messages


def as_chat(prompt: Prompt) -> list[Any]:
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(prompt)


class Chat:
    def __init__(
        self,
        tokenizer: "PreTrainedTokenizerBase",
        eos_ids: frozenset[int] = frozenset(),
        **template_options: Any,
    ) -> None:
        self.tokenizer = tokenizer
        self.eos_ids = eos_ids
        self._options = template_options
        self._markers: list[str] = []
        if tokenizer.chat_template:
            # The special tokens that the template puts around a turn. Text that holds one of
            # them was rendered by its author.
            frame = self.render([{"role": "user", "content": "x"}])
            added = tokenizer.added_tokens_decoder.values()
            self._markers = [t.content for t in added if t.special and t.content in frame]

    def as_messages(self, prompt: Prompt) -> Messages | None:
        """A string is one user turn, unless it holds chat markers or there is no template."""
        if not isinstance(prompt, str):
            return prompt
        if not self.tokenizer.chat_template or any(mark in prompt for mark in self._markers):
            return None
        return as_chat(prompt)

    @property
    def template(self) -> str:
        """The text of the template that renders tools. Empty if there is none."""
        return self.tokenizer.get_chat_template(tools=[]) if self.tokenizer.chat_template else ""

    @cached_property
    def shows_tools(self) -> bool:
        tool = {
            "name": "probe_tool",
            "description": "",
            "parameters": {"type": "object", "properties": {}},
        }
        try:
            return "probe_tool" in self.render(
                as_chat("x"), [{"type": "function", "function": tool}]
            )
        except ArenoError:
            return False

    def encode_prompt(self, prompt: Prompt, tools: Sequence[Any] | None = None) -> list[int]:
        if (messages := self.as_messages(prompt)) is not None:
            return self.encode(self.render(messages, tools))
        # Rendered text has its own start token; a base model's prompt is given one.
        has_template = bool(self.tokenizer.chat_template)
        return self.tokenizer.encode(str(prompt), add_special_tokens=not has_template)

    def encode_conversation(self, messages: Messages) -> list[int]:
        if self.tokenizer.chat_template:
            return self.encode(self.render(messages, ask=False))
        return self.tokenizer.encode("".join(str(message["content"]) for message in messages))

    def encode(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False)

    def render(
        self,
        messages: Messages,
        tools: Sequence[Any] | None = None,
        ask: bool = True,
        options: Mapping[str, Any] | None = None,
    ) -> str:
        """`ask` ends the text with the prompt for the assistant's next turn."""
        if not self.tokenizer.chat_template:
            raise ArenoError("The model has no chat template. Give --chat-template, or plain text.")
        try:
            text = self.tokenizer.apply_chat_template(
                [dict(message) for message in messages],
                tokenize=False,
                tools=list(tools) if tools else None,
                add_generation_prompt=ask,
                **{**self._options, **(options or {})},
            )
        except Exception as error:
            raise ArenoError(f"The chat template refused these messages: {error}") from error
        return str(text)

    def decode(self, tokens: Sequence[int], skip_special_tokens: bool = False) -> str:
        return str(self.tokenizer.decode(list(tokens), skip_special_tokens=skip_special_tokens))
