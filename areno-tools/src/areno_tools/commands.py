"""The declarations of the commands. A command's own code is imported when it runs."""

from pathlib import Path

import click

from areno.plugin import SettingsCommand

init = SettingsCommand(
    "init",
    "areno_tools.init.command:run",
    "areno_tools.init.settings:InitConfig",
    short_help="Write a recipe that suits a model, its rows and this machine.",
    help="Write a short recipe that suits a model, its rows and this machine.",
    examples=["areno init --ckpt MODEL --dataset-path chats.jsonl", "areno run recipe.toml"],
)
evaluate = SettingsCommand(
    "eval",
    "areno_tools.eval.command:run",
    "areno_tools.eval.settings:EvalConfig",
    params=[click.Option(["--json", "as_json"], is_flag=True, help="Print the results as JSON.")],
    short_help="Score a model on a dataset.",
    help="Score a model on every row of a dataset: the mean reward, its interval, and pass@k.",
    examples=["areno eval --ckpt runs/first --dataset-path test.jsonl --reward math"],
)
chat = SettingsCommand(
    "chat",
    "areno_tools.chat:chat",
    "areno_tools.chat:ChatConfig",
    help="Talk to a model in the terminal. Each line of the input is one message.",
    examples=["areno chat --ckpt runs/first", "echo 'Hello!' | areno chat --ckpt runs/first"],
)
generate = SettingsCommand(
    "generate",
    "areno_tools.generate:generate",
    "areno_tools.generate:GenerateConfig",
    short_help="Write a model's replies to every row of a dataset.",
    help="Write each row of a dataset again, with a model's reply as its `response`.",
    examples=[
        "areno generate --ckpt runs/first --dataset-path new.jsonl --output replies.jsonl",
        "areno generate --ckpt MODEL --dataset-path sums.jsonl --output best.jsonl \\",
        "    --n-samples 8 --reward math --keep-best",
    ],
)


@click.command(short_help="Print runs' results, and write an HTML page about them.")
@click.argument("runs", nargs=-1, required=True, type=click.Path(path_type=Path))
@click.option(
    "--output",
    type=click.Path(path_type=Path, dir_okay=False),
    help="The page to write. Default: report.html, in the run's folder if there is one run.",
)
@click.option("--json", "as_json", is_flag=True, help="Print the results as JSON.")
def report(runs: tuple[Path, ...], output: Path | None, as_json: bool) -> None:
    """Print the results of RUNS, and write one HTML page with their curves and samples."""
    from areno_tools.report.command import report

    report(runs, output, as_json)


@click.command(short_help="Say whether this install works, and what is slow.")
def check() -> None:
    """Say whether this install works, and what is slower than it could be. Exits 1 on a FAIL."""
    from areno_tools.diagnose import check

    check()


@click.command(short_help="Report versions and hardware.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def env(as_json: bool) -> None:
    """Report versions and hardware, for a bug report."""
    from areno_tools.diagnose import env

    env(as_json)
