"""`areno chat` talks to a model in the terminal."""

import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, ClassVar

import click
from pydantic import Field

from areno.internal import printable
from areno.plugin import ArenoError, Chat, Count, EngineSettings, PathOrName, SamplingParams

if TYPE_CHECKING:
    from areno.internal import EngineService, RequestOutput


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
    with model.loaded() as service:
        messages: list[dict[str, str]] = []
        for line in _lines():
            if line == "/clear":
                messages.clear()
                continue
            asked = [*messages, {"role": "user", "content": line}]
            try:
                reply = _streamed(service, template, template.encode_prompt(asked), params)
            except ArenoError as error:
                click.echo(f"Error: {printable(str(error))} /clear starts a new chat.", err=True)
            else:
                said = template.chat_template.bare_reply(reply, parser)
                messages = [*asked, {"role": "assistant", "content": said}]


def _lines() -> Iterator[str]:
    if is_typed := sys.stdin.isatty():
        with suppress(ImportError):
            import readline  # noqa: F401 (it gives `input` line editing)
        click.echo("/clear forgets the chat, Ctrl-C cuts a reply short, and Ctrl-D leaves.")
    with suppress(EOFError):
        while (line := input("> " if is_typed else "").strip()) not in ("/exit", "/quit"):
            if line:
                yield line.encode(errors="replace").decode()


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
