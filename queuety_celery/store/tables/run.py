"""A run as the engine holds it in memory."""

from enum import Enum
from typing import Any

from msgspec import Struct, field

from ...failure import Failure, FailureKind
from ...model import LIVE, CompensationState, WorkflowStatus
from ...steps.outcomes import Advance
from ...values.state import Entries
from .job import Ticket


class _Part(Struct, omit_defaults=True, forbid_unknown_fields=True):
    """Stored as JSON, without the fields that have their defaults."""


class Phase(str, Enum):
    """How far a visit is. A visit that completes has no phase of its own, since the next one begins."""

    READY = "ready"
    """The step is about to be entered: for the first time, or again after a retry."""
    ACTIVE = "active"
    """The step's work is queued or running, or the step is waiting."""
    FAILED = "failed"
    """The step has failed the run. A deadline or a cancel leaves the phase as it is."""
    LEAVING = "leaving"
    """The step will not complete. Its work is being stopped, so that the run can take the visit's exit."""
    CLOSED = "closed"
    """Nothing of the step is in flight, and the compensation that it is owed has been recorded."""


class Fan(_Part):
    """The counts of a fan-out, so that no branch has to read the others."""

    total: int
    needed: int | None
    window: int
    batch_size: int = 1
    succeeded: int = 0
    failed: int = 0
    out: int = 0
    """Branches and batches that have a job, and legs that have not ended."""
    next: int = 0
    """The first position that has not been released."""
    carried: list[int] = []
    """Branches that were still running at a retry."""
    returned: list[tuple[int, int, bool]] = []
    """What batches left undone: a range of positions, and whether they must run one to a task."""

    def has_settled(self) -> bool:
        if self.needed is None:
            return self.succeeded + self.failed == self.total
        return self.succeeded >= self.needed


class Wait(_Part):
    """A wait for signals or for other runs."""

    for_signals: bool
    timeout_at: int | None = None
    has_timers: bool = False
    """It has a time-out or reminders."""
    seen: int = 0
    """The number of the last signal that was examined."""
    matched: dict[str, int] = {}
    needed: int = 0
    """Runs that must still complete."""
    spare: int = 0
    """Runs that may still fail."""


class Child(_Part):
    """The run that a ``run_workflow`` step has started."""

    id: int
    first_state: Entries | None = None
    """What it started with. Set once a signal or an operator has changed the parent's state."""


class Exit(_Part):
    """Where a run goes from a step that will not complete."""

    event: str
    """The kind of event that is recorded when the run moves."""
    outcome: Advance
    facts: dict[str, Any] = {}
    """For that event."""
    failure: Failure | None = None
    """The one that took an error route."""
    retries_undo: bool = False
    """The run was retried because a child or a leg could not be undone."""


class Visit(_Part):
    """One entry into a step. At most one of its last five fields is set."""

    number: int = 1
    """Jobs and links carry it, so those of earlier visits are harmless."""
    phase: Phase = Phase.READY
    is_retried: bool = False
    """The step has been entered before in this visit, and some of that work may still exist."""
    is_paid: bool = False
    """It has been counted against the run's budgets."""
    has_started: bool = False
    """Some of the step's work has begun, so ``partial=True`` compensates it."""
    cut_off: FailureKind | None = None
    """Set once an attempt has timed out or lost its worker."""
    late: Advance | None = None
    """The result of a step that finished after the run had stopped."""
    exit: Exit | None = None
    due_at: int | None = None
    fan: Fan | None = None
    wait: Wait | None = None
    child: Child | None = None
    started_ids: list[int] | None = None

    @property
    def status(self) -> WorkflowStatus:
        """That of a run which is neither paused nor over."""
        if self.phase is not Phase.ACTIVE or not (self.wait or self.child):
            return WorkflowStatus.RUNNING
        for_signals = self.wait and self.wait.for_signals
        return WorkflowStatus.WAITING_FOR_SIGNAL if for_signals else WorkflowStatus.WAITING_FOR_WORKFLOWS

    def enter_again(self) -> None:
        if self.phase is Phase.ACTIVE:
            self.phase = Phase.READY


