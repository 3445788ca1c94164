"""The one write path: lock a run, change it, and write its state, events and jobs together.

Locks are taken in one order: a parent's row, then its children's, and a run's row before any other
row of that run. Limits and their allowances come last. Deadlocks that remain are retried.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, Protocol, TypeVar

from sqlalchemy import Connection

from .. import log_context, tracing
from ..definition import Definition
from ..errors import DatabaseBusy, WorkflowNotFound
from ..model import WorkflowStatus
from ..store.db.database import Query
from ..store.db.prepared import Packet
from ..store.queries import (
    blobs,
    branches,
    definitions,
    events,
    failures,
    jobs,
    pieces,
    runs,
    search,
    snapshots,
)
from ..store.queries.snapshots import Snapshot
from ..store.tables.job import Job, JobStatus
from ..store.tables.run import Run
from ..values import codec, headers
from ..values.clock import Clock, micros
from ..values.state import Entries, Entry, long_digests, pack_entry
from . import actors
from .view import Context, View

T = TypeVar("T")

log = log_context.get_logger(__name__)


class LeaseLost(Exception):
    """The job is no longer this worker's, so nothing in the transaction may be committed."""


class Outdated(Exception):
    """The run changed after it was read without a lock."""


def not_found(run_id: object) -> WorkflowNotFound:
    return WorkflowNotFound(
        f"There is no workflow with id {run_id!r}. It never existed here, was purged, or is uncommitted: "
        "a run dispatched with connection= appears when that transaction commits."
    )


class JobRelay(Protocol):
    """The relay, as the engine sees it. No method raises: what is not published stays in the outbox."""

    def ready(self) -> bool: ...

    def send(self, jobs: list[Job], clock: Clock) -> None: ...

    def send_near_timers(self) -> None: ...


class Owner(Protocol):
    """The engine that a transaction belongs to."""

    context: Context
    relay: JobRelay

    def try_to_write(self, work: Callable[["Transaction"], None]) -> None: ...


class SlotChanges(Protocol):
    def settle(self) -> None: ...


class Transaction:
    def __init__(self, owner: Owner, db: Connection, *, borrowed: bool = False) -> None:
        self.owner = owner
        self.context = owner.context
        self.db = db
        self.borrowed = borrowed
        """It is a caller's, so it may read an old snapshot, lock gaps, and stay open for long."""
        self.outside: Query | None = owner.context.database.run if borrowed else None
        """Reads past a caller's snapshot."""
        self.will_publish = not borrowed and owner.relay.ready()
        self.clock: Clock | None = None
        self.changes: dict[int, Change] = {}
        self.to_proceed: dict[int, Change] = {}
        """The runs that have to be moved on before the commit."""
        self.woken: set[int] = set()
        """The runs that are known to have a wake job."""
        self.new_definitions: dict[str, str] = {}
        """The texts of the definitions that runs have taken on, by hash."""
        self.slots: SlotChanges | None = None
        """Set by ``limits``, once there is anything to settle."""
        self.outgoing: list[Job] = []
        """To be published, even if the COMMIT goes unanswered."""
        self.after_commit: list[Callable[[], None]] = []
        """Called only after a commit of ours that is known to have worked. Nothing may depend on that."""
        self.is_written = False
        """All that is left is the COMMIT."""

        # A worker sets these for the transaction that records an attempt.
        self.on_worker = False
        self.waits_for_runs = True
        """False in a thread that serves many runs. It gets ``DatabaseBusy`` for one that is locked."""
        self.enters_steps = True
        self.claim_inline: Callable[[Change, Job], Job | None] | None = None
        """Returns a new job as claimed, if the worker will do it in the task that it is in."""
        self.raised: BaseException | None = None
        """What the attempt raised, for an error tracker."""

    def lock(self, run_id: int) -> "Change":
        change = self.try_lock(run_id)
        if change is None:
            raise not_found(run_id)
        return change

    def try_lock(self, run_id: int) -> "Change | None":
        """None if there is no such run."""
        if run_id in self.changes:
            return self.changes[run_id]
        exists = partial(runs.status_of, run_id=run_id)
        # Locking a row that is not there would lock the gap in which new runs are stored.
        if self.outside and not (exists(self.db) or self.outside(exists)):
            return None
        if found := runs.lock(self.db, run_id, wait=self.waits_for_runs):
            return Change(self, *found)
        self._require_gone([run_id])
        return None

    def lock_statuses(self, run_ids: Sequence[int]) -> dict[int, WorkflowStatus]:
        self.save([self.changes[one] for one in run_ids if one in self.changes])
        found = runs.statuses(self.db, run_ids, lock=True, wait=self.waits_for_runs)
        self._require_gone([run_id for run_id in run_ids if run_id not in found])
        return found

    def _require_gone(self, not_locked: Sequence[int]) -> None:
        if not self.waits_for_runs and (skipped := runs.statuses(self.db, not_locked)):
            raise DatabaseBusy(
                f"Another transaction is holding the lock on workflow {min(skipped)}. Commit or roll back "
                "the transaction that was passed to a call on it as connection=."
            )

    def save(self, changes: Iterable["Change"]) -> None:
        """Write these runs with their rows, and the definitions that runs have taken on."""
        packet = Packet(self.db)
        for change in changes:
            change.write_run(packet)
            change.write_rows(packet)
        if self.new_definitions:
            definitions.store(packet, self.new_definitions, for_caller=self.borrowed)
            self.new_definitions = {}
        packet.send()

    def status_when_due(self, clock: Clock) -> tuple[JobStatus, int]:
        """The status and ``check_at`` of a job that may run now."""
        if self.will_publish:
            return JobStatus.SENT, clock.now() + micros(self.context.settings.republish_seconds)
        return JobStatus.PENDING, clock.reading

    def publish(self, job: Job) -> None:
        if job.status is JobStatus.SENT:
            self.outgoing.append(job)

    def write_afterwards(self, work: Callable[["Transaction"], None]) -> None:
        """Give ``work`` a transaction of its own after the commit."""
        self.after_commit.append(partial(self.owner.try_to_write, work))


