"""The one write path: lock a run, change it, and commit its state, events and jobs together.

Locks are taken in one order: a parent's row, then its children's, and a run's row before any other
row of that run. Limits and their allowances come last. Deadlocks that remain are retried.
"""

import secrets
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from hashlib import sha256
from typing import Any, TypeVar

from sqlalchemy import Connection

from ... import log_context, tracing
from ...definition import Definition
from ...errors import DatabaseBusy, WorkflowNotFound
from ...model import WorkflowStatus
from ...store.db.prepared import Packet
from ...store.queries import blobs, branches, events, jobs, runs, search, snapshots
from ...store.tables.job_details import PAUSED_JOBS, FollowUpDetails, JobDetails, JobKind, Ticket, WakeDetails
from ...store.tables.records import BatchItem, Event, Job, JobStatus, Run
from ...values import codec, headers
from ...values.clock import Clock, micros
from ...values.state import Entries, Entry, long_digests
from . import actors, needs
from .view import Context, Query, View

log = log_context.get_logger(__name__)

T = TypeVar("T")

_INLINE_CHARACTERS = 512


class LeaseLost(Exception):
    """The job is no longer this worker's, so nothing in the transaction may be committed."""


class Outdated(Exception):
    """The run changed after it was read without a lock."""


def not_found(run_id: object) -> WorkflowNotFound:
    return WorkflowNotFound(
        f"There is no workflow with id {run_id!r}. It never existed here, was purged, or is uncommitted: "
        "a run dispatched with connection= appears when that transaction commits."
    )


def pack_entry(entry: Entry, long_texts: dict[str, str]) -> Entry:
    """A long entry becomes a reference, and its text is added to ``long_texts``."""
    if not isinstance(entry, str) or len(entry) <= _INLINE_CHARACTERS:
        return entry
    data = codec.to_bytes(entry)
    digest = sha256(data).hexdigest()
    long_texts[digest] = entry
    return [digest, len(data)]


class Transaction:
    def __init__(
        self, context: Context, db: Connection, *, will_publish: bool, outside: Query | None = None
    ) -> None:
        """With ``outside``, ``db`` is a caller's, and ``outside`` reads past its snapshot."""
        self.context = context
        self.db = db
        self.will_publish = will_publish
        self.outside = outside
        self.borrowed = outside is not None
        """A caller's transaction may read an old snapshot, lock gaps, and stay open for long."""
        self.on_worker = False
        self.waits_for_runs = True
        """False in a thread that serves many runs. It gets ``DatabaseBusy`` for one that is locked."""
        self.enters_steps = True
        self.changes: dict[int, Change] = {}
        self.outgoing: list[Job] = []
        self.has_near_timers = False
        self.after_commit: list[Callable[[], None]] = []
        self.to_proceed: dict[int, Change] = {}
        """The runs that have to be moved on before the commit."""
        self.woken: set[int] = set()
        self.slots = needs.SlotRequests()
        self.afterwards: list[Callable[[Transaction], None]] = []
        """Each gets a transaction of its own after the commit. Nothing may depend on that."""
        self.clock: Clock | None = None
        self.claim_next: Callable[[Change, Job], Job | None] | None = None
        """A worker's offer to do a new job in the task that it is in. It returns the job as claimed."""
        self.raised: BaseException | None = None
        """By the attempt that is being recorded."""
        self.if_in_doubt: list[Callable[[], None]] = []
        """Called if the COMMIT went unanswered."""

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

    def save(self, changes: Iterable["Change"]) -> None:
        packet = Packet(self.db)
        for change in changes:
            change.write(packet)
        packet.send()

    def status_when_due(self, clock: Clock) -> tuple[JobStatus, int]:
        """The status and ``check_at`` of a job that may run now."""
        if self.will_publish:
            return JobStatus.SENT, clock.now() + micros(self.context.settings.republish_seconds)
        return JobStatus.PENDING, clock.reading

    def publish(self, job: Job) -> None:
        if job.status is JobStatus.SENT:
            self.outgoing.append(job)

    def lock_statuses(self, run_ids: Sequence[int]) -> dict[int, WorkflowStatus]:
        found = runs.statuses(self.db, run_ids, lock=True, wait=self.waits_for_runs)
        self._require_gone([run_id for run_id in run_ids if run_id not in found])
        return found

    def _require_gone(self, not_locked: Sequence[int]) -> None:
        if not self.waits_for_runs and (skipped := runs.statuses(self.db, not_locked)):
            raise DatabaseBusy(
                f"Another transaction is holding the lock on workflow {min(skipped)}. Commit or roll back "
                "the transaction that was passed to a call on it as connection=."
            )


