"""An agent's OpenAI client. Agents' processes import this, so it must not import torch."""

from typing import TYPE_CHECKING, Any

from areno.plugin import import_extra

if TYPE_CHECKING:
    import openai
else:
    openai = import_extra("openai", "An agent")


def new_client(base_url: str, api_key: str, is_async: bool) -> openai.OpenAI | openai.AsyncOpenAI:
    # The proxy is plain HTTP on this machine: it needs no certificates, which are slow to load,
    # and must not go through the user's web proxy. A request waits as long as the model takes.
    kind = openai.DefaultAsyncHttpxClient if is_async else openai.DefaultHttpxClient
    options: dict[str, Any] = {"http_client": kind(verify=False, trust_env=False), "timeout": None}
    client = openai.AsyncOpenAI if is_async else openai.OpenAI
    return client(base_url=base_url, api_key=api_key, **options)


# `openai` imports these modules on first use, which would otherwise happen in every episode.
with openai.OpenAI(base_url="http://127.0.0.1", api_key="none") as _client:
    _ = _client.chat.completions, _client.responses
