"""``watch``: follow a run until it ends."""

import math
import time
from contextlib import closing

import click

from ..client import Queuety
from ..engine.transaction.view import View
from ..errors import DatabaseUnavailable
from ..inspection import following, reading
from ..model import WorkflowState, WorkflowStatus
from . import explain, output, screens
from .app import pass_queuety
from .arguments import find_run
from .exits import Exit, Failure

_POLL_SECONDS = 0.2
_STANDING_SECONDS = 1


class _Watch:
    def __init__(self, queuety: Queuety, run_id: int, screen: screens.Screen) -> None:
        self._queuety = queuety
        self._screen = screen
        self._follower = following.Follower()
        self._seen: object = None
        self._next_standing = 0.0
        self.run: WorkflowState = queuety.workflow_status(run_id)

    def look(self) -> bool:
        """Show what is new, and say whether the run is over."""
        view = self._queuety._engine.view(self.run.workflow_id)
        for news in self._follower.news(view):
            if isinstance(news, following.Chunk):
                self._screen.chunk(news)
            else:
                self._screen.event(news)
        if reading.is_over(view.run.status, view.run.compensation):
            self.run = self._queuety.workflow_status(view.run.id)
            return (self.run.status, self.run.compensation) == (view.run.status, view.run.compensation)
        if time.monotonic() >= self._next_standing:
            self._show_standing(view)
            self._next_standing = time.monotonic() + _STANDING_SECONDS
        return False

    def _show_standing(self, view: View) -> None:
        jobs = following.jobs_at_work(view, self._queuety.app.conf.task_default_queue)
        if (view.run.revision, jobs) == self._seen:
            return  # the status brings the whole state along, which may be megabytes
        self.run = run = self._queuety.workflow_status(view.run.id)
        self._seen = (view.run.revision, jobs)
        fan = view.run.visit.fan if view.run.live else None
        if fan:
            words = f"{fan.succeeded:,} of {fan.total:,} branches succeeded, {fan.failed:,} failed"
        elif waiting := explain.waiting(run):
            words = f"waiting {waiting}"
        elif run.progress is not None:
            words = f"progress {output.compact(run.progress, 200)}"
        else:
            words = explain.job_words(jobs[0]) if jobs else ""
        self._screen.standing(screens.Standing(run, words, fan))


@click.command()
@click.argument("run")
@click.option("--timeout", type=click.IntRange(0, 10**9), metavar="SECONDS", help="Give up after this long.")
@click.option("--json", "as_json", is_flag=True, help="Print a JSON object a line, for scripts.")
@pass_queuety
def watch(queuety: Queuety, run: str, timeout: int | None, as_json: bool) -> None:
    """Follow a run live, until it ends."""
    run_id = find_run(queuety, run)
    give_up_at = time.monotonic() + (math.inf if timeout is None else timeout)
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
            if time.monotonic() >= give_up_at:
                raise Failure(f"Gave up after {timeout} s. {explain.sentence(watching.run)}", Exit.TIMED_OUT)
            queuety._engine.wait(_POLL_SECONDS)
        screen.end(watching.run)
    if watching.run.status is not WorkflowStatus.COMPLETED:
        raise Failure(explain.sentence(watching.run), Exit.RUN_UNSUCCESSFUL)
