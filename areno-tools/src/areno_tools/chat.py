"""`areno chat` talks to a model in the terminal."""

import sys
import termios
import tty
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import TYPE_CHECKING, ClassVar

import click
from pydantic import Field

from areno.internal import printable
from areno.plugin import ArenoError, Chat, Count, EngineSettings, PathOrName, SamplingParams

if TYPE_CHECKING:
    from prompt_toolkit.output import Output

    from areno.internal import EngineService, RequestOutput

_KEYS = "Alt-Enter adds a line, Ctrl-C cuts a reply short, /clear forgets the chat, Ctrl-D leaves."


class ChatConfig(EngineSettings):
    keys_without_flags: ClassVar = ("tool_parser",)

    ckpt: PathOrName
    """The model: a folder, a hub id with any @REVISION, a LoRA adapter or a run's folder."""
    max_new_tokens: Count = 1024
    """The longest reply."""
    temperature: float = Field(0.0, ge=0)
    """Sampling temperature. At 0, the likeliest token is always taken, as in evaluation."""
    top_p: float = Field(1.0, gt=0, le=1)
    """Sample among the likeliest tokens that hold this much probability."""
    seed: int | None = None
    """Seeds the sampling."""


def chat(config: ChatConfig) -> None:
    from areno.plugin import InferenceModel  # it imports torch

    model = InferenceModel(config.ckpt, config)
    template, parser = model.chat, model.chat.tool_parser()
    params = SamplingParams(**config.model_dump(include={*SamplingParams.model_fields}))
    with _input_held() if sys.stdin.isatty() else nullcontext(), model.loaded() as service:
        messages: list[dict[str, str]] = []
        for text in _messages():
            if text.strip() == "/clear":
                messages.clear()
                continue
            asked = [*messages, {"role": "user", "content": text}]
            try:
                reply = _streamed(service, template, template.encode_prompt(asked), params)
            except ArenoError as error:
                click.echo(f"Error: {printable(str(error))} /clear starts a new chat.", err=True)
            else:
                said = template.chat_template.bare_reply(reply, parser)
                messages = [*asked, {"role": "assistant", "content": said}]


def _messages() -> Iterator[str]:
    for text in _typed() if sys.stdin.isatty() else sys.stdin:
        if text.strip() in ("/exit", "/quit"):
            return
        if text.strip():
            yield text.rstrip().lstrip("\r\n").encode(errors="replace").decode()


@contextmanager
def _input_held() -> Iterator[None]:
    """Keeps what is typed or pasted between prompts for the next prompt, and does not echo it."""
    from prompt_toolkit.output import create_output

    output, before = create_output(always_prefer_tty=True), termios.tcgetattr(sys.stdin)
    tty.setcbreak(sys.stdin, termios.TCSANOW)
    _mark_pastes(output)
    try:
        yield
    finally:
        output.disable_bracketed_paste()
        output.flush()
        termios.tcsetattr(sys.stdin, termios.TCSANOW, before)


def _mark_pastes(output: "Output") -> None:
    output.enable_bracketed_paste()
    output.flush()


def _typed() -> Iterator[str]:
    """Yields what is entered at the terminal. The history is in memory, and ends with the chat."""
    from prompt_toolkit import PromptSession
    from prompt_toolkit.key_binding import KeyBindings
    from prompt_toolkit.output import create_output

    keys = KeyBindings()
    keys.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
    # If stdout is redirected, the prompt is drawn on stderr.
    output = create_output(always_prefer_tty=True)
    session = PromptSession[str]("> ", key_bindings=keys, output=output)
    click.echo(_KEYS, err=True)
    with suppress(EOFError):
        while True:
            with suppress(KeyboardInterrupt):  # drops the unsent text, as in a shell
                text = session.prompt()
                _mark_pastes(output)  # a prompt turns that off as it ends
                yield text


def _streamed(
    service: "EngineService", chat: Chat, prompt: list[int], params: SamplingParams
) -> str:
    """Prints a reply as it is generated, and returns it."""
    events: list[RequestOutput | Exception] = []
    tokens: list[int] = []
    detokenizer, unshown = chat.detokenizer(), {*chat.eos_ids, chat.tokenizer.pad_token_id}
    request, has_ended = service.submit(prompt, params, events.append), False
    with suppress(KeyboardInterrupt):
        while not has_ended:
            service.step()
            while events:
                if isinstance(event := events.pop(0), Exception):
                    raise event
                tokens.append(event.token)
                has_ended = event.result is not None
                if event.token not in unshown:
                    click.echo(printable(detokenizer.add(event.token)), nl=False)
    request.abort()
    click.echo(printable(detokenizer.flush()) if has_ended else "")
    return chat.sampled_text(tokens).rstrip("" if has_ended else "\ufffd")
