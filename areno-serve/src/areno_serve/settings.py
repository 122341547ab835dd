"""The settings of `areno serve`. Those that a run also has come from core."""

from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, Field
from pydantic_settings import PydanticBaseSettingsSource

from areno.plugin import NOT_SECRET, Count, EngineSettings, ParallelSettings, Repeated


class ListenerSettings(BaseModel, use_attribute_docstrings=True):
    """Every command that serves has these settings."""

    served_model_name: Annotated[str | None, NOT_SECRET] = None
    """The name in /v1/models. Default: the model's own."""
    host: Annotated[str, NOT_SECRET] = "127.0.0.1"
    """The address to listen on."""
    port: int = Field(8000, ge=0, le=65535)
    """The port to listen on; 0 takes a free one."""
    api_key: str | None = None
    """Require this bearer token."""
    allow_origin: Annotated[Repeated, NOT_SECRET] = ()
    """Let web pages of this origin call the server; * is any. Repeatable."""
    allow_host: Annotated[Repeated, NOT_SECRET] = ()
    """With no key on loopback, also answer under this host name; * is any. Repeatable."""
    fetch_images: bool = False
    """Fetch the image and video URLs that clients send."""
    max_body_mb: Count = 8
    """The largest request, and the largest fetched file, in MiB. A video may need more."""
    default_max_tokens: Count | None = None
    """The longest response, for requests that set no limit. Default: the rest of the context."""
    max_queue: Count = 1024
    """Sequences taken at once; more get a 429, unless they are a request's equal share."""
    drain_timeout_s: float = Field(60.0, ge=0, allow_inf_nan=True)
    """How long a stop waits for requests."""


class ServeConfig(ListenerSettings, ParallelSettings, EngineSettings):
    model_path: str
    """The model: a folder, a hub id with any @REVISION, a LoRA adapter or a run's folder."""
    lora_adapter_path: Path | None = None
    """An adapter for that model."""
    lora_modules: Repeated = ()
    """NAME=PATH: an adapter or a run, for requests whose `model` is NAME. Repeatable."""
    max_running_prompts: Count = 128
    """Sequences generated at once."""

    @classmethod
    def settings_customise_sources(
        cls, *_: Any, **sources: Any
    ) -> tuple[PydanticBaseSettingsSource, ...]:
        """Reads no `ARENO_*` variable. Such variables are for runs, and Kubernetes sets
        `ARENO_PORT` to a URL wherever a service is named areno."""
        return (sources["init_settings"],)
