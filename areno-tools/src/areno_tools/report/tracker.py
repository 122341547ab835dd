"""The tracker that keeps a run's own report.html up to date."""

import time
from collections.abc import Mapping

from areno.plugin import ArenoError, TrackedRun, Tracker
from areno_tools.report.page import PAGE_FILE, page_data, write_page
from areno_tools.report.runs import read_runs
from areno_tools.report.summary import summarize

# Each page is made from the whole logs. Spacing them out keeps the total linear in the run's time.
_LEAST_INTERVAL_S, _MOST_SHARE_OF_TIME = 5, 0.01
_LEAST_STALE_S = 120


class RunPage(Tracker):
    def open(self, run: TrackedRun) -> None:
        self._run, self._folder = run, run.folder.absolute()
        self._due = 0.0  # when the page is next written, by the monotonic clock
        if (self._folder / PAGE_FILE).exists():  # it says how the run ended before
            self._write()

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        if step and time.monotonic() > self._due:
            self._write()

    def close(self) -> None:
        # A run that trained nothing leaves no folder.
        if (self._due or any(self._folder.glob("step_*"))) and self._write(is_last=True):
            self._run.notice(f"Report: {self._run.folder / PAGE_FILE}")

    def _write(self, is_last: bool = False) -> bool:
        start, stale_after_s = time.monotonic(), None
        self._due = start + _LEAST_INTERVAL_S
        try:
            (run,) = read_runs([self._folder])
            if run.id != self._run.id:
                return False
            data = page_data([run], summarize([run]))
            interval = max(_LEAST_INTERVAL_S, (time.monotonic() - start) / _MOST_SHARE_OF_TIME)
            self._due = start + interval
            if not is_last:
                longest_step = max(run.finite("time/step_s").values(), default=0)
                stale_after_s = _LEAST_STALE_S + 3 * (interval + longest_step)
            write_page(data, self._folder / PAGE_FILE, stale_after_s)
        except (ArenoError, OSError) as error:  # the next try may work
            cause = error.strerror if isinstance(error, OSError) else error
            self._run.notice(f"Warning: the report was not written. {cause}")
            return False
        return True
