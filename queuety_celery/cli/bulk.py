"""``retry``, ``retry-compensation`` and ``cancel``: on one run, or on all that a filter finds."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from heapq import merge
from itertools import islice

import click

from ..admin import Admin, LockedRun
from ..client import Queuety
from ..errors import InvalidTransition, WorkflowNotFound
from ..model import LIVE, CompensationState, WorkflowStatus, WorkflowSummary
from . import output
from .actions import print_status
from .app import as_operator, pass_queuety
from .arguments import confirm, find_run, json_option, yes_option
from .exits import Exit, Failure
from .listing import Filter, filter_options, print_runs

_PREVIEW = 10
_RUNS_PER_READ = 500


@dataclass(frozen=True)
class Operation:
    name: str
    help: str
    verb: str
    done: str
    method: str
    """Of ``Queuety``."""
    statuses: Sequence[WorkflowStatus]
    compensation: CompensationState | None = None
    """The only one that it applies to."""
    spares_undone: bool = False

    def fits(self, wanted: Filter, run: LockedRun) -> bool:
        return (
            run.status in self.statuses
            and wanted.status in (None, run.status)
            and {wanted.compensation, self.compensation} <= {None, run.compensation}
            and wanted.fits_error(run.error)
            and not (self.spares_undone and run.is_undone)
        )

    def candidates(self, queuety: Queuety, wanted: Filter) -> Iterator[WorkflowSummary]:
        """Newest first. A query for each status, so that none reads through the completed runs."""
        if self.compensation and wanted.compensation not in (None, self.compensation):
            return
        wanted = replace(wanted, compensation=wanted.compensation or self.compensation)
        statuses = [status for status in self.statuses if wanted.status in (None, status)]
        lists = [replace(wanted, status=status).runs(queuety) for status in statuses]
        found = merge(*lists, key=lambda run: -run.workflow_id)
        while page := list(islice(found, _RUNS_PER_READ)):
            # A summary cannot tell: a deadline's hook counts as compensation, and undoes nothing.
            ids = [run.workflow_id for run in page]
            spared = Admin(queuety).inspector.undone(ids) if self.spares_undone else set()
            yield from (run for run in page if run.workflow_id not in spared)


@dataclass
class Report:
    matched: list[int] = field(default_factory=list)
    changed: list[int] = field(default_factory=list)
    skipped: list[int] = field(default_factory=list)
    """They no longer matched when their turn came, or had gone with their parent."""
    refused: list[dict[str, object]] = field(default_factory=list)


def _command(operation: Operation) -> click.Command:
    @click.command(operation.name, help=f"{operation.help}\n\nGive RUN, or a filter for many runs.")
    @click.argument("run", required=False)
    @pass_queuety
    @filter_options
    @click.option("--dry-run", is_flag=True, help="List what the filter finds, and change nothing.")
    @yes_option
    @json_option
    def command(
        queuety: Queuety, run: str | None, wanted: Filter, dry_run: bool, yes: bool, as_json: bool
    ) -> None:
        if (run is None) == (wanted == Filter()):
            raise click.UsageError("Give either RUN or a filter, such as --name checkout --status failed.")
        if run is None:
            _on_filter(queuety, operation, wanted, dry_run=dry_run, yes=yes, as_json=as_json)
        elif dry_run:
            raise click.UsageError("--dry-run goes with a filter. To look at one run, use status.")
        else:
            run_id = find_run(queuety, run)
            with as_operator():
                getattr(queuety, operation.method)(run_id)
            print_status(queuety, run_id, as_json)

    return command


def _on_filter(
    queuety: Queuety, operation: Operation, wanted: Filter, *, dry_run: bool, yes: bool, as_json: bool
) -> None:
    ids: set[int] = set()
    shown: list[WorkflowSummary] = []
    for run in operation.candidates(queuety, wanted):
        ids.add(run.workflow_id)
        if not as_json and (dry_run or len(shown) < _PREVIEW):
            shown.append(run)
    # Oldest first: a parent takes its child along, while a child that went first would fail its parent.
    report = Report(matched=sorted(ids))
    everything = output.counted(len(ids), "run")
    if shown and (dry_run or not yes):
        print_runs(shown)
        if len(ids) > len(shown):
            output.note(f"... and {len(ids) - len(shown):,} more. --dry-run lists them all.")
    if dry_run or not ids:
        if as_json:
            output.print_json(report)
        else:
            output.note(f"Would {operation.verb} {everything}." if ids else "No runs match.")
        return
    if not yes:
        confirm(f"{operation.verb.capitalize()} {everything}?")
    try:
        _apply(queuety, operation, wanted, report)
    finally:  # after Ctrl-C or an outage, the operator most needs to know how far it got
        _print_report(operation, report, as_json)
    if report.refused:
        raise Failure(
            f"Could not {operation.verb} {output.counted(len(report.refused), 'run')}.", Exit.REFUSED
        )


def _apply(queuety: Queuety, operation: Operation, wanted: Filter, report: Report) -> None:
    # A child that went with its parent may have failed again by its own turn, and must not go twice.
    taken_along: set[int] = set()
    admin, fits = Admin(queuety), partial(operation.fits, wanted)
    with as_operator(), output.progress_bar() as bar:
        for run_id in bar.track(report.matched, description=operation.name):
            try:
                reached = [] if run_id in taken_along else admin.apply_if(run_id, operation.method, fits)
            except WorkflowNotFound:
                report.skipped.append(run_id)
            except InvalidTransition as error:
                report.refused.append({"workflow_id": run_id, "error": str(error)})
            else:
                (report.changed if reached else report.skipped).append(run_id)
                taken_along.update(reached)


def _print_report(operation: Operation, report: Report, as_json: bool) -> None:
    if as_json:
        output.print_json(report)
        return
    for refusal in report.refused:
        output.note(str(refusal["error"]))
    skipped = f" Skipped {len(report.skipped):,} that no longer matched." if report.skipped else ""
    click.echo(
        f"{operation.done} {len(report.changed):,} of {output.counted(len(report.matched), 'run')}.{skipped}"
    )


_FAILED = WorkflowStatus.FAILED
_OPERATIONS = [
    Operation(
        name="retry",
        help="Go on from the step that failed, with fresh attempts.",
        verb="retry",
        done="Retried",
        method="retry_workflow",
        statuses=[_FAILED],
        spares_undone=True,
    ),
    Operation(
        name="retry-compensation",
        help="Run again the compensations that failed.",
        verb="retry the compensation of",
        done="Retried the compensation of",
        method="retry_compensation",
        statuses=list(WorkflowStatus),
        compensation="failed",
    ),
    Operation(
        name="cancel",
        help="Stop a run and undo its completed steps.",
        verb="cancel and undo",
        done="Cancelled",
        method="cancel_workflow",
        statuses=[*LIVE, _FAILED],
    ),
]
COMMANDS = [_command(operation) for operation in _OPERATIONS]