class Usage(_Part):
    """What budgets, loops and pruning count. A fork inherits it."""

    transitions: int = 0
    cost: int = 0
    started_workflows: int = 0
    repeats: dict[str, int] = {}
    """Backward jumps so far, by the index of the step that made them."""
    payload_keys: list[str] = []
    """The keys that pruning always keeps."""
    written: list[list[str]] = []
    """The keys that the last steps wrote, as far back as pruning looks."""


class Family(_Part):
    """A run's place below the run that started it."""

    ancestors: list[int] = []
    """The root first. Empty for a run of ``start_workflows``, which is independent."""
    item_index: int | None = None
    is_leg: bool = False
    returned: list[str] = []
    """For a leg: the keys that its steps have returned."""


class Undo(_Part):
    has_begun: bool = False
    """From then on the run cannot be retried."""
    error: str | None = None
    has_snapshots: bool = False
    has_children: bool = False
    """It has started legs, or has kept or cancelled a child."""


class Start(_Part):
    """A run's wait for its debounce and its limits."""

    job_id: str | None = None
    """Of the job that ends the wait."""
    at: int | None = None
    """For a debounced run that has not started."""
    first_dispatch_at: int | None = None
    """For a debounced run."""
    last_dispatch_at: int | None = None
    """For a run that is debounced, or that replaces others."""


class Slots(_Part):
    """What limits know of a run."""

    has_tickets: bool = False
    """Some job of the run has asked for slots."""
    ticket: Ticket | None = None
    """For the slots that the run holds as a whole."""
    allowances: dict[str, tuple[str, str | None]] = {}
    """Once it has held slots: each limit's allowance and share, whatever the state has become since."""
    held_above: list[str] = []
    """The allowances of which its ancestors hold slots."""
    is_replaced: bool = False


class Run(_Part, kw_only=True):
    # These are columns of its row.
    id: int = 0
    status: WorkflowStatus = WorkflowStatus.RUNNING
    compensation: CompensationState | None = None
    revision: int = 0
    step: int = 0
    definition_hash: str = ""
    error: str | None = None
    finished_at: int | None = None
    entries: Entries = {}
    headers: str | None = None
    """Encoded. With None, its messages get the headers of whoever publishes them."""

    # The rest is one document, in the column ``details``.
    uid: str
    """Idempotency keys are derived from it."""
    events: int = 0
    visit: Visit = field(default_factory=Visit)
    failure: Failure | None = None
    deadline_at: int | None = None
    signals_waiting: int = 0
    """How many signals ``on_signal`` has yet to handle."""
    has_artifacts: bool = False
    groups: dict[str, dict[str, Any]] = {}
    """For each group of started runs: their ``ids`` as an entry, and whether it has been ``awaited``."""
    routes: dict[str, dict[str, Any]] = {}
    """Handler options known at dispatch, for processes that do not have the handler."""
    origins: list[tuple[str, int, int]] = []
    """For a replayed run: the uid, last visit and last event of each run that it was before."""
    imported_at: int = 0
    """The visit in which it was replayed away from its source. Run ids from before then are foreign."""
    usage: Usage = field(default_factory=Usage)
    family: Family = field(default_factory=Family)
    undo: Undo = field(default_factory=Undo)
    start: Start = field(default_factory=Start)
    slots: Slots = field(default_factory=Slots)

    @property
    def live(self) -> bool:
        return self.status in LIVE

    @property
    def is_over(self) -> bool:
        """It has ended, and so have its compensations and hooks."""
        return self.status not in LIVE and self.compensation != "running"

    @property
    def failed_not_undone(self) -> bool:
        """There is still a choice between going on and undoing."""
        return self.status is WorkflowStatus.FAILED and not self.undo.has_begun

    @property
    def child_id(self) -> int | None:
        """Of the current step's child."""
        return self.visit.child.id if self.visit.child else None
