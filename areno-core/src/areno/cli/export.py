"""This module defines `areno export`."""

import signal
from pathlib import Path

import click

from areno.base.signals import stops_handled_by


@click.command()
@click.argument("adapter", type=click.Path(path_type=Path))
@click.argument("output", type=click.Path(path_type=Path))
@click.option("--merge", is_flag=True, help="Add the adapter into the weights.  [required]")
@click.option("--ckpt", help="The base model, if it is not where the adapter says.")
@click.option("--quantize", help="Merge into the base in nf4, or none. Default: as it was trained.")
@click.option(
    "--dtype",
    type=click.Choice(["float32", "bfloat16", "float16"]),
    default="float32",
    help="What to merge in and write. 16 bits take half the memory.  [default: float32]",
)
def export(
    adapter: Path, output: Path, merge: bool, ckpt: str | None, quantize: str | None, dtype: str
) -> None:
    """Write the LoRA ADAPTER and its base model to OUTPUT, as one plain checkpoint."""
    if not merge:
        raise click.UsageError("Give --merge. Unmerged, the adapter already loads in peft.")
    import torch

    from areno.checkpoint.merge import export_merged

    with stops_handled_by(signal.default_int_handler):  # so that the scratch folder is removed
        folders = adapter.expanduser(), output.expanduser()
        base = export_merged(*folders, ckpt, quantize, getattr(torch, dtype))
    click.echo(f"Merged {adapter} into {base}.")
    click.echo(f"Saved {output}")
