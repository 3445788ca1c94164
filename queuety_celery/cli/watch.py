"""``watch``: follow a run until it ends."""

import math
import time
from contextlib import closing
from datetime import timedelta

import click

from ..admin import Admin
from ..client import Queuety
from ..errors import DatabaseUnavailable
from ..inspection.run_reader import RunReader
from ..inspection.updates import Cursor
from ..model import WorkflowState, WorkflowStatus
from ..values import parsing
from . import output, screens, status
from .app import pass_queuety
from .arguments import Typed, find_run
from .exits import Exit, Failure

_POLL_SECONDS = 0.2
_STATUS_SECONDS = 1


class _Watch:
    def __init__(self, queuety: Queuety, run_id: int, screen: screens.Screen) -> None:
        self._admin = Admin(queuety)
        self._inspector = self._admin.inspector
        self._screen = screen
        self._cursor = Cursor()
        self._seen: object = None
        self._next_status = 0.0
        self.run: WorkflowState = self._admin.status(run_id)

    def look(self) -> bool:
        """Show what is new, and say whether the run is over."""
        reader = self._inspector.run(self.run.workflow_id)
        while True:
            page = reader.news(self._cursor)
            self._cursor = page.cursor
            for update in page.updates:
                if update.event:
                    self._screen.event(update.event)
                else:
                    self._screen.chunk(update)
            if not page.is_full:
                break
        if reader.is_over:
            self.run = self._admin.status(reader.id)
            if (self.run.status, self.run.compensation) != (reader.status, reader.compensation):
                return False
            self._screen.end(self.run, reader.explain())
            return True
        if time.monotonic() >= self._next_status:
            self._show_status(reader)
            self._next_status = time.monotonic() + _STATUS_SECONDS
        return False

    def _show_status(self, reader: RunReader) -> None:
        jobs = reader.jobs(status.MOST_JOBS)
        # The status brings the whole state along, which may be megabytes.
        if (reader.revision, jobs) != self._seen:
            self.run = self._admin.status(reader.id)
            self._seen = (reader.revision, jobs)
        run, branches = self.run, reader.branches if reader.is_live else None
        if branches:
            words = f"{branches.succeeded:,} of {branches.total:,} branches succeeded"
            words += f", {branches.failed:,} failed"
        elif waiting := status.waiting(run):
            words = f"waiting {waiting}"
        elif run.progress is not None:
            words = f"progress {output.compact(run.progress, 200)}"
        else:
            words = status.job_words(jobs[0]) if jobs else ""
        self._screen.status(screens.StatusUpdate(run, reader.explain(), words, branches))


@click.command()
@click.argument("run")
@click.option("--timeout", type=Typed(parsing.length), metavar="TIME", help="Give up after this, as in 5min.")
@click.option("--json", "as_json", is_flag=True, help="Print a JSON object a line, for scripts.")
@pass_queuety
def watch(queuety: Queuety, run: str, timeout: timedelta | None, as_json: bool) -> None:
    """Follow a run live, until it ends."""
    run_id = find_run(queuety, run)
    give_up_at = time.monotonic() + (math.inf if timeout is None else timeout.total_seconds())
    with closing(screens.choose(as_json)) as screen:
        watching, outage = _Watch(queuety, run_id, screen), False
        while True:
            try:
                over, outage = watching.look(), False
            except DatabaseUnavailable as error:
                if time.monotonic() >= give_up_at:
                    raise
                if not outage:
                    output.note(f"{error} Still trying.")
                over, outage = False, True
            if over:
                break
            if timeout is not None and time.monotonic() >= give_up_at:
                raise Failure(
                    f"Gave up after {timeout.total_seconds():g} s. {status.sentence(watching.run)}",
                    Exit.TIMED_OUT,
                )
            Admin(queuety).inspector.wait(_POLL_SECONDS)
    if watching.run.status is not WorkflowStatus.COMPLETED:
        raise Failure(status.sentence(watching.run), Exit.RUN_UNSUCCESSFUL)
