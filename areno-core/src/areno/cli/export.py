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
def export(adapter: Path, output: Path, merge: bool, ckpt: str | None) -> None:
    """Write the LoRA ADAPTER and its base model to OUTPUT, as one plain checkpoint."""
    if not merge:
        raise click.UsageError("Give --merge. Unmerged, the adapter already loads in peft.")
    from areno.checkpoint.merge import export_merged

    with stops_handled_by(signal.default_int_handler):  # so that the scratch folder is removed
        export_merged(adapter.expanduser(), output.expanduser(), ckpt)
    click.echo(f"Saved {output}")
