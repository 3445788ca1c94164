"""Acting on all the runs that a filter finds, for the command line and the dashboard."""

from collections.abc import Collection, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import partial
from heapq import merge
from itertools import islice
from typing import Any

from .admin import Admin, LockedRun
from .client import Queuety
from .errors import DefinitionError, InvalidTransition, QueuetyError, WorkflowNotFound
from .inspection import differences
from .inspection.counts import Count
from .inspection.filters import Trouble, Where
from .inspection.wording import path_words
from .model import ACTIVE, LIVE, CompensationState, StatusName, WaitType, WorkflowStatus, WorkflowSummary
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
    """Text in the run's error or, with ``finds_retries``, in that of an attempt which is being retried."""
    where: Where | None = None
    key_prefix: str | None = None
    created_after: datetime | None = None
    created_before: datetime | None = None
    wait_type: WaitType | None = None
    parent_id: int | None = None
    unconsumed_signals: bool = False
    step: str | None = None
    finished_after: datetime | None = None
    finished_before: datetime | None = None
    has_error: bool = False
    failed_step: str | None = None
    failed_with: str | None = None
    failed_after: datetime | None = None
    trouble: Trouble | None = None
    queue: str | None = None
    not_under: Sequence[int] = ()
    finds_retries: bool = True

    def fits_error(self, error: str | None) -> bool:
        return (self.error or "") in (error or "")

    def runs(
        self, queuety: Queuety, before: int | None = None, page: int = _PAGE
    ) -> Iterator[WorkflowSummary]:
        """Newest first."""
        if self.error and not (self.status or self.key or self.parent_id):
            # A completed run has no error, and most runs are completed.
            statuses = [status for status in WorkflowStatus if status is not WorkflowStatus.COMPLETED]
            yield from _newest_first(replace(self, status=one).runs(queuety, before) for one in statuses)
            return
        size, inspector = _PAGE if self.error else min(page, _PAGE), Admin(queuety).inspector
        while True:
            found = inspector.runs(size, before, **self._indexed())
            if not found and self.where:
                self._require_known_paths(inspector.search_paths())
            yield from self._with_error(queuety, found) if self.error else found
            if len(found) < size:
                return
            before = found[-1].workflow_id

    def _with_error(self, queuety: Queuety, found: Sequence[WorkflowSummary]) -> list[WorkflowSummary]:
        busy = [run.workflow_id for run in found if run.status in LIVE or run.compensation == "running"]
        retried = Admin(queuety).inspector.errors_being_retried(busy) if self.finds_retries else {}
        return [
            run for run in found if any(map(self.fits_error, [run.error, *retried.get(run.workflow_id, ())]))
        ]

    def _require_known_paths(self, known: Collection[tuple[str, ...]] | None) -> None:
        for path in self.where or ():
            if known is not None and tuple(checks.path("where", path)) not in known:
                fields = ", ".join(sorted(map(path_words, known))) or "none"
                raise QueuetyError(
                    f"No workflow that has runs names {path_words(path)!r:.200} in search_by, so no run can "
                    f"match. The fields to search by are: {fields:.1000}."
                )

    def _indexed(self) -> dict[str, Any]:
        others = {
            name: one for name, one in vars(self).items() if name not in ("key", "error", "finds_retries")
        }
        return {**others, "idempotency_key": self.key}

    def still_finds(self, queuety: Queuety, run_id: int) -> bool:
        """For what a run's own row does not show."""
        if not (
            self.where or self.wait_type or self.step or self.trouble or self.queue or self.unconsumed_signals
        ):
            return True
        found = Admin(queuety).inspector.runs(1, run_id + 1, **self._indexed())
        return [run.workflow_id for run in found] == [run_id]


def _newest_first(lists: Iterable[Iterator[WorkflowSummary]]) -> Iterator[WorkflowSummary]:
    return merge(*lists, key=lambda run: -run.workflow_id)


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
    is_harmless: bool = False
    """It can be taken back, so it also goes by errors that are being retried, and no signal puts it off."""
    takes_children_along: bool = False

    def call(self, queuety: Queuety, run_id: int, **options: Any) -> None:
        if self.method == "upgrade_workflow":
            name = options.pop("template", None) or Admin(queuety).inspector.run(run_id).summary().name
            options["workflow"] = Admin(queuety).template(name, options.pop("previewed", ()))
        getattr(queuety, self.method)(run_id, **options)

    def fits(self, wanted: Filter, run: LockedRun) -> bool:
        return (
            run.status in self.statuses
            and wanted.status in (None, run.status)
            and {wanted.compensation, self.compensation} <= {None, run.compensation}
            and (self.is_harmless or wanted.fits_error(run.error))
            and not (self.spares_undone and run.is_undone)
        )

    def may_suit(self, wanted: Filter, counts: Mapping[str, Count]) -> bool:
        """``counts`` are of the runs that the filter finds but for its status."""
        groups = [status.value for status in self.statuses if wanted.status in (None, status)]
        if self.compensation and not (counts["compensation_failed"] or wanted.compensation == "failed"):
            return False
        return any(counts[group] or counts[group].at_least for group in groups)

    def candidates(self, queuety: Queuety, wanted: Filter) -> Iterator[WorkflowSummary]:
        """Newest first. A query for each status, so that none reads through the completed runs."""
        if self.compensation and wanted.compensation not in (None, self.compensation):
            return
        wanted = replace(
            wanted, compensation=wanted.compensation or self.compensation, finds_retries=self.is_harmless
        )
        statuses = [status for status in self.statuses if wanted.status in (None, status)]
        found = _newest_first(replace(wanted, status=status).runs(queuety) for status in statuses)
        if self.method == "upgrade_workflow":
            found = _behind_their_templates(Admin(queuety), found)
        while page := list(islice(found, _RUNS_PER_READ)):
            # A summary cannot tell: a deadline's hook counts as compensation, and undoes nothing.
            ids = [run.workflow_id for run in page]
            spared = Admin(queuety).inspector.undone(ids) if self.spares_undone else set()
            yield from (run for run in page if run.workflow_id not in spared)


