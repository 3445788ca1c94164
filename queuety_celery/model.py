"""The plain values that users see, and which operation fits which status."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from enum import Enum
from typing import Any, Final, Literal, get_args

from .errors import InvalidTransition

END: Final = "__end__"
"""As a target: complete the run."""
NEXT: Final = "__next__"
"""As a target: go on with the step that follows."""
CANCEL: Final = "__cancel__"
"""As a target: cancel the run, which undoes its completed steps."""


class _Choice(str, Enum):
    def __str__(self) -> str:
        return str(self.value)


class WorkflowStatus(_Choice):
    """Where a run is in its life. A run in a delay, a back-off or a limit's line is ``running``."""

    RUNNING = "running"
    COMPLETED = "completed"
    FAILED = "failed"
    PAUSED = "paused"
    WAITING_FOR_SIGNAL = "waiting_for_signal"
    WAITING_FOR_WORKFLOWS = "waiting_for_workflows"
    CANCELLED = "cancelled"


class Priority(_Choice):
    """How soon a task is taken, compared with the others in its queue."""

    LOW = "low"
    NORMAL = "normal"
    HIGH = "high"
    URGENT = "urgent"


class ForEachMode(_Choice):
    """How many of a ``for_each``'s branches must succeed."""

    ALL = "all"
    ALL_SETTLED = "all_settled"
    FIRST_SUCCESS = "first_success"
    QUORUM = "quorum"


class WaitMode(_Choice):
    """How many of the awaited signals or runs end a wait."""

    ALL = "all"
    ANY = "any"
    QUORUM = "quorum"


StatusName = Literal[
    "running", "completed", "failed", "paused", "waiting_for_signal", "waiting_for_workflows", "cancelled"
]
PriorityName = Literal["low", "normal", "high", "urgent"]
ForEachModeName = Literal["all", "all_settled", "first_success", "quorum"]
WaitModeName = Literal["all", "any", "quorum"]
BackoffName = Literal["exponential", "linear", "fixed"]
WaitType = Literal["signal", "workflow", "delay", "limit", "handler"]
CompensationState = Literal["running", "completed", "failed"]

_WAITING = (WorkflowStatus.WAITING_FOR_SIGNAL, WorkflowStatus.WAITING_FOR_WORKFLOWS)
ACTIVE: Final = (WorkflowStatus.RUNNING, *_WAITING)
LIVE: Final = (*ACTIVE, WorkflowStatus.PAUSED)
ENDED: Final = tuple(status for status in WorkflowStatus if status not in LIVE)
COMPENSATION_STATES: Final = ("running", "completed", "failed")

_ALLOWED_FROM: Final = {
    "pause": ACTIVE,
    "resume": (WorkflowStatus.PAUSED,),
    "retry": (WorkflowStatus.FAILED,),
    "cancel": (*LIVE, WorkflowStatus.FAILED),
    "signal": (*LIVE, WorkflowStatus.FAILED),
}


def require_status(operation: str, workflow_id: int, status: WorkflowStatus) -> None:
    allowed = _ALLOWED_FROM[operation]
    if status not in allowed:
        raise InvalidTransition(
            f"Cannot {operation} workflow {workflow_id}: it is {status}, "
            f"and {operation} needs a run that is {' or '.join(allowed)}."
        )


@dataclass(frozen=True)
class WorkflowSummary:
    """A run without its state, as ``list_workflows`` gives it."""

    workflow_id: int
    name: str
    status: WorkflowStatus
    current_step: int
    current_step_name: str | None
    total_steps: int
    error: str | None
    compensation: str | None
    parent_workflow_id: int | None
    definition_version: str | None
    definition_hash: str
    idempotency_key: str | None
    created_at: datetime
    finished_at: datetime | None


@dataclass(frozen=True)
class WorkflowState(WorkflowSummary):
    """A run at one moment, as ``workflow_status`` gives it.

    ``progress`` is what the handler last gave to ``heartbeat``, or a fan-out's ``total``, ``succeeded`` and
    ``failed``. ``budget`` has ``transitions``, ``cost_units``, ``state_bytes`` and ``started_workflows``, the
    five budgets, and ``deadline``. ``wait_type`` says what the other fields of a wait hold:

    - ``"delay"``: ``wait_details["until"]`` is the end of the delay or the debounce.
    - ``"signal"``: ``waiting_for`` has the signals' names. ``wait_details`` has ``matched``, ``remaining``,
      ``result_key``, ``correlation_key``, ``correlation_value``, ``timeout_at``, ``gate`` (its kind) and
      ``gate_id``.
    - ``"workflow"``: ``waiting_for`` has the ids as text. ``wait_details`` has ``matched``, ``remaining``,
      ``failed``, ``result_key``, ``quorum``, ``group_key`` and ``timeout_at``.
    - ``"limit"`` and ``"handler"``: ``waiting_for`` has the names of the limits, or of the missing handler.
    """

    state: dict[str, Any]
    wait_type: str | None
    wait_mode: str | None
    waiting_for: list[str]
    wait_details: dict[str, Any] | None
    progress: Any
    budget: dict[str, Any]
    artifact_keys: list[str]
    round: int = 1
    """It rises at each ``restart``."""


