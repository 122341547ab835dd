"""`areno report`, which prints runs' results and writes their HTML page."""

import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import click

from areno.internal import printable, refuse_inside_run
from areno.plugin import ArenoError
from areno_tools.report.page import PAGE_FILE, page_data, write_page
from areno_tools.report.runs import read_runs
from areno_tools.report.summary import strict_json, summarize
from areno_tools.report.tables import ending, remarks, tables
from areno_tools.stored_run import StoredRun


def report(runs: tuple[Path, ...], output: Path | None, as_json: bool) -> None:
    stored = read_runs(runs)
    summary = summarize(stored)
    click.echo(strict_json(summary, indent=2) if as_json else printable("\n".join(_lines(summary))))
    output = output or (Path() if stored[1:] else runs[0]) / PAGE_FILE
    refuse_inside_run(output)
    if output.name == PAGE_FILE and _is_running(output.parent):
        if [run.folder.resolve() for run in stored] != [output.parent.resolve()]:
            raise ArenoError(f"{output} belongs to a run that is going. Choose another --output.")
        click.echo(f"The run keeps {output} up to date.", err=as_json)
        return
    try:
        write_page(page_data(stored, summary), output)
    except OSError as error:
        advice = "Choose another --output."
        raise ArenoError(f"Cannot write {output}: {error.strerror}. {advice}") from error
    click.echo(f"Wrote {output}", err=as_json)


def _is_running(folder: Path) -> bool:
    try:
        status = StoredRun(folder).status
    except ArenoError:  # it is not a run's folder
        return False
    return status is not None and status.state == "running"


def _lines(summary: Mapping[str, Any]) -> Iterator[str]:
    for run in summary["runs"]:
        when = time.strftime(" Last written %Y-%m-%d %H:%M:%S.", time.localtime(run["time"]))
        yield ending(run) + (when if run["time"] else "")
    yield from (f"- {remark}" for remark in remarks(summary))
    for table in (table for table in tables(summary) if table["rows"]):
        rows = [table["head"], *table["rows"]]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        yield f"\n{table['title']}"
        yield from ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
    yield ""
