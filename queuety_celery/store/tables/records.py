"""Rows as the engine holds them in memory."""

from dataclasses import dataclass, field, replace
from enum import Enum
from typing import Any, Generic
from uuid import UUID

from typing_extensions import TypeVar

from ...model import LIVE, WorkflowStatus
from ...values import codec, formats
from ...values.state import Entries
from ..db.columns import load_document
from .job_details import BranchDetails, JobDetails, JobKind, Ticket

E = TypeVar("E", bound=Enum)
D = TypeVar("D", bound=JobDetails, default=JobDetails, covariant=True)

Row = Any
"""A result row, read by column name. Its type is spelled differently in SQLAlchemy 2.0 and 2.1."""


def member(kind: type[E], text: str) -> E:
    """Of an enum, from the column that holds its value."""
    try:
        return kind(text)
    except ValueError:
        raise formats.Damaged(f"{text!r:.40} is no {kind.__name__}") from None


@dataclass
class Fan:
    """The counts of a fan-out, so that no branch has to read the others."""

    total: int
    needed: int | None
    window: int
    handlers: list[str | None]
    """None stands for a leg."""
    reducer: str | None
    chord: str | None
    succeeded: int = 0
    failed: int = 0
    out: int = 0
    """Branches and batches that have a job, and legs that have not ended."""
    next: int = 0
    """The first position that has not been released."""
    reported: int = 0
    """Branches that ended as members of the chord."""
    carried: list[int] = field(default_factory=list)
    """Branches that were still running at a retry."""
    batch_size: int = 1
    returned: list[tuple[int, int, bool]] = field(default_factory=list)
    """What batches left undone: a range of positions, and whether they must run one to a task."""

    def to_document(self) -> dict[str, Any]:
        unknown_to_format_1 = () if self.batch_size > 1 else ("batch_size", "returned")
        return {key: value for key, value in vars(self).items() if key not in unknown_to_format_1}

    def has_settled(self) -> bool:
        return (
            self.succeeded + self.failed == self.total
            if self.needed is None
            else self.succeeded >= self.needed
        )


@dataclass
class Wait:
    for_signals: bool
    timeout_at: int | None = None
    seen: int = 0
    """The number of the last signal that was examined."""
    matched: dict[str, int] = field(default_factory=dict)
    needed: int = 0
    """Runs that must still complete."""
    spare: int = 0
    """Runs that may still fail."""

    @property
    def status(self) -> WorkflowStatus:
        return WorkflowStatus.WAITING_FOR_SIGNAL if self.for_signals else WorkflowStatus.WAITING_FOR_WORKFLOWS


@dataclass
class Visit:
    """Where a run is within its current step. Each activation starts with a new one."""

    entered: bool = False
    charged: bool = False
    retried: bool = False
    failed: bool = False
    """The step itself failed the run, as opposed to a deadline."""
    started: bool = False
    """Some of the step's work has begun, so ``partial=True`` compensates it."""
    late: dict[str, Any] | None = None
    """The result of a step that finished after the run had stopped."""
    closed: bool = False
    """Compensation has decided what this step needs."""
    due_at: int | None = None
    fan: Fan | None = None
    wait: Wait | None = None
    child_id: int | None = None
    started_ids: list[int] | None = None
    leaving: dict[str, Any] | None = None
    """The step will not complete. This is where the run goes once the step's work has stopped."""


