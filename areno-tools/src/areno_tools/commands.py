"""These stand for the commands until one is run."""

from areno.internal import LazyCommand

init = LazyCommand(
    "init", "Write a recipe that suits a model, its rows and this machine.", "areno_tools.init:init"
)
chat = LazyCommand("chat", "Talk to a model in the terminal.", "areno_tools.chat:chat")
generate = LazyCommand(
    "generate",
    "Write a model's replies to every row of a dataset.",
    "areno_tools.generate:generate",
)
