"""Ollama's built-in chat formats, for tool calls that its template language cannot write."""

from dataclasses import dataclass
from typing import Self

from areno.plugin import ArenoError, Chat

_SYSTEM = "MarkSYSTEMkram"
_CHAT = [{"role": "system", "content": _SYSTEM}, {"role": "user", "content": "Hi"}]


@dataclass(frozen=True)
class ReasoningModes:
    on: Chat
    off: Chat
    is_off_by_default: bool

    @classmethod
    def of(cls, chat: Chat) -> Self:
        options = chat.chat_template.thinking_options
        on, off = (chat.with_options(options.for_effort(each)) for each in ("default", "none"))
        return cls(on, off, chat.render(_CHAT[1:]) == off.render(_CHAT[1:]) != on.render(_CHAT[1:]))


@dataclass(frozen=True)
class Renderer:
    name: str
    parser: str
    call_markup: str  # a text that only a template with these calls has
    thinking: str  # how it renders a system prompt and a question, with thinking on and off
    not_thinking: str

    def matches(self, modes: ReasoningModes) -> bool:
        if self.call_markup not in modes.on.template:
            return False
        bos = modes.on.tokenizer.bos_token or ""
        rendered = [chat.render(_CHAT).removeprefix(bos) for chat in (modes.on, modes.off)]
        return rendered == [self.thinking, self.not_thinking]


_CHATML = (
    f"<|im_start|>system\n{_SYSTEM}<|im_end|>\n<|im_start|>user\nHi<|im_end|>\n"
    "<|im_start|>assistant\n"
)
_GEMMA = f"<|turn>system\n{_SYSTEM}<turn|>\n<|turn>user\nHi<turn|>\n<|turn>model\n"
_GEMMA_THINKING = _GEMMA.replace(_SYSTEM, f"<|think|>\n{_SYSTEM}")

QWEN3_CODER = Renderer("qwen3-coder", "qwen3-coder", "<function=", _CHATML, _CHATML)
QWEN35 = Renderer(
    "qwen3.5", "qwen3.5", "<function=", _CHATML + "<think>\n", _CHATML + "<think>\n\n</think>\n\n"
)
GEMMA4_SMALL = Renderer("gemma4-small", "gemma4", "<|tool_call>", _GEMMA_THINKING, _GEMMA)
GEMMA4_LARGE = Renderer(
    "gemma4-large",
    "gemma4",
    "<|tool_call>",
    _GEMMA_THINKING,
    _GEMMA + "<|channel>thought\n<channel|>",
)


def default_system_prompt(chat: Chat) -> str:
    """Returns the system prompt that the template gives a chat without one, or ""."""
    try:
        before, _, after = chat.render(_CHAT).partition(_SYSTEM)
    except ArenoError:
        return ""
    bare = chat.render(_CHAT[1:])
    has_one = bare.startswith(before) and bare.endswith(after)
    return bare[len(before) : len(bare) - len(after)] if has_one else ""
