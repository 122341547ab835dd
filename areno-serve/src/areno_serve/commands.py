"""These stand for the commands until one is run."""

from areno.internal import LazyCommand

serve = LazyCommand(
    "serve", "Serve a model over the OpenAI and Anthropic APIs.", "areno_serve.cli:serve"
)
online = LazyCommand(
    "online",
    "Serve a model, and train it on its clients' episodes.",
    "areno_serve.online.cli:online",
)
