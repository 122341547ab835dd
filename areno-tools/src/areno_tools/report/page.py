"""The report's HTML page, which holds its data as JSON and needs no other file."""

import base64
import hashlib
import re
from collections.abc import Mapping, Sequence
from importlib import resources
from pathlib import Path
from typing import Any

from areno.plugin import ArenoError, write_file
from areno_tools.report.curves import charts
from areno_tools.report.differences import experiments
from areno_tools.report.runs import NamedRun
from areno_tools.report.samples import shown_samples
from areno_tools.report.summary import strict_json
from areno_tools.report.tables import ending, remarks, tables

PAGE_FILE = "report.html"
MAX_SAMPLE_BYTES = 4_000_000  # for the whole page
# Every release's page begins like this.
_OUR_HEAD = re.compile(
    rb"<!doctype html>.*script-src 'sha256-[^>]*>\s*<title>AReno report</title>", re.DOTALL
)


def page_data(runs: Sequence[NamedRun], summary: Mapping[str, Any]) -> dict[str, Any]:
    """Depends only on what the runs stored, so the same runs give the same page."""
    groups, about = experiments(runs), []
    for run, own in zip(runs, summary["runs"], strict=True):
        samples, total = shown_samples(run, MAX_SAMPLE_BYTES // len(runs))
        about.append(
            {key: own[key] for key in ("name", "state", "step", "time")}
            | {"ending": ending(own), "samples": samples, "logged": total}
            | {"experiment": [run in group for group in groups.values()].index(True)}
        )
    return {
        "key": hashlib.sha256(str(runs[0].id).encode()).hexdigest(),
        "runs": about,
        "experiments": [{"label": k, "settings": _given(group[0])} for k, group in groups.items()],
        "findings": remarks(summary),
        "tables": tables(summary),
        "charts": [*charts([*groups.values()])],
    }


def write_page(data: Mapping[str, Any], output: Path, stale_after_s: float | None = None) -> None:
    """Writes the page, and refuses to overwrite a file that is not an AReno report.

    With `stale_after_s`, the page updates itself in the browser whenever it is written again, and
    warns if that many seconds pass without an update.
    """
    files = resources.files(__package__)
    page, script, style = (
        files.joinpath(f"page.{kind}").read_text("utf-8") for kind in ("html", "js", "css")
    )
    # Only our own script may run, whatever a model wrote. With no "<", data cannot end its tag.
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    payload = strict_json({**data, "stale_after_s": stale_after_s}).replace("<", "\\u003c")
    content = page.format(digest=digest, style=style, data=payload, script=script).encode()
    if not (is_ours := _is_ours(output)) and (output.is_symlink() or output.exists()):
        raise ArenoError(
            f"{output} is not a page that AReno wrote, and is left as it is. Move it, or give "
            "`areno report` another --output."
        )
    if not (is_ours and output.read_bytes() == content):
        write_file(output, content, overwrite=is_ours)


def _is_ours(path: Path) -> bool:
    if path.is_symlink() or not path.is_file():
        return False
    with path.open("rb") as file:
        return bool(_OUR_HEAD.match(file.read(1000)))


def _given(run: NamedRun) -> dict[str, Any]:
    return {k: v for k, v in run.shareable_settings().items() if k in run.given}
