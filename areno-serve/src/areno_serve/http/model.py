"""The served model, which turns a conversation into a prompt and a parser for the reply."""

import logging
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import takewhile
from types import MappingProxyType
from typing import Any

from areno.internal import EngineService, TooLong, kind_of, source_of, visual_parts
from areno.plugin import ArenoError, Chat, ReplyReader, ToolParser
from areno_serve.conversation import Conversation
from areno_serve.decoding.grammar_limits import GrammarTrials
from areno_serve.decoding.grammars import Constraint, constraint_for
from areno_serve.decoding.thinking_budget import ThinkingBudget
from areno_serve.decoding.vocabulary import Vocabulary
from areno_serve.errors import ApiError, PromptTooLong
from areno_serve.http.images import MAX_IMAGES, MAX_VIDEOS, visual_data

_USUAL_SWITCHES = ("enable_thinking", "thinking")
VISUAL_SIZES = ("max_image_pixels", "max_video_tokens", "max_video_frames")
_MAX_NOTES = 100


@dataclass(frozen=True)
class PreparedPrompt:
    tokens: list[int]
    conversation: Conversation | None = None
    text: str = ""  # the rendered conversation
    new_reader: Callable[[], ReplyReader] = ReplyReader
    constraint: Constraint | None = None
    markers: frozenset[int] = frozenset()  # special tokens that the reader must see
    one_call_only: bool = False
    thinking_budget: ThinkingBudget | None = None
    may_think: bool = False

    @property
    def affinity_key(self) -> int | None:
        """Returns a key that all turns of a chat share, so that one replica's cache serves them."""
        messages = self.conversation.messages if self.conversation else []
        opening = takewhile(lambda message: message["role"] != "assistant", messages)
        return hash(tuple(str(message["content"]) for message in opening)) if messages else None


