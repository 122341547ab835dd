"""Turns prompts into token ids."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from areno.errors import ArenoError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Messages = Sequence[Mapping[str, Any]]
Prompt = str | Messages


class Chat:
    def __init__(self, tokenizer: "PreTrainedTokenizerBase", **template_options: Any) -> None:
        self.tokenizer = tokenizer
        self._options = template_options
        self._markers: list[str] = []
        if tokenizer.chat_template:
            # The special tokens that the template puts around a turn. Text that holds one of
            # them was rendered by its author.
            frame = self.render([{"role": "user", "content": "x"}])
            added = tokenizer.added_tokens_decoder.values()
            self._markers = [t.content for t in added if t.special and t.content in frame]

    def encode_prompt(self, prompt: Prompt) -> list[int]:
        """A string becomes one user turn, unless it holds chat markers or there is no template."""
        if not isinstance(prompt, str):
            prompt = self.render(prompt)
        elif not self.tokenizer.chat_template:
            return self.tokenizer.encode(prompt)
        elif not any(marker in prompt for marker in self._markers):
            prompt = self.render([{"role": "user", "content": prompt}])
        return self.tokenizer.encode(prompt, add_special_tokens=False)

    def render(self, messages: Messages) -> str:
        if not self.tokenizer.chat_template:
            raise ArenoError("This checkpoint has no chat template. Give prompts as plain text.")
        try:
            text = self.tokenizer.apply_chat_template(
                [dict(message) for message in messages],
                tokenize=False,
                add_generation_prompt=True,
                **self._options,
            )
        except Exception as error:
            raise ArenoError(f"The chat template refused these messages: {error}") from error
        return str(text)

    def decode(self, tokens: Sequence[int], skip_special_tokens: bool = False) -> str:
        return str(self.tokenizer.decode(list(tokens), skip_special_tokens=skip_special_tokens))
