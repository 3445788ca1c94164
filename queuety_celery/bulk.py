"""Retrying and cancelling all the runs that a filter finds, for the command line and the dashboard."""

from collections.abc import Collection, Generator, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from datetime import datetime
from heapq import merge
from itertools import islice
from typing import Any

from .admin import Admin, LockedRun
from .client import Queuety
from .errors import InvalidTransition, QueuetyError, WorkflowNotFound
from .inspection.filters import Where
from .inspection.wording import path_words
from .model import LIVE, CompensationState, StatusName, WaitType, WorkflowStatus, WorkflowSummary
from .values import checks
from .values.formats import Damaged, MissingKey

_PAGE = 1000
_RUNS_PER_READ = 500


@dataclass(frozen=True)
class Filter:
    status: WorkflowStatus | StatusName | None = None
    name: str | None = None
    key: str | None = None
    compensation: CompensationState | None = None
    error: str | None = None
    """Text that the run's error contains."""
    where: Where | None = None
    key_prefix: str | None = None
    created_after: datetime | None = None
    created_before: datetime | None = None
    wait_type: WaitType | None = None
    parent_id: int | None = None

    def fits_error(self, error: str | None) -> bool:
        return (self.error or "") in (error or "")

    def runs(
        self, queuety: Queuety, before: int | None = None, page: int = _PAGE
    ) -> Iterator[WorkflowSummary]:
        """Newest first."""
        size, inspector = _PAGE if self.error else min(page, _PAGE), Admin(queuety).inspector
        while True:
            found = inspector.runs(size, before, **self._indexed())
            if not found and self.where:
                self._require_known_paths(inspector.search_paths())
            yield from (run for run in found if self.fits_error(run.error))
            if len(found) < size:
                return
            before = found[-1].workflow_id

    def _require_known_paths(self, known: Collection[tuple[str, ...]] | None) -> None:
        for path in self.where or ():
            if known is not None and tuple(checks.path("where", path)) not in known:
                fields = ", ".join(sorted(map(path_words, known))) or "none"
                raise QueuetyError(
                    f"No workflow that has runs names {path_words(path)!r:.200} in search_by, so no run can "
                    f"match. The fields to search by are: {fields:.1000}."
                )

    def _indexed(self) -> dict[str, Any]:
        others = {name: value for name, value in vars(self).items() if name not in ("key", "error")}
        return {**others, "idempotency_key": self.key}

    def still_finds(self, queuety: Queuety, run_id: int) -> bool:
        """For what a run's own row does not show."""
        if not (self.where or self.wait_type):
            return True
        found = Admin(queuety).inspector.runs(1, run_id + 1, **self._indexed())
        return [run.workflow_id for run in found] == [run_id]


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
    stops_work: bool = False

    def fits(self, wanted: Filter, run: LockedRun) -> bool:
        return (
            run.status in self.statuses
            and wanted.status in (None, run.status)
            and {wanted.compensation, self.compensation} <= {None, run.compensation}
            and wanted.fits_error(run.error)
            and not (self.spares_undone and run.is_undone)
        )

    def may_suit(self, run: WorkflowSummary) -> bool:
        return run.status in self.statuses and self.compensation in (None, run.compensation)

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


def apply(
    queuety: Queuety, operation: Operation, wanted: Filter, report: Report, seen_at: datetime | None = None
) -> Generator[int, None, None]:
    """Goes through ``report.matched``, and yields each id once it is in the report.

    They must be oldest first: a parent takes its child along, while a child that went first would fail it.
    A run that has ended since ``seen_at`` is skipped, so a form that is sent twice retries nothing twice.
    """
    # A child that went with its parent may have failed again by its own turn, and must not go twice.
    taken_along: set[int] = set()
    admin = Admin(queuety)

    def fits(run: LockedRun) -> bool:
        return operation.fits(wanted, run) and not (seen_at and run.finished_at and run.finished_at > seen_at)

    with admin.holding_back(report.matched) if operation.stops_work else nullcontext():
        for run_id in report.matched:
            try:
                is_due = run_id not in taken_along and wanted.still_finds(queuety, run_id)
                reached = admin.apply_if(run_id, operation.method, fits) if is_due else []
            except WorkflowNotFound:
                report.skipped.append(run_id)
            except (InvalidTransition, Damaged, MissingKey) as error:
                report.refused.append({"workflow_id": run_id, "error": str(error)})
            else:
                (report.changed if reached else report.skipped).append(run_id)
                taken_along.update(reached)
            yield run_id


_FAILED = WorkflowStatus.FAILED
OPERATIONS = [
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
        stops_work=True,
    ),
]
