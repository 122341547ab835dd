"""This module defines `areno report`."""

from pathlib import Path

import click

from areno.run.report.page import write_report


@click.command()
@click.argument("runs", nargs=-1, required=True, type=click.Path(path_type=Path))
@click.option(
    "--output",
    type=click.Path(path_type=Path, dir_okay=False),
    help="The page to write. Default: report.html, in the run's folder if there is one run.",
)
def report(runs: tuple[Path, ...], output: Path | None) -> None:
    """Write one self-contained HTML page with the curves and samples of RUNS."""
    output = output or (runs[0] if len(runs) == 1 else Path()) / "report.html"
    if output.exists() and output.suffix not in (".html", ".htm"):
        raise click.UsageError(f"{output} exists and is not a page. Choose another --output.")
    write_report(runs, output)
    click.echo(f"Wrote {output}")
