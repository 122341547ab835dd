"""A model's chat format: prompts to token ids, and sampled tokens back to text."""

import copy
import json
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Self

from areno.base.errors import ArenoError
from areno.batch.tokens import about_images, ids_of
from areno.chat.coverage import Coverage, Note
from areno.chat.detokenizer import Detokenizer
from areno.chat.images import ImageExpander, visuals_in
from areno.chat.messages import read_chat, weight_of
from areno.chat.nesting import shallow
from areno.chat.quoting import encode_quoted, quote_marks, unquoted
from areno.chat.replies import opens_reasoning, reasoning_markers
from areno.chat.template import ChatTemplate, Messages
from areno.chat.tool_parsers import Markers, ToolParser, choose_parser

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Prompt = str | Messages

_HUGE_CHARACTERS = 1 << 20


def as_chat(prompt: Prompt) -> list[Any]:
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(prompt)


def prefill_of(messages: Messages) -> str | None:
    """Returns the start of a reply that the prompt ends with, for sampling to continue."""
    last = messages[-1]
    is_prefill = len(messages) > 1 and last["role"] == "assistant" and "tool_calls" not in last
    return last["content"] if is_prefill and isinstance(last["content"], str) else None


class TooLong(ArenoError):
    """A text is so far over the limit that tokenising all of it would waste time and memory."""


