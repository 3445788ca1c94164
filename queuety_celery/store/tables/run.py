"""A run as the engine holds it in memory."""

from enum import Enum
from typing import Any, NamedTuple

from msgspec import Struct, field

from ...failure import IN_DOUBT, Doubt, Failure, FailureKind
from ...model import LIVE, CompensationState, WorkflowStatus
from ...steps.outcomes import Advance
from ...values.state import Entries, Entry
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
    has_legs: bool = False
    runs_all: bool = False
    """A failure stops nothing, and fails the step once every branch has ended."""
    first_failure: tuple[int, Failure] | None = None
    """With ``runs_all``: the lowest position that has failed, and why."""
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
    cut_short: list[int] = []
    """Branches that returned after they had seen ``cancelled``. A retry runs them again."""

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
    completes: bool = False
    """An operator has given the step's output, so it counts as completed."""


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
    doubt: Doubt | None = None
    """Set once an attempt that did not succeed may have had its effect."""
    began_with: Entries | None = None
    """The state that the step's last attempt got. Set once a signal or an operator has changed that."""
    stream_restarts: int = 0
    signals_ahead: int | None = None
    """How many more signals ``on_signal`` may handle before the step has its turn."""
    retry_arguments: dict[str, Entry] = {}
    """By job: those that its task gave to ``retry()``. They outlast the job, for ``retry_workflow``."""
    late: Advance | None = None
    """The result of a step that finished after the run had stopped."""
    exit: Exit | None = None
    due_at: int | None = None
    fan: Fan | None = None
    wait: Wait | None = None
    child: int | None = None
    """The id of the run that a ``run_workflow`` step has started, or that has replaced the step's task."""
    started_ids: list[int] | None = None

    @property
    def status(self) -> WorkflowStatus:
        """That of a run which is neither paused nor over."""
        if self.phase is not Phase.ACTIVE or not (self.wait or self.child):
            return WorkflowStatus.RUNNING
        for_signals = self.wait and self.wait.for_signals
        return WorkflowStatus.WAITING_FOR_SIGNAL if for_signals else WorkflowStatus.WAITING_FOR_WORKFLOWS

    def note_doubt(self, doubt: Doubt) -> None:
        if self.doubt is not Doubt.STILL_RUNNING:
            self.doubt = doubt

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


class Round(_Part):
    number: int = 1
    first_event: int = 0
    last_child: int = 0
    """The highest id among the runs that earlier rounds have started."""


class Family(_Part):
    """A run's place below the run that started it."""

    ancestors: list[int] = []
    """The root first. Empty for a run of ``start_workflows``, which is independent."""
    item_index: int | None = None
    is_leg: bool = False
    found_by: list[tuple[list[str], str]] = []
    """The ``search_by`` paths of the runs above it, each with its encoded value when this run started."""
    returned: list[str] = []
    """For a leg: the keys that its steps have returned."""


class Undo(_Part):
    has_begun: bool = False
    """From then on the run cannot be retried."""
    error: str | None = None
    has_snapshots: bool = False
    has_children: bool = False
    """It has started legs, or has kept or cancelled a child."""
    has_strays: bool = False
    """It may have rows in the table of stray branches."""
    is_dismissed: bool = False

    @property
    def is_in_doubt(self) -> bool:
        """A compensation waits for a person's decision. The engine alone words the start of ``error``."""
        return (self.error or "").startswith(IN_DOUBT)


class Answer(NamedTuple):
    """A signal that only one gate may take."""

    number: int
    step: str
    name: str


class Gates(_Part):
    answers: list[Answer] = []
    """Those that their gates have yet to take."""
    passed: list[str] = []
    """The waits for signals that the run has left, since its start or its last rewind."""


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
    has_lost_slots: bool = False
    """Its slots were given to others while nobody could read it."""

    # The rest is one document, in the column ``details``.
    uid: str
    """Idempotency keys are derived from it."""
    events: int = 0
    visit: Visit = field(default_factory=Visit)
    failure: Failure | None = None
    deadline_at: int | None = None
    signals_waiting: int = 0
    """How many signals ``on_signal`` has yet to handle."""
    may_have_signals: bool = False
    failed_branches: int = 0
    """How many had failed in the fan-outs that this round has gone on from."""
    begun_signal: int = 0
    """The number of the last signal whose handler has failed an attempt."""
    schedule_id: int | None = None
    written_by_signals: dict[str, int] = {}
    """The number of the signal by which ``on_signal`` wrote each key. An older signal does not replace it."""
    has_artifacts: bool = False
    groups: dict[str, dict[str, Any]] = {}
    """For each group of started runs: their ``ids`` as an entry, and whether it has been ``awaited``."""
    queue: str = ""
    """The default queue of the code base that it belongs to. If empty, each publisher takes its own."""
    routes: dict[str, dict[str, Any]] = {}
    """Handler options known at dispatch, for processes that do not have the handler."""
    origins: list[tuple[str, int, int]] = []
    """For a replayed run: the uid, last visit and last event of each run that it was before."""
    imported_at: int = 0
    """The visit in which it was replayed away from its source. Run ids from before then are foreign."""
    is_exported: bool = False
    """It has been exported during this pause, so a copy may have taken its place."""
    replaceable: list[str] = []
    """The keys of the state that a wait may replace: typed defaults, and what waits wrote."""
    unreported: list[tuple[str | None, str, bool]] = []
    """The errors of a caller's transaction, for a worker to log: step, message, and whether to report it."""
    gates: Gates = field(default_factory=Gates)
    usage: Usage = field(default_factory=Usage)
    round: Round = field(default_factory=Round)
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
    def cannot_restart(self) -> bool:
        """It has failed at a ``restart``, for something in doubt."""
        return (
            self.failed_not_undone and self.failure is not None and self.failure.kind is FailureKind.IN_DOUBT
        )

    @property
    def takes_signal_first(self) -> bool:
        """Whether ``on_signal`` comes before the next attempt of the step."""
        visit, fan = self.visit, self.visit.fan
        is_partly_done = fan is not None and (fan.succeeded or fan.has_settled() or fan.has_legs)
        return bool(self.signals_waiting) and visit.has_started and not (visit.doubt or is_partly_done)

    @property
    def shown_error(self) -> str | None:
        """As its row has it. What is in doubt comes first, because somebody has to act on that."""
        return "\n".join(filter(None, [self.undo.error, self.error])) if self.undo.is_in_doubt else self.error
