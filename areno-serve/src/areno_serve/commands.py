"""The declarations of `areno serve` and `areno online`, whose code is imported when one runs."""

from pathlib import Path

import click

from areno.plugin import SettingsCommand


class _ServingCommand(SettingsCommand):
    def flags(self) -> dict[str, click.Option]:
        flags = super().flags()
        flags["api_key"].envvar = "ARENO_API_KEY"
        if self.name == "serve":
            flags["api_key"].show_envvar = True  # it is the only variable that is read
            flags["model_path"].opts.append("--ckpt")  # as every other command calls the model
        return flags

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """As in vLLM, one --lora-modules may have several values."""
        words: list[str] = []
        for word in args:
            is_further = words[-2:-1] == ["--lora-modules"] and not word.startswith("-")
            words += ["--lora-modules", word] if is_further else [word]
        return super().parse_args(ctx, words)


serve = _ServingCommand(
    "serve",
    "areno_serve.cli:serve",
    "areno_serve.settings:ServeConfig",
    standalone=True,
    params=[click.Option(["--decode-progress-interval-s"], hidden=True)],
    help="Serve a model over the OpenAI and Anthropic APIs.",
    examples=["areno serve --ckpt runs/first --port 8000"],
)
online = _ServingCommand(
    "online",
    "areno_serve.online.settings:start",
    "areno_serve.online.settings:OnlineSettings",
    trains=True,
    params=[click.Argument(["recipe"], type=click.Path(path_type=Path), required=False)],
    help="Serve a model, and train it on its clients' episodes. RECIPE is as for `areno run`.",
    examples=["areno online --ckpt MODEL --api-key KEY --save-path runs/live"],
)
