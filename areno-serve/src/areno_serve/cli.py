"""`areno serve`."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, get_args

import click

from areno.internal import AttnBackend, Device, Hub, Precision

Command = Callable[..., None]
_COUNT = click.IntRange(min=1)


def _choice(flag: str, values: Any, text: str) -> Callable[[Command], Command]:
    return click.option(flag, type=click.Choice(get_args(values)), default="auto", help=text)


@click.command(context_settings={"show_default": True})
@click.option("--model-path", required=True, help="A model folder, hub id, LoRA adapter or run.")
@click.option(
    "--lora-adapter-path",
    "adapter",
    type=click.Path(path_type=Path),
    help="An adapter for that model.",
)
@click.option(
    "--model-hub",
    "hub",
    type=click.Choice(get_args(Hub)),
    default="hf",
    help="Where hub ids come from.",
)
@click.option(
    "--served-model-name", "name", help="The name in /v1/models.  [default: --model-path]"
)
@click.option("--host", default="127.0.0.1", help="The address to listen on.")
@click.option("--port", type=click.IntRange(0, 65535), default=8000, help="0 takes a free port.")
@click.option(
    "--api-key", envvar="ARENO_API_KEY", show_envvar=True, help="Require this bearer token."
)
@click.option(
    "--chat-template",
    type=click.Path(path_type=Path),
    help="A Jinja file to use in place of the model's.",
)
@click.option("--system-prompt", help="The system message for chats that have none.")
@click.option(
    "--tool-parser", help="See `areno plugins`.  [default: the one that suits the template]"
)
@click.option("--fetch-images", is_flag=True, help="Fetch the image URLs that clients send.")
@click.option("--disable-thinking", is_flag=True, help="Give the template enable_thinking=False.")
@click.option(
    "--default-max-tokens", type=_COUNT, default=1024, help="For requests that set no limit."
)
@click.option(
    "--max-running-prompts", type=_COUNT, default=128, help="Sequences generated at once."
)
@click.option(
    "--max-queue", type=_COUNT, default=1024, help="Sequences taken at once; more get a 429."
)
@click.option(
    "--max-cache-tokens", type=_COUNT, help="The cache's size. Default: from the free memory."
)
@click.option("--kv-block-size", type=_COUNT, default=16, help="Tokens in a page of the cache.")
@_choice("--device", Device, "auto takes a GPU if there is one.")
@_choice("--dtype", Precision, "auto is bfloat16 on a GPU, and float32 on a CPU.")
@_choice("--attn-backend", AttnBackend, "auto takes flash-attn if it is installed.")
@click.option("--eager-decode", is_flag=True, help="Replay no CUDA graph or other recording.")
@click.option(
    "--drain-timeout-s",
    type=click.FloatRange(min=0),
    default=60.0,
    help="How long a stop waits for requests.",
)
@click.option("--world-size", type=_COUNT, help="Ranks. Default: 1, or all that torchrun started.")
@click.option("--tp-size", type=_COUNT, default=1, help="Ranks that hold one copy of the model.")
def serve(**options: Any) -> None:
    """Serve a model over the OpenAI API."""
    from areno_serve.standalone import run_server

    run_server(**options)