def _behind_their_templates(admin: Admin, found: Iterator[WorkflowSummary]) -> Iterator[WorkflowSummary]:
    newest = {name: admin.definition_of(admin.template(name)).hash for name in admin.templates}
    return (run for run in found if newest.get(run.name, run.definition_hash) != run.definition_hash)


@dataclass
class UpgradePreview:
    changes: dict[tuple[str, str], list[str]] = field(default_factory=dict)
    """For each workflow and definition among the runs."""
    targets: set[str] = field(default_factory=set)
    """The hashes of the definitions that they would move to."""

    def add(self, admin: Admin, run: WorkflowSummary) -> None:
        if (key := (run.name, run.definition_hash)) not in self.changes:
            old = admin.inspector.definition(run.definition_hash)
            new = admin.definition_of(admin.template(run.name))
            self.changes[key] = differences.between(old, new) if old else []
            self.targets.add(new.hash)


@dataclass
class Report:
    matched: list[int] = field(default_factory=list)
    changed: list[int] = field(default_factory=list)
    skipped: list[int] = field(default_factory=list)
    """They no longer matched when their turn came, or had gone with their parent."""
    refused: list[dict[str, object]] = field(default_factory=list)


def apply(
    queuety: Queuety,
    operation: Operation,
    wanted: Filter,
    report: Report,
    seen_at: datetime | None = None,
    **options: Any,
) -> Generator[int, None, None]:
    """Goes through ``report.matched``, and yields each id once it is in the report.

    They must be oldest first: a parent takes its child along, while a child that went first would fail it.
    A run that has ended, or was steered or answered, since the preview at ``seen_at`` is skipped. So a form
    that is sent twice retries nothing twice.
    """
    # A child that went with its parent may have failed again by its own turn, and must not go twice.
    passed_over: set[int] = set()
    admin = Admin(queuety)

    if operation.stops_work and (wanted.queue or wanted.trouble):
        # These go by when a job is due, which holding it back changes.
        passed_over = set(report.matched) - {run.workflow_id for run in wanted.runs(queuety)}
        wanted = replace(wanted, queue=None, trouble=None)

    def fits(run_id: int, run: LockedRun) -> bool:
        if run.is_exported and operation.fits(wanted, run):
            raise InvalidTransition(
                f"Workflow {run_id} was exported while it was paused, so a copy of it may be running "
                f"elsewhere. To {operation.verb} it all the same, give its id instead of a filter."
            )
        if seen_at and (
            (run.finished_at or seen_at) > seen_at or run.was_moved_since(seen_at, operation.is_harmless)
        ):
            return False
        return operation.fits(wanted, run)

    with admin.holding_back(report.matched) if operation.stops_work else nullcontext():
        for run_id in report.matched:
            try:
                is_due = run_id not in passed_over and wanted.still_finds(queuety, run_id)
                call = partial(operation.call, run_id=run_id, **options)
                reached = admin.apply_if(partial(fits, run_id), call) if is_due else []
            except WorkflowNotFound:
                report.skipped.append(run_id)
            except (InvalidTransition, DefinitionError, Damaged, MissingKey) as error:
                report.refused.append({"workflow_id": run_id, "error": str(error)})
            else:
                (report.changed if reached else report.skipped).append(run_id)
                passed_over.update(reached if operation.takes_children_along else ())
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
        takes_children_along=True,
    ),
    Operation(
        name="retry-compensation",
        help="Run again the compensations that failed.",
        verb="retry the compensation of",
        done="Retried the compensation of",
        method="retry_compensation",
        statuses=list(WorkflowStatus),
        compensation="failed",
        takes_children_along=True,
    ),
    Operation(
        name="cancel",
        help="Stop a run and undo its completed steps.",
        verb="cancel and undo",
        done="Cancelled",
        method="cancel_workflow",
        statuses=[*LIVE, _FAILED],
        stops_work=True,
        takes_children_along=True,
    ),
    Operation(
        name="pause",
        help="Let work in flight finish, and start no more.",
        verb="pause",
        done="Paused",
        method="pause_workflow",
        statuses=ACTIVE,
        stops_work=True,
        is_harmless=True,
    ),
    Operation(
        name="resume",
        help="Let a paused run go on.",
        verb="resume",
        done="Resumed",
        method="resume_workflow",
        statuses=[WorkflowStatus.PAUSED],
        is_harmless=True,
    ),
    Operation(
        name="upgrade",
        help="Move a run to the registered workflow of its own name.",
        verb="upgrade",
        done="Upgraded",
        method="upgrade_workflow",
        statuses=[*LIVE, _FAILED],
        spares_undone=True,
    ),
]
