"""Placeholders that let `areno --help` list the commands without importing them."""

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
report = LazyCommand(
    "report",
    "Print runs' results, and write an HTML page about them.",
    "areno_tools.report.command:report",
)
export = LazyCommand(
    "export",
    "Write a model for use elsewhere: plain, merged or as GGUF.",
    "areno_tools.export.command:export",
)
check = LazyCommand(
    "check", "Say whether this install works, and what is slow.", "areno_tools.diagnose:check"
)
env = LazyCommand("env", "Report versions and hardware.", "areno_tools.diagnose:env")