class Change(View):
    """A locked run. Its writes are buffered, so that a plain step sends them all in one round trip.

    With ``locked=False`` the run was read earlier without a lock. Writing it then takes the lock, and
    raises ``Outdated`` if its revision has moved, which saves reading it twice.
    """

    def __init__(
        self,
        tx: Transaction,
        run: Run,
        clock: Clock,
        *,
        locked: bool = True,
        definition: Definition | None = None,
        is_new: bool = False,
    ) -> None:
        self.tx, self.outside = tx, tx.outside
        self.new_jobs: list[Job] = []
        self.new_snapshots: list[Snapshot] = []
        self.branch_outputs: dict[int, Entry] = {}
        self.branch_errors: dict[int, str] = {}
        self.unsaved_texts: dict[str, str] = {}
        """Of long entries, by digest."""
        self._is_new = self.lacks_search_rows = is_new
        self.has_ended_a_job = False
        self._locked = locked
        self._saved_entries = run.entries
        self._saved_columns = runs.small_columns(run)
        self._saved_details: str | None = None
        # A handler that returns the whole state has not changed its long values.
        self._saved_digests = set() if is_new else set(long_digests(run.entries))
        self._first_entries = {} if is_new else run.entries
        self.shared_digests: set[str] = set()
        """Of the long values that are known to be stored for the run's legs."""
        self._texts: dict[str, str] = {}
        self._search_terms: dict[int, bytes | None] = {}
        self._events: list[dict[str, Any]] = []
        self._failures: list[dict[str, Any]] = []
        self._finished: Job | None = None
        super().__init__(
            tx.context, run, clock, lambda work: work(self.db), definition, on_worker=tx.on_worker
        )
        tx.changes[run.id] = self
        tx.clock = tx.clock or clock

    @property
    def db(self) -> Connection:
        """The connection, with the run locked and its rows so far written."""
        self.unsent_rows().send()
        return self.tx.db

    def unsent_rows(self) -> Packet:
        """For a query that is to follow them in their round trip."""
        packet = Packet(self.tx.db)
        if not self._locked:
            self.write_run(packet)
        self.write_rows(packet)
        return packet

    def _read(self, work: Callable[[Connection], T]) -> T:
        return work(self.tx.db)

    def fetch_all(self, digests: Iterable[str]) -> dict[str, str]:
        """Each text is read once, however many children get it."""
        wanted = set(digests)
        self._texts |= {digest: self.unsaved_texts[digest] for digest in wanted & self.unsaved_texts.keys()}
        self._texts |= super().fetch_all(wanted - self._texts.keys())
        return {digest: self._texts[digest] for digest in wanted}

    def pack(self, entries: Entries) -> Entries:
        """The entries as they are stored. The text of a long one is stored apart from them."""
        return {key: pack_entry(entry, self.unsaved_texts) for key, entry in entries.items()}

    def record(self, kind: str, **details: Any) -> None:
        """Add an event, about the current step unless ``details`` name another."""
        run = self.run
        run.events += 1
        here = {"step_index": run.step, "step_name": self.definition.step_names[run.step]}
        present = {key: value for key, value in {**here, **details}.items() if value is not None}
        if actor := actors.current.get():
            present.setdefault("actor", actor)
        row = {"run_id": run.id, "number": run.events, "kind": kind, "created_at": self.clock.now()}
        self._events.append({**row, "details": present})

    def count_failure(self, step: str, error: str) -> None:
        """Have ``Queuety.failures`` find the event that was just recorded. ``error`` is its type."""
        names = {"workflow": self.definition.plan.name, "step": step, "error": error}
        row = {"run_id": self.run.id, "number": self.run.events, "failed_at": self._events[-1]["created_at"]}
        self._failures.append(row | {column: name[: failures.LONGEST_NAME] for column, name in names.items()})

    def finish(self, job: Job) -> None:
        """Delete a claimed job. The whole transaction fails if the claim no longer holds."""
        assert self._finished is None
        self._finished, self.has_ended_a_job = job, True

    def proceed_soon(self) -> None:
        """Move the run on in this transaction, once the work at hand is done."""
        self.tx.to_proceed[self.run.id] = self

    def log_error(self, step_name: str | None, message: str, *arguments: object, report: bool = True) -> None:
        """Log after the commit, so that a transaction that is repeated logs once.

        With ``report``, an error tracker is told too.
        """
        if self.tx.borrowed:  # nothing of ours runs after a caller's commit but the run's follow-up job
            self.run.unreported.append((step_name, message % arguments, report))
            return
        fields = log_context.current.get() or {}
        is_own = fields.get("workflow_id") == self.run.id
        attempt, error = (fields["attempt"], self.tx.raised) if is_own else (None, None)
        about = log_context.about(self.run.id, step_name, attempt)
        if report:
            tags = {**about[log_context.ATTRIBUTE], "workflow_name": self.definition.plan.name}
            what, run_headers = (
                error or message % arguments,
                headers.decode(self.context.database.open_headers(self.run.headers)),
            )
            self.tx.after_commit.append(partial(tracing.report, what, tags, run_headers))
        extra = {**about, tracing.REPORTED: True}
        self.tx.after_commit.append(partial(log.error, message, *arguments, extra=extra))

    def write_run(self, packet: Packet) -> None:
        run, columns, details = self.run, runs.small_columns(self.run), runs.dump_details(self.run)
        values = {name: value for name, value in columns.items() if value != self._saved_columns[name]}
        if self.definition.plan.search_paths or run.family.found_by:
            self._find_search_terms(self.definition.plan.search_paths or ())
        if run.entries is not self._saved_entries:
            values["state"] = run.entries = self._saved_entries = self.pack(run.entries)
        if "step" in values:
            values["step_name"] = self.definition.step_names[run.step]
        if self._is_new and run.revision == 0 and not values:
            runs.save_first_details(packet, run, details)
        elif values or details != self._saved_details:
            runs.save_if_unchanged(packet, run, {**values, "details": details}, Outdated)
        self._saved_columns, self._saved_details, self._locked = columns, details, True

    def _find_search_terms(self, paths: Sequence[Sequence[str]]) -> None:
        old, new = self._saved_entries, self.run.entries
        for place, path in enumerate(paths):
            if self.lacks_search_rows or old.get(path[0]) != new.get(path[0]):
                self._search_terms[place] = None
                with suppress(LookupError):
                    self._search_terms[place] = search.term(path, self.state.at(path))
        family = self.run.family
        if self.lacks_search_rows and not family.ancestors:  # a leg or a child is erased with its root
            for place, (path, value) in enumerate(family.found_by, len(paths)):
                if path not in map(list, paths):
                    self._search_terms[place] = search.term(path, codec.decode(value))

    def write_rows(self, packet: Packet) -> None:
        run_id, finished, new_jobs = self.run.id, self._finished, self.new_jobs
        self._finished, self.new_jobs = None, []
        if finished is not None and new_jobs:
            jobs.replace_if_mine(packet, finished, new_jobs.pop(0), LeaseLost)
        elif finished is not None:
            jobs.delete_if_mine(packet, finished, LeaseLost)
        if new_jobs:
            jobs.insert(packet, new_jobs)
        if self.unsaved_texts:
            self._write_texts(packet)
        if self.branch_outputs or self.branch_errors:
            branches.end(packet, run_id, self.branch_outputs, self.branch_errors)
            self.branch_outputs, self.branch_errors = {}, {}
        if self._search_terms:
            search.write(packet, run_id, self._search_terms, is_first=self.lacks_search_rows)
            self._search_terms, self.lacks_search_rows = {}, False
        while self.new_snapshots:
            snapshots.insert(packet, run_id, self.new_snapshots.pop())
        packet.insert(events.INSERT, self._events).insert(failures.INSERT, self._failures)
        self._events, self._failures = [], []

    def _write_texts(self, packet: Packet) -> None:
        texts = {key: text for key, text in self.unsaved_texts.items() if key not in self._saved_digests}
        if texts:
            blobs.insert(packet, self.run.id, self._with_grown_ones_in_pieces(texts))
            self._saved_digests.update(texts)
            if self._cache:
                self._cache.add(texts)
        self.unsaved_texts = {}

    def _with_grown_ones_in_pieces(self, texts: Mapping[str, str]) -> dict[str, str]:
        stored = dict(texts)
        for key, before in self._first_entries.items():
            now = self.run.entries.get(key, "")
            if isinstance(before, str) or isinstance(now, str) or now[0] not in stored:
                continue
            if pieces.extends(texts[now[0]], *before):
                stored |= pieces.split(now[0], stored.pop(now[0]))
        return stored