class Model:
    def __init__(
        self,
        name: str,
        service: EngineService,
        chat: Chat,
        parser: ToolParser | None,
        fetch_images: bool = False,
        adapter: int = 0,
        max_body_mb: int = 8,
    ) -> None:
        self._fetch_images, self.adapter = fetch_images, adapter
        self.max_body_bytes = max_body_mb << 20
        self.name, self.service, self.chat, self.parser = name, service, chat, parser
        self.vocabulary = Vocabulary(chat, service.vocab_size)
        self.grammar_trials = GrammarTrials()
        self.thinking = chat.reasoning_markers(parser)
        self._noted: set[str] = set()

    def readable(self, conversation: Conversation) -> Conversation:
        return conversation.with_tool_results_of(self.chat.visual_kinds)

    def render(self, conversation: Conversation) -> str:
        """Renders a request, and refuses it if the template would drop a message, call or tool."""
        if (
            reserved := self.chat.chat_template.reserved_options
            & conversation.template_options.keys()
        ):
            param = f"chat_template_kwargs.{min(reserved)}"
            raise ApiError(f"'{param}' cannot be set.", param, "unsupported_parameter")
        for kind in map(kind_of, visual_parts(conversation.messages)):
            if kind not in self.chat.visual_kinds:
                raise ApiError(f"This model takes no {kind}s.", "messages")
        for note in conversation.notes:
            self._note(note)
        tools = conversation.shown_tools
        if tools and not self.chat.chat_template.shows_tools:
            raise ApiError(
                "This model's chat template cannot show tools. Give --add-tool-markup, or "
                "another --chat-template.",
                "tools",
            )
        if tools and not self.parser:
            raise ApiError("No tool parser suits this chat template. Give --tool-parser.", "tools")
        messages, is_open = conversation.messages, conversation.ending == "open message"
        try:
            chat = self.chat.with_options(self._template_options(conversation), self._note)
            if history := messages[:-1] if is_open else messages:
                chat.check_coverage(history, tools, strict=True)
            if is_open:
                return chat.continued(messages, tools)
            return chat.render(messages, tools, conversation.ending == "new reply")
        except ArenoError as error:
            raise ApiError(str(error), "messages") from error

    def _template_options(self, conversation: Conversation) -> dict[str, Any]:
        """Returns a request's options, with what it says of reasoning in the template's terms."""
        template, options = self.chat.chat_template, dict(conversation.template_options)
        own, effort = template.thinking_options, conversation.effort
        for name in _USUAL_SWITCHES:
            if isinstance(options.get(name), bool) and name not in own.switches:
                effort = (effort or "default") if options[name] else "none"
        for name in options:
            if not (template.mentions(name) or name in _USUAL_SWITCHES):
                self._note(f"Not used: the option {name!r:.60}, which the chat template lacks")
        if self.chat.thinking_disabled:  # the template has it off, and no request may turn it on
            return {name: value for name, value in options.items() if name not in own.names}
        if not effort:
            return options
        # A switch that is set by name wins, and so does an effort.
        is_switched = not own.switches.keys().isdisjoint(options)
        chosen = own.for_effort(effort).items()
        return {k: v for k, v in chosen if not (is_switched and k in own.switches)} | options

    def _note(self, note: str) -> None:
        if note not in self._noted and len(self._noted) < _MAX_NOTES:
            self._noted.add(note)
            logging.getLogger("areno").warning("%s (in a request).", note)

    def encode(self, text: str, param: str) -> list[int]:
        """Tokenises `text`. A text that is far too long is refused without tokenising all of it."""
        limit = self.service.longest_sequence
        size, encode = (
            8 * limit,
            self.chat.encode if param == "prompt" else self.chat.encode_rendered,
        )
        while len(tokens := encode(text[:size])) <= limit:
            if size >= len(text):
                return tokens
            size *= 4
        raise PromptTooLong(len(tokens), limit, param, is_exact=size >= len(text))

    def tokens(self, conversation: Conversation, text: str) -> list[int]:
        """Returns the token ids of `conversation`, which was rendered as `text`."""
        return self.with_images(self.encode(text, "messages"), conversation)

    def with_images(
        self,
        tokens: list[int],
        conversation: Conversation,
        first: int = 0,
        is_limited: bool = True,
        sizes: Mapping[str, int | None] = MappingProxyType({}),
    ) -> list[int]:
        """Fills the placeholders in `tokens` with the images and videos from `first` on. `sizes`
        replaces the chat's values of `VISUAL_SIZES`."""
        parts = visual_parts(conversation.messages)[first:]
        counts = Counter(map(kind_of, parts))
        if is_limited and (counts["image"] > MAX_IMAGES or counts["video"] > MAX_VIDEOS):
            limits = f"{MAX_IMAGES} images and {MAX_VIDEOS} videos"
            raise ApiError(f"A request may have {limits}.", "messages")
        chat = self.chat.with_options({}, self._note)
        chat.token_limit = self.service.longest_sequence
        for name in sizes.keys() & VISUAL_SIZES:
            setattr(chat, name, sizes[name])
        try:
            data = [
                visual_data(source_of(part), self._fetch_images, self.max_body_bytes)
                for part in parts
            ]
            return chat.with_images(tokens, data, first, conversation.messages)
        except TooLong as error:
            raise PromptTooLong(
                chat.token_limit + 1, chat.token_limit, "messages", False, f" {error}"
            ) from error
        except ArenoError as error:
            raise ApiError(str(error), "messages") from error

    def prompt(self, conversation: Conversation, text: str, tokens: list[int]) -> PreparedPrompt:
        """Prepares a prompt, with the reader and the constraint for its reply.

        `text` is the rendered conversation. Its end shows whether the reasoning is still open.
        """
        thinking = self.thinking
        if thinking and text.rstrip().endswith(thinking[1]):  # the template has closed it
            thinking = None
        is_thinking = thinking is not None and Chat.opens_reasoning(text, thinking)
        if thinking and conversation.ending == "open message":
            begun = str(conversation.messages[-1]["content"])
            is_thinking |= thinking[0].strip() in begun and thinking[1] not in begun
        schemas = {tool.name: tool.parameters for tool in conversation.callable_tools}
        markers = [*(thinking or ()), *(self.parser.hidden_markers if self.parser else ())]
        if self.parser and schemas:
            markers += [*self.parser.call_starts, self.parser.call_end, *self.parser.inner_markers]
            markers += self.parser.around_calls
        added = self.vocabulary.added.items()
        return PreparedPrompt(
            tokens,
            conversation,
            text,
            partial(ReplyReader, self.parser, schemas, thinking, is_thinking),
            constraint_for(
                conversation,
                self.parser,
                self.vocabulary,
                self.grammar_trials,
                thinking,
                is_thinking,
            ),
            frozenset(token for name, token in added if any(name in each for each in markers)),
            # A template that shows one call a turn could not take a second back as history.
            not (
                conversation.parallel_tool_calls
                and self.parser
                and self.parser.call_separator is not None
            ),
            self._budget(conversation.thinking_budget, thinking, is_thinking),
            thinking is not None,
        )

    def _budget(
        self, tokens: int | None, markers: tuple[str, str] | None, is_thinking: bool
    ) -> ThinkingBudget | None:
        if tokens is None or markers is None:
            return None
        vocabulary, may_reopen = self.vocabulary, bool(self.parser and self.parser.hidden_markers)
        end_tokens = vocabulary.encode(markers[1])
        return ThinkingBudget(tokens, markers, end_tokens, vocabulary, is_thinking, may_reopen)