@dataclass
class Ledger:
    """The engine's own data about a run, kept apart from the user's state."""

    uid: str
    format: int = 1
    """Of this document and of the definition. A worker that cannot read it leaves the run alone."""
    activation: int = 1
    events: int = 0
    transitions: int = 0
    cost: int = 0
    deadline_at: int | None = None
    repeats: dict[str, int] = field(default_factory=dict)
    """Backward jumps so far, by the index of the step that made them."""
    payload_keys: list[str] = field(default_factory=list)
    written: list[list[str]] = field(default_factory=list)
    started_workflows: int = 0
    groups: dict[str, dict[str, Any]] = field(default_factory=dict)
    ancestors: list[int] = field(default_factory=list)
    """The runs whose ``run_workflow`` steps are waiting for this one."""
    has_artifacts: bool = False
    undoing: bool = False
    undo_error: str | None = None
    has_snapshots: bool = False
    routes: dict[str, dict[str, Any]] = field(default_factory=dict)
    """Handler options known at dispatch, for workers that do not have the handler."""
    origins: list[tuple[str, int, int]] = field(default_factory=list)
    """For a replayed run: the uid, last activation and last event of each run that it was before."""
    imported_at: int = 0
    """The activation at which it was replayed away from its source. Run ids from before then are foreign."""
    has_legs: bool = False
    reports_to: list[str] | None = None
    """For a run that is undone with its parent: the queue, priority and label of the parent's wake job."""
    is_leg: bool = False
    returned: list[str] = field(default_factory=list)
    """For a leg: the keys that its steps have returned."""
    signals_waiting: int = 0
    """How many signals ``on_signal`` has yet to handle."""
    has_tickets: bool = False
    start_job: str | None = None
    """The id of the job that ends the run's wait for its debounce or its limits."""
    starts_at: int | None = None
    """For a debounced run that has not started."""
    first_dispatch_at: int | None = None
    """For a debounced run."""
    last_dispatch_at: int | None = None
    """For a run that is debounced, or that replaces others."""
    allowances: dict[str, list[str | None]] = field(default_factory=dict)
    """Once it has held slots: each limit's allowance and share, whatever the state has become since."""
    ticket: Ticket | None = None
    """For the slots that the run holds as a whole."""
    held_above: list[str] = field(default_factory=list)
    """The allowances of which the runs that wait for this one hold slots."""
    is_replaced: bool = False
    is_mended: bool = False
    """An operator has changed its state or its definition."""
    visit: Visit = field(default_factory=Visit)

    def uid_at(self, position: int) -> str:
        """Work begun before an export keeps its idempotency keys, and so does its undoing.

        ``position`` is an activation or, for a hook, its event's number negated.
        """
        return next((uid for uid, last, events in self.origins if -events <= position <= last), self.uid)

    def dumps(self) -> str:
        visit = {key: value for key, value in vars(self.visit).items() if value}
        if self.visit.fan:
            visit["fan"] = self.visit.fan.to_document()
        if self.visit.wait:
            visit["wait"] = vars(self.visit.wait)
        rest = {key: value for key, value in vars(self).items() if value and key != "format"}
        return codec.dump_json(formats.numbered({**rest, "visit": visit}, self.format))

    @classmethod
    def loads(cls, text: str) -> "Ledger":
        number, document = formats.read_number(load_document(text), "its ledger")
        visit = formats.build(Visit, document.get("visit"), "its ledger's visit")
        for part, kind in _VISIT_PARTS.items():
            if (fields := getattr(visit, part)) is not None:
                setattr(visit, part, formats.build(kind, fields, f"its ledger's {part}"))
        if ticket := document.get("ticket"):
            document["ticket"] = formats.build(
                Ticket, dict(zip(Ticket._fields, ticket, strict=False)), "its ticket"
            )
        return formats.build(cls, {**document, "format": number, "visit": visit}, "its ledger")


_VISIT_PARTS = {"fan": Fan, "wait": Wait}


@dataclass
class Run:
    id: int
    status: WorkflowStatus
    compensation: str | None
    revision: int
    step: int
    definition_hash: str
    error: str | None
    finished_at: int | None
    entries: Entries
    ledger: Ledger
    headers: str | None = None
    """Encoded. None for a run of the first release, whose messages get those of whoever publishes them."""

    @property
    def live(self) -> bool:
        return self.status in LIVE

    @property
    def failed_not_undone(self) -> bool:
        """There is still a choice between going on and undoing."""
        return self.status is WorkflowStatus.FAILED and not self.ledger.undoing

    @property
    def visit(self) -> Visit:
        return self.ledger.visit


class JobStatus(str, Enum):
    PENDING = "pending"
    """To be published; ``check_at`` is when."""
    SENT = "sent"
    """With the broker; ``check_at`` is when it may be considered lost."""
    RUNNING = "running"
    """Claimed; ``check_at`` is the end of its lease."""
    PARKED = "parked"
    """Held back until its run is resumed."""
    LIMITED = "limited"
    """Waiting for the slots of its ticket."""


@dataclass
class Job(Generic[D]):
    run_id: int
    id: str
    queue: str
    """Empty for the app's default queue."""
    priority: str
    task_number: int
    details: D
    due_at: int = 0
    """Zero for at once."""
    attempt: int = 0
    status: JobStatus = JobStatus.PENDING
    check_at: int = 0
    claim: int | None = None
    worker: str | None = None
    task_id: str | None = None

    @property
    def kind(self) -> JobKind:
        return self.details.kind

    @property
    def activation(self) -> int:
        return self.details.activation

    @property
    def handler(self) -> str | None:
        return self.details.handler

    def with_details(self, **changes: Any) -> "Job[D]":
        return replace(self, details=replace(self.details, **changes))

    def outside_chord(self) -> "Job[D]":
        return self.with_details(chord=None) if isinstance(self.details, BranchDetails) else self

    @property
    def next_task_id(self) -> str:
        """The Celery task id of this job's message."""
        return str(UUID(int=self.task_number << 64 | self.run_id, version=4))


class BatchItem(Job[BranchDetails]):
    """One item while its batch has it. It has no row of its own."""


@dataclass(frozen=True)
class Event:
    number: int
    kind: str
    created_at: int
    details: dict[str, Any]