Cause = Literal[
    "completed",
    "failed",
    "cancelled",
    "compensating",
    "compensation_failed",
    "paused",
    "running",
    "queued",
    "no_consumer",
    "no_relay",
    "worker_lost",
    "backing_off",
    "handler_missing",
    "sleeping",
    "signal",
    "workflows",
    "limit",
    "unreadable",
]
CAUSES: Final[tuple[Cause, ...]] = get_args(Cause)


@dataclass(frozen=True)
class Explanation:
    """Why a run is where it is, as ``explain_workflow`` gives it."""

    cause: Cause
    message: str
    actions: tuple[str, ...]
    """The names of the methods of ``Queuety`` that fit now."""


@dataclass(frozen=True)
class LimitStatus:
    """A limit at one moment, as ``list_limits`` gives it. The counts are of all its keys together."""

    name: str
    concurrency: int | None
    rate: str | None
    per: str | Sequence[str] | None
    fair_by: str | Sequence[str] | None
    overridden: bool
    """Whether ``concurrency`` or ``rate`` comes from ``set_limit``."""
    running: int
    """Jobs and runs that hold a slot."""
    waiting: int
    open: bool = False
    """Whether its circuit breaker is open, for any of its keys."""


@dataclass(frozen=True)
class FailureCount:
    """The failed attempts of one step with one type of error, as ``failures`` gives them."""

    workflow: str
    step: str
    """Its name, or its handler's if it has none. A compensation has ``.compensate`` after that."""
    error: str
    attempts: int
    runs: int
    last_at: datetime


@dataclass(frozen=True)
class StepTime:
    """The seconds that a step's handler took when it succeeded, as ``step_times`` gives them."""

    workflow: str
    step: str
    """Its name, or its handler's if it has none."""
    count: int
    """Each branch of a fan-out counts."""
    p50: float
    p95: float


@dataclass(frozen=True)
class ScheduleStatus:
    """A schedule at one moment, as ``list_schedules`` gives it."""

    key: str
    workflow: str
    paused: bool
    next_at: datetime | None
    """The tick that starts next, which is in the past if the schedule is behind. None while it is paused."""
    behind: int
    """How many ticks are due or backfilled, and have not started. Due ticks are counted up to 10,000."""
    missed: int
    """How many ticks were due, and will never start."""
    last_workflow_id: int | None
    cron: str | None
    every: float | None
    tz: str
    overlap: bool
    catch_up: bool
    declared: bool
    """Whether it comes from ``Queuety.schedule``."""


@dataclass(frozen=True)
class Artifact:
    """A named output that is stored with a run, as ``workflow_artifact`` gives it."""

    key: str
    kind: str
    content: Any
    metadata: Any
    step_name: str | None
    updated_at: datetime


@dataclass(frozen=True)
class WorkflowSignal:
    """A signal that a run was sent, as ``workflow_signals`` gives it."""

    name: str
    data: Any
    signal_id: str | None
    received_at: datetime
    consumed: bool


@dataclass(frozen=True)
class WorkflowEvent:
    """One line of a run's timeline. ``duration`` is in seconds.

    These are its kinds, by subject:

    - Starting: ``dispatched``, ``debounced``, ``dispatch_skipped``, ``started`` (after a debounce or a
      limit), ``replaced`` and ``restarted``.
    - Steps: ``step_completed``, ``step_timed_out``, ``step_failed`` (left through ``on_error``),
      ``step_interrupted`` (by a signal's handler), ``step_finished_late``, ``branch_completed``,
      ``leg_failed``, ``task_replaced`` and ``result_dropped``.
    - Attempts: ``attempt_failed``, ``attempt_postponed`` (none was used), ``handler_missing`` and
      ``stream_restarted``.
    - Waits: ``waiting``, ``signal_received``, ``signal_handled``, ``signal_discarded``, ``signal_refused``,
      ``signal_withdrawn``, ``reminder_completed`` and ``reminder_failed``.
    - Operators: ``paused``, ``resumed``, ``retried``, ``state_updated``, ``step_skipped``, ``upgraded``,
      ``rewound``, ``forked``, ``fork_created``, ``replayed`` and ``moved`` (its copy has taken over).
    - Ending: ``completed``, ``failed``, ``cancelled``, ``hook_completed``, ``hook_failed``,
      ``compensation_completed``, ``compensation_failed`` (or held), ``compensation_retried`` and
      ``compensation_dismissed``.
    """

    kind: str
    created_at: datetime
    step_index: int | None = None
    step_name: str | None = None
    branch: int | None = None
    attempt: int | None = None
    task_id: str | None = None
    worker: str | None = None
    duration: float | None = None
    output: Any = None
    error: str | None = None
    traceback: str | None = None
    note: str | None = None
    actor: str | None = None
    """Who did it, if it came through the command line or the dashboard, or mended the run."""
    before: dict[str, Any] | None = None
    """What ``update_state``, ``skip_step`` or ``upgrade_workflow`` replaced."""


@dataclass(frozen=True)
class WorkflowUpdate:
    """An event or a chunk, as ``follow_workflow`` gives it."""

    kind: str
    """The event's, or ``"chunk"``."""
    step_name: str | None
    text: str | None
    """The chunk's."""
    cursor: str
    event: WorkflowEvent | None


@dataclass(frozen=True)
class Problem:
    """A mistake that ``Queuety.check`` has found."""

    workflow: str
    """The name of the registered workflow."""
    step: str | None
    """None for a hook or a signal's handler."""
    message: str

    def __str__(self) -> str:
        return f"{self.workflow}{f', step {self.step!r}' if self.step else ''}: {self.message}"