class Change(View):
    """Writes are buffered, so a plain step sends one statement for each table, and all in one round trip.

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
        self.tx = tx
        self._locked = locked
        self._saved_entries = run.entries
        self._saved_columns = runs.small_columns(run)
        self._saved_ledger: str | None = None
        self._is_new = self.lacks_search_rows = is_new
        self._search_terms: dict[int, bytes | None] = {}
        self._long_texts: dict[str, str] = {}
        # A handler that returns the whole state has not changed its long values.
        self._stored = set() if is_new else set(long_digests(run.entries))
        self._fetched: dict[str, str] = {}
        self._events: list[Event] = []
        self._snapshots: list[tuple[int, str, str, Entries]] = []
        self._branch_outputs: dict[int, str] = {}
        self._branch_errors: dict[int, str] = {}
        self._new_jobs: list[Job] = []
        self._finished: Job | None = None
        super().__init__(tx.context, run, clock, self._query, definition)
        tx.changes[run.id] = self
        tx.clock = tx.clock or clock

    @property
    def db(self) -> Connection:
        """The connection, with the run locked and everything so far written."""
        self.unsent_writes().send()
        return self.tx.db

    def unsent_writes(self) -> Packet:
        """For a query that is to follow them in their round trip."""
        packet = Packet(self.tx.db)
        if not self._locked:
            self._write_run(packet)
        self._write_rows(packet)
        return packet

    def _query(self, work: Callable[[Connection], T], /) -> T:
        return work(self.db)

    def fetch(self, digest: str) -> str:
        if text := self._long_texts.get(digest):
            return text
        read = partial(blobs.read, run_id=self.run.id, digest=digest)
        if self.tx.on_worker:
            return self.context.long_texts.get(digest, partial(read, self.tx.db))
        if self.tx.outside is None:
            return read(self.tx.db)
        return blobs.find(self.tx.db, self.run.id, digest) or self.tx.outside(read)

    def fetch_once(self, digest: str) -> str:
        """For a text that many children get."""
        if digest not in self._fetched:
            self._fetched[digest] = self.fetch(digest)
        return self._fetched[digest]

    def keep(self, entry: Entry) -> Entry:
        return pack_entry(entry, self._long_texts)

    def store_texts(self, by_digest: dict[str, str]) -> None:
        self._long_texts.update(by_digest)

    def pack(self, entries: Entries) -> Entries:
        return {key: pack_entry(entry, self._long_texts) for key, entry in entries.items()}

    def store_snapshot(self, position: int, step_name: str, handler: str, entries: Entries) -> None:
        self._snapshots.append((position, step_name, handler, entries))

    def end_branch(self, position: int, output: str | None, error: str | None) -> None:
        if output is not None:
            self._branch_outputs[position] = output
        if error is not None:
            self._branch_errors[position] = error

    def record(self, kind: str, **details: Any) -> None:
        """Add an event, about the current step unless ``details`` name another."""
        ledger = self.run.ledger
        ledger.events += 1
        here = {"step_index": self.run.step, "step_name": self.definition.step_name(self.run.step)}
        present = {key: value for key, value in {**here, **details}.items() if value is not None}
        if actor := actors.current.get():
            present.setdefault("actor", actor)
        self._events.append(Event(ledger.events, kind, self.clock.now(), present))

    @property
    def activation(self) -> int:
        return self.run.ledger.activation

    def label(self, name: str) -> str:
        return f"{self.definition.plan.name}.{name}"

    def new_job(self, job_id: str, details: JobDetails) -> Job:
        details = replace(details, headers=self.run.headers)
        return Job(self.run.id, job_id, *self.lane(details.handler), secrets.randbits(62), details)

    def enqueue(self, job: Job, due_at: int = 0) -> None:
        """Write the job's outbox row. If it is due, this process publishes it straight after the commit."""
        now, settings = self.clock.now(), self.context.settings
        job = replace(job.with_details(ticket=None) if job.details.ticket else job, due_at=due_at)
        if self.holds_back(job):
            self.hold(job, JobStatus.PARKED, 0)
        elif due_at > now:
            self.hold(job, JobStatus.PENDING, due_at)
            self.tx.has_near_timers |= due_at - now <= micros(settings.countdown_horizon_seconds)
        elif wanted := self._slots_for(job):
            allowances = {need.limit.name: need.allowance for need in wanted}
            ticket = Ticket(secrets.randbits(62), allowances, sum(bool(need.limit.rate) for need in wanted))
            self.run.ledger.has_tickets, self.run.ledger.format = True, max(self.run.ledger.format, 2)
            # Written as if it had its slots, which mostly saves writing it again.
            job = self.hold(job.with_details(ticket=ticket), *self.tx.status_when_due(self.clock))
            self.tx.slots.asked.append((job, wanted))
        elif self.tx.claim_next and (claimed := self.tx.claim_next(self, job)):
            self._new_jobs.append(claimed)
        else:
            self.tx.publish(self.hold(job, *self.tx.status_when_due(self.clock)))

    def _slots_for(self, job: Job) -> list[needs.Need]:
        """A job that goes out without its slots is dealt with by the worker that claims it."""
        if self.tx.borrowed and not (job.kind is JobKind.START and self.tx.slots.has_room_for_run):
            return []  # it would hold the allowance's lock for as long as the caller likes
        found = needs.of_job(self, job)
        return found if isinstance(found, list) else []

    def holds_back(self, job: Job) -> bool:
        return job.kind in PAUSED_JOBS and (
            self.run.status is WorkflowStatus.PAUSED
            or (self.run.live and self.waits_to_start and job.kind is not JobKind.START)
        )

    def drop_jobs(self, kinds: Collection[JobKind], *, by_key: bool = False) -> None:
        """Those that no worker has claimed."""
        jobs.delete_unclaimed(self.db, self.run.id, kinds, by_key=by_key)
        if self.run.ledger.has_tickets and self.tx.borrowed:
            self.follow_up()
        elif self.run.ledger.has_tickets:
            self.tx.slots.to_check.add(self.run.id)

    def proceed_soon(self) -> None:
        """Move the run on in this transaction, once the work at hand is done."""
        self.tx.to_proceed[self.run.id] = self

    def wake_later(self) -> None:
        """Have a worker go on with the run, in a transaction of its own."""
        details = WakeDetails(activation=self.activation, label=self.label("wake"))
        self.enqueue(self.new_job(f"wake.{secrets.token_hex(8)}", details))

    def follow_up(self, *, retries_compensation: bool | None = None) -> None:
        """Have a worker bring the run's other rows into line with what a caller's transaction did to it."""
        details = FollowUpDetails(
            activation=self.activation,
            label=self.label("follow_up"),
            retries_compensation=retries_compensation,
        )
        self.enqueue(self.new_job(f"follow_up.{secrets.token_hex(8)}", details))

    def log_error(
        self, step_name: str | None, message: str, *arguments: object, is_news: bool = True
    ) -> None:
        """Only if the transaction commits, so that one that is repeated logs once.

        An error tracker is told too, unless it has heard of the cause from another run.
        """
        fields = log_context.current.get() or {}
        is_own = fields.get("workflow_id") == self.run.id
        attempt, error = (fields["attempt"], self.tx.raised) if is_own else (None, None)
        about = log_context.about(self.run.id, step_name, attempt)
        if is_news:
            tags = {**about[log_context.ATTRIBUTE], "workflow_name": self.definition.plan.name}
            self.tx.after_commit.append(
                partial(tracing.report, error or message % arguments, tags, headers.decode(self.run.headers))
            )
        extra = {**about, tracing.REPORTED: True}
        self.tx.after_commit.append(partial(log.error, message, *arguments, extra=extra))

    def hold(self, job: Job, status: JobStatus, check_at: int) -> Job:
        """Write the job's outbox row without publishing it."""
        job = replace(job, status=status, check_at=check_at, claim=None, worker=None, task_id=None)
        self._new_jobs.append(job)
        return job

    def finish(self, job: Job) -> None:
        """Delete a claimed job. The whole transaction fails if the claim no longer holds."""
        if isinstance(job, BatchItem):
            return
        if self._finished is not None:
            self.unsent_writes().send()
        self._finished = job
        if ticket := job.details.ticket:
            self.tx.slots.freed[ticket.number] = (job.run_id, ticket)

    def save(self) -> None:
        self.tx.save([self])

    def write(self, packet: Packet) -> None:
        self._write_run(packet)
        self._write_rows(packet)

    def _write_run(self, packet: Packet) -> None:
        run, columns, ledger = self.run, runs.small_columns(self.run), self.run.ledger.dumps()
        values = {name: value for name, value in columns.items() if value != self._saved_columns[name]}
        if self.definition.plan.search_paths:
            self._find_search_terms(self.definition.plan.search_paths)
        if run.entries is not self._saved_entries:
            values["state"] = run.entries = self._saved_entries = self.pack(run.entries)
        if "step" in values:
            values["step_name"] = self.definition.step_name(run.step)
        if self._is_new and run.revision == 0 and not values:
            runs.save_first_ledger(packet, run, ledger)
        elif values or ledger != self._saved_ledger:
            runs.save_if_unchanged(packet, run, {**values, "ledger": ledger}, Outdated)
        self._saved_columns, self._saved_ledger, self._locked = columns, ledger, True

    def _find_search_terms(self, paths: Sequence[Sequence[str]]) -> None:
        old, new = self._saved_entries, self.run.entries
        for place, path in enumerate(paths):
            if self.lacks_search_rows or old.get(path[0]) != new.get(path[0]):
                self._search_terms[place] = None
                with suppress(LookupError):
                    self._search_terms[place] = search.term(path, self.state.at(path))

    def _write_rows(self, packet: Packet) -> None:
        run_id, finished, new_jobs = self.run.id, self._finished, self._new_jobs
        self._finished, self._new_jobs = None, []
        if finished is not None and new_jobs:
            jobs.replace_if_mine(packet, finished, new_jobs.pop(0), LeaseLost)
        elif finished is not None:
            jobs.delete_if_mine(packet, finished, LeaseLost)
        jobs.insert(packet, new_jobs)
        if texts := {digest: text for digest, text in self._long_texts.items() if digest not in self._stored}:
            blobs.insert(packet, run_id, texts)
            self._stored.update(texts)
            if self.tx.on_worker:
                self.context.long_texts.add(texts)
        self._long_texts.clear()
        if self._branch_outputs or self._branch_errors:
            branches.end(packet, run_id, self._branch_outputs, self._branch_errors)
            self._branch_outputs, self._branch_errors = {}, {}
        if self._search_terms:
            search.write(packet, run_id, self._search_terms, is_first=self.lacks_search_rows)
            self._search_terms, self.lacks_search_rows = {}, False
        while self._snapshots:
            snapshots.insert(packet, run_id, *self._snapshots.pop())
        events.insert(packet, run_id, self._events)
        self._events = []
