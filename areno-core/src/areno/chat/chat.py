"""This module turns prompts into token ids, with the tokenizer's chat template."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

from areno.base.errors import ArenoError
from areno.batch.tokens import Image, Marked, ids_of
from areno.chat.images import ImageReader, images_in, read_picture

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Messages = Sequence[Mapping[str, Any]]
Prompt = str | Messages

_KEPT_IMAGES = 16


def as_chat(prompt: Prompt) -> list[Any]:
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(prompt)


class Chat:
    def __init__(
        self,
        tokenizer: "PreTrainedTokenizerBase",
        eos_ids: frozenset[int] = frozenset(),
        image_reader: ImageReader | None = None,
        **template_options: Any,
    ) -> None:
        self.image_reader = image_reader
        self._prepared: dict[tuple[int, int], list[int]] = {}
        self.tokenizer = tokenizer
        self.eos_ids = eos_ids
        self._options = template_options
        self._markers: list[str] = []
        if tokenizer.chat_template:
            # The markers are the special tokens that the template puts around a turn. A prompt that
            # holds one has already been rendered by its author.
            frame = self.render([{"role": "user", "content": "x"}])
            added = tokenizer.added_tokens_decoder.values()
            self._markers = [t.content for t in added if t.special and t.content in frame]

    def as_messages(self, prompt: Prompt) -> Messages | None:
        """Returns `prompt` as messages, taking a string as one user turn. Returns None for a string
        that holds chat markers, or for any string if the model has no template."""
        if not isinstance(prompt, str):
            return prompt
        if not self.tokenizer.chat_template or any(mark in prompt for mark in self._markers):
            return None
        return as_chat(prompt)

    @property
    def template(self) -> str:
        """Returns the text of the chat template that renders tools, or "" if there is none."""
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
            return self.encode_chat(messages, tools)
        # Rendered text already has its start token. A base model's prompt needs one added.
        has_template = bool(self.tokenizer.chat_template)
        return self.tokenizer.encode(str(prompt), add_special_tokens=not has_template)

    def encode_conversation(self, messages: Messages) -> list[int]:
        if self.tokenizer.chat_template:
            return self.encode(self.render(messages, add_generation_prompt=False))
        return self.tokenizer.encode("".join(str(message["content"]) for message in messages))

    def encode_chat(
        self,
        messages: Messages,
        tools: Sequence[Any] | None = None,
        add_generation_prompt: bool = True,
    ) -> list[int]:
        tokens = self.encode(self.render(messages, tools, add_generation_prompt))
        return self.with_images(tokens, list(images_in(messages)))

    def with_images(self, tokens: list[int], sources: Sequence[Any], first: int = 0) -> list[int]:
        """Expands each image placeholder in `tokens`. `first` counts the chat's earlier images."""
        if not sources:
            return tokens
        if not (reader := self.image_reader):
            raise ArenoError("This model takes no images.")
        if (shown := tokens.count(reader.placeholder)) != len(sources):
            raise ArenoError(
                f"The chat has {len(sources)} images, and its text has places for {shown}. Do not "
                f"write {self.tokenizer.decode([reader.placeholder])} in its text."
            )
        images = (self._image_tokens(reader, *each) for each in enumerate(sources, first))
        return [
            new for old in tokens for new in (next(images) if old == reader.placeholder else [old])
        ]

    def _image_tokens(self, reader: ImageReader, number: int, source: Any) -> list[int]:
        picture, digest = read_picture(source)
        if (tokens := self._prepared.get((digest, number))) is None:
            try:
                prepared = reader.prepare(picture, number, self.tokenizer)
            except (ValueError, OSError) as error:
                raise ArenoError(f"An image cannot be prepared: {error}") from error
            size = prepared.tokens.count(mark := reader.placeholder)
            image, offsets = Image(digest, prepared.inputs, size, prepared.grid), iter(range(size))
            tokens = [
                Marked(t, image, next(offsets), None) if t == mark else t for t in prepared.tokens
            ]
            # Recent images are cached, because a chat is rendered again for each of its turns.
            self._prepared = dict([*self._prepared.items()][-_KEPT_IMAGES:]) | {
                (digest, number): tokens
            }
        return tokens

    def encode(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False)

    def render(
        self,
        messages: Messages,
        tools: Sequence[Any] | None = None,
        add_generation_prompt: bool = True,
        options: Mapping[str, Any] | None = None,
    ) -> str:
        """Renders `messages` as text. `add_generation_prompt` opens the assistant's next turn."""
        if not self.tokenizer.chat_template:
            raise ArenoError("The model has no chat template. Give --chat-template, or plain text.")
        try:
            text = self.tokenizer.apply_chat_template(
                [dict(message) for message in messages],
                tokenize=False,
                tools=list(tools) if tools else None,
                add_generation_prompt=add_generation_prompt,
                **{**self._options, **(options or {})},
            )
        except Exception as error:
            raise ArenoError(f"The chat template refused these messages: {error}") from error
        return str(text)

    def decode(self, tokens: Sequence[int], skip_special_tokens: bool = False) -> str:
        return str(self.tokenizer.decode(ids_of(tokens), skip_special_tokens=skip_special_tokens))