class Chat:
    """A tokenizer and its chat template, with what a plugin needs to read chats and replies."""

    # These need no model, so they may be called on the class.
    read_messages = staticmethod(read_chat)
    check_nesting = staticmethod(shallow)
    visuals_in = staticmethod(visuals_in)
    about_images = staticmethod(about_images)
    prefill_of = staticmethod(prefill_of)
    weight_of = staticmethod(weight_of)
    ids_of = staticmethod(ids_of)
    opens_reasoning = staticmethod(opens_reasoning)
    unquoted = staticmethod(unquoted)

    def __init__(
        self,
        tokenizer: "PreTrainedTokenizerBase",
        eos_ids: frozenset[int] = frozenset(),
        image_reader: ImageExpander | None = None,
        **template_options: Any,
    ) -> None:
        self.tokenizer, self.eos_ids, self.image_reader = tokenizer, eos_ids, image_reader
        placeholders: list[int] = []
        with suppress(ArenoError):  # a model whose image processor is missing still reads text
            placeholders = image_reader.placeholders if image_reader else []
        texts = [self.decode([token]) for token in placeholders]
        self.chat_template = ChatTemplate(tokenizer, eos_ids, [*filter(None, texts)])
        # Called with a remark for each part of a chat that does not reach the tokens as written.
        self.note: Note = warnings.warn
        self.token_limit: int | None = None  # a huge text that is over it raises `TooLong`
        self.thinking_disabled = False  # the user has turned it off, and not just the template
        # These are as the flags of the same names.
        self.max_image_pixels: int | None = None
        self.max_video_tokens: int | None = None
        self.max_video_frames: int | None = None
        self._options: Mapping[str, Any] = template_options

    def with_options(self, options: Mapping[str, Any], note: Note | None = None) -> Self:
        """Returns a chat that gives its template `options` too, as one row or request asks."""
        other = copy.copy(self)
        other._options, other.note = {**self._options, **options}, note or self.note
        return other

    def allowed_to_reason(self) -> Self | None:
        """Returns a chat with reasoning on, if only the template's default has it off."""
        if self.thinking_disabled or not (switch := self.chat_template.thinking_switch):
            return None
        if self.chat_template.thinking_options.switches.keys() & self._options.keys():
            return None
        for name, on in switch.items():
            option = f"{name}={json.dumps(on)}"
            self.note(f"Rendered with {option}, to be served so: the replies with reasoning")
        return self.with_options(switch)

    @property
    def template(self) -> str:
        return self.chat_template.text

    @property
    def visual_kinds(self) -> tuple[str, ...]:
        """Returns which of "image" and "video" the model takes."""
        return self.image_reader.kinds if self.image_reader else ()

    def tool_parser(self, name: str | None = None) -> ToolParser | None:
        """Returns the parser called `name`, or else the installed one that suits the template."""
        return choose_parser(self.template, name)

    def reasoning_markers(self, parser: ToolParser | None) -> Markers | None:
        return reasoning_markers(self.template, parser)

    def as_messages(self, prompt: Prompt) -> Messages | None:
        """Returns `prompt` as messages, taking a string as one user turn. Returns None for a string
        that is already rendered, or for any string if the model has no template."""
        if not isinstance(prompt, str):
            return read_chat(prompt)
        if not self.tokenizer.chat_template or self.chat_template.is_rendered(prompt):
            return None
        return as_chat(prompt)

    def encode_prompt(self, prompt: Prompt, tools: Sequence[Any] | None = None) -> list[int]:
        if (messages := self.as_messages(prompt)) is None:
            if tools:
                self.note("Not used: the tools beside a prompt that no template renders")
            # Rendered text already has its start token. A base model's prompt needs one added.
            self.refuse_huge(str(prompt))
            return self.encode(str(prompt)) if self.template else self.encode_whole(str(prompt))
        if not messages:
            raise ArenoError("A chat must have a message.")
        is_prefilled = prefill_of(messages) is not None
        self.check_coverage(messages[: len(messages) - is_prefilled], tools)
        text = self.continued(messages, tools) if is_prefilled else self.render(messages, tools)
        self.note_quotes(text)
        return self.with_images(self.encode_rendered(text), list(visuals_in(messages)), 0, messages)

    def coverage(self, series: str = "a", strict: bool = False) -> Coverage:
        return Coverage(self.chat_template, self.note, series, strict)

    def check_coverage(
        self, messages: Messages, tools: Sequence[Any] | None, strict: bool = False
    ) -> None:
        """Raises if the template drops a vital part of a prompt, and notes any other it drops."""
        coverage = self.coverage(strict=strict)
        coverage.check(self.render([*map(coverage.message, messages)], coverage.tools(tools)))

    def continued(self, messages: Messages, tools: Sequence[Any] | None = None) -> str:
        """Renders `messages`, and leaves the last one open for generation to continue."""
        prefill, markers = str(messages[-1]["content"]), self.chat_template.thinking
        opener = markers[0].strip() if markers else None
        if prefill.strip() and not (opener and prefill.lstrip().startswith(opener)):
            return self.chat_template.render(
                messages, tools, self._options, continue_final_message=True
            )
        # The template would take reasoning that has only begun for an answer.
        prompt = self.render(messages[:-1], tools)
        if markers and opener and opens_reasoning(prompt, markers):
            return prompt + prefill.lstrip().removeprefix(opener).lstrip()
        return self.chat_template.before_reasoning(prompt) + prefill if prefill.strip() else prompt

    def encode_conversation(self, messages: Messages) -> list[int]:
        if self.tokenizer.chat_template:
            return self.encode_rendered(self.render(messages, add_generation_prompt=False))
        return self.tokenizer.encode("".join(str(message["content"]) for message in messages))

    def note_quotes(self, rendered: str) -> None:
        if quote_marks()[0] in rendered:
            self.note("Kept as plain text: the chat template's markers inside a message")

    def with_images(
        self, tokens: list[int], sources: Sequence[Any], first: int = 0, messages: Messages = ()
    ) -> list[int]:
        """Expands the placeholder of each image and video in `tokens`. `first` counts the chat's
        earlier ones. The chat's `messages` give each its kind and its own limits."""
        if not sources:
            return tokens
        if not self.image_reader:
            raise ArenoError("This model takes no images or video.")
        return self.image_reader.expand(self, tokens, sources, first, messages)

    def encode(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False)

    def encode_rendered(self, *parts: str) -> list[int]:
        """Encodes what `render` gave, with quoted markers as plain text. No token spans parts."""
        self.refuse_huge(text := quote_marks().join(parts))
        return encode_quoted(self.tokenizer, text)

    def encode_whole(self, text: str) -> list[int]:
        """Encodes a text of its own, with the tokenizer's start token unless it has one."""
        self.refuse_huge(text)
        tokens, start = self.tokenizer.encode(text), self.tokenizer.bos_token_id
        return tokens[1:] if tokens[:2] == [start, start] else tokens

    def refuse_long(self, tokens: Sequence[int], times: int = 1) -> None:
        if self.token_limit and len(tokens) > times * self.token_limit:
            raise TooLong(f"the chat has over {self.token_limit} tokens.{about_images(tokens)}")

    def refuse_huge(self, text: str) -> None:
        """Raises if the start of a huge text is already over the limit."""
        if self.token_limit and len(text) > _HUGE_CHARACTERS:
            size = 8 * self.token_limit
            while size < len(text):
                if len(self.encode(text[:size])) > self.token_limit + 8:  # a cut may add a few
                    raise TooLong(f"the text has over {self.token_limit} tokens.")
                size *= 4

    def render(
        self,
        messages: Messages,
        tools: Sequence[Any] | None = None,
        add_generation_prompt: bool = True,
    ) -> str:
        """Renders `messages` as text. `add_generation_prompt` opens the assistant's next turn."""
        return self.chat_template.render(
            messages, tools, self._options, add_generation_prompt=add_generation_prompt
        )

    def decode(self, tokens: Sequence[int], skip_special_tokens: bool = False) -> str:
        return decode_with(self.tokenizer, tokens, skip_special_tokens)

    def detokenizer(
        self, continues_text: bool = False, bytes_of: Callable[[int], bytes] | None = None
    ) -> Detokenizer:
        return Detokenizer(self.tokenizer, continues_text, bytes_of)

    def sampled_text(self, tokens: Sequence[int]) -> str:
        """Decodes a response without its end and padding tokens. Other special tokens stay."""
        return decode_with(self.tokenizer, [t for t in tokens if t not in self.eos_ids], None)


def decode_with(tokenizer: Any, tokens: Sequence[int], skip_special_tokens: bool | None) -> str:
    """Decodes `tokens`. If `skip_special_tokens` is None, only padding is skipped."""
    pad = tokenizer.pad_token_id if skip_special_tokens is None else None
    ids = [token for token in ids_of(tokens) if token != pad]
    return str(tokenizer.decode(ids, skip_special_tokens=bool(skip_special_tokens)))
