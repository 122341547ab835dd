"""The flags of `areno export`."""

import signal
from pathlib import Path
from typing import Any

import click

from areno.internal import installed, stops_handled_by


@click.command(
    short_help="Write a model for use elsewhere: plain, merged or as GGUF.",
    epilog="\b\nExamples:\n"
    "  areno export runs/first my-model\n"
    "  areno export runs/first my-model --merge --push-to-hub me/my-model\n"
    "  areno export runs/first my-model.gguf --outtype q8_0",
)
@click.argument("adapter", metavar="MODEL")
@click.argument("output", type=click.Path(path_type=Path))
@click.option(
    "--format",
    "kind",
    metavar="hf|gguf",
    help="A Hugging Face folder, or a file for llama.cpp and Ollama. Default: by the suffix.",
)
@click.option("--merge", is_flag=True, help="Add a LoRA adapter into its base. GGUF implies it.")
@click.option("--ckpt", help="The adapter's base model, if it is not where the adapter says.")
@click.option("--quantize", help="Merge into the base in nf4, or none. Default: nf4 if trained so.")
@click.option(
    "--dtype",
    type=click.Choice(["float32", "bfloat16", "float16"]),
    default="float32",
    help="What to merge in and write. Default: float32 for a merge, and otherwise as it is stored.",
)
@click.option(
    "--outtype",
    metavar="f16|q8_0|q4_k_m",
    help="What a GGUF file's matrices are in. q4_k_m needs llama.cpp.  [default: f16]",
)
@click.option(
    "--push-to-hub", metavar="REPOSITORY", help="Also upload it. A new repository is private."
)
@click.pass_context
def export(
    ctx: click.Context, /, adapter: str, output: Path, push_to_hub: str | None, **options: Any
) -> None:
    """Write MODEL to OUTPUT for use elsewhere, with a model card and without optimizer state.

    MODEL is a folder, a hub id, a LoRA adapter or a run's folder.
    """
    from areno_tools.export.hub import push
    from areno_tools.export.writing import ExportOptions, export

    if ctx.get_parameter_source("dtype") == click.core.ParameterSource.DEFAULT:
        options["dtype"] = None
    if not options["kind"]:
        is_format = output.suffix[1:] in installed().names("export_formats")
        options["kind"] = output.suffix[1:] if is_format else "hf"
    with stops_handled_by(signal.default_int_handler):  # so that the scratch folder is removed
        written = export(adapter, output.expanduser(), ExportOptions(**options), click.echo)
    click.echo(f"Saved {output}")
    if push_to_hub:
        click.echo(f"Uploaded {push(written, push_to_hub, click.echo)}")
