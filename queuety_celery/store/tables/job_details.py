"""What a job needs to know besides its row's columns: one type for each kind of job."""

from dataclasses import dataclass, fields
from enum import Enum
from typing import Any, ClassVar, NamedTuple

from ...values import formats
from ...values.formats import Damaged, NewerFormat


class JobKind(str, Enum):
    STEP = "step"
    BRANCH = "branch"
    BATCH = "batch"
    UNDO = "undo"
    DEADLINE = "deadline"
    TIMEOUT = "timeout"
    WAKE = "wake"
    FOLLOW_UP = "follow_up"
    SIGNAL = "signal"
    REMINDER = "reminder"
    START = "start"
    NEWER = "newer"
    """Never stored. It stands for a kind of a later release."""


TIME_LIMITS = (JobKind.DEADLINE, JobKind.TIMEOUT, JobKind.REMINDER)
"""Most of them never come due."""
BRANCH_JOBS = (JobKind.BRANCH, JobKind.BATCH)
OWN_JOBS = (JobKind.STEP, *BRANCH_JOBS)
"""The jobs that do a step's own work."""
STEP_JOBS = (*OWN_JOBS, JobKind.SIGNAL)
"""The jobs that move a run forward. Compensation waits for them."""
PAUSED_JOBS = (*STEP_JOBS, JobKind.REMINDER, JobKind.START)
START_PREFIX = "start."
"""Of the ids of start jobs, and so of the tickets of whole runs."""


class Ticket(NamedTuple):
    """A job that has one is published only once it holds a slot of each of these allowances."""

    number: int
    allowances: dict[str, str]
    """By the limit's name."""
    claims: int
    """How many of them count its claim against a rate."""


@dataclass(frozen=True, kw_only=True)
class JobDetails:
    kind: ClassVar[JobKind]
    format: ClassVar[int] = 1

    activation: int
    label: str
    """The task's name in Flower."""
    step: str | None = None
    handler: str | None = None
    error: str | None = None
    """Of the attempt before."""
    missing_since: int | None = None
    """Since when the workers that took the job have lacked the code for it."""
    overran: float | int | None = None
    """The ``timeout`` for which its worker gave the lease up."""
    unrecorded: str | None = None
    """Why its worker, which is holding the result, cannot commit that yet."""
    interruption: str | None = None
    """The error of the environment for which it was last given back, with no attempt used."""
    interruptions: int | None = None
    interrupted_since: int | None = None
    conflicts: int | None = None
    """How many of the interruptions were deadlocks or lock time-outs in the handler's own statements."""
    ticket: Ticket | None = None
    headers: str | None = None
    """Its run's, so that no publisher has to read the run."""
    encrypted: str | None = None
    """Its values, in a process that lacks their key."""
    lacks_key: str | None = None
    """What the last worker said that left the job to others for that reason."""

    def to_document(self) -> dict[str, Any]:
        present = {name: value for name, value in vars(self).items() if value is not None}
        return formats.numbered(present, self.format)


@dataclass(frozen=True, kw_only=True)
class StepDetails(JobDetails):
    """A handler, a delay or a join."""

    kind = JobKind.STEP

    step: str
    joins: str | None = None
    """The id of the chord whose body this is."""


class Chord(NamedTuple):
    """The chord that a branch reports to, and where its body goes."""

    id: str
    join_id: str
    queue: str
    priority: str


@dataclass(frozen=True, kw_only=True)
class BranchDetails(JobDetails):
    kind = JobKind.BRANCH

    step: str
    branch: int
    item: str | None = None
    """Encoded."""
    chord: Chord | None = None


@dataclass(frozen=True, kw_only=True)
class BatchDetails(JobDetails):
    """Items that follow each other, for one task. They are read from their branches' rows."""

    kind = JobKind.BATCH
    format = 2

    step: str
    branch: int
    last_branch: int

    @property
    def positions(self) -> range:
        return range(self.branch, self.last_branch + 1)


@dataclass(frozen=True, kw_only=True)
class UndoDetails(JobDetails):
    """A compensation or a hook."""

    kind = JobKind.UNDO

    step: str
    position: int
    """Of its snapshot."""

    @property
    def is_hook(self) -> bool:
        return self.position < 0


@dataclass(frozen=True, kw_only=True)
class DeadlineDetails(JobDetails):
    kind = JobKind.DEADLINE


@dataclass(frozen=True, kw_only=True)
class TimeoutDetails(JobDetails):
    kind = JobKind.TIMEOUT


@dataclass(frozen=True, kw_only=True)
class WakeDetails(JobDetails):
    """A prompt to look at the run again."""

    kind = JobKind.WAKE

    ended: str | None = None
    """The status with which an awaited run has ended, or "leg" for news of a leg."""


@dataclass(frozen=True, kw_only=True)
class FollowUpDetails(JobDetails):
    """The part of an operation that could not be done in the caller's transaction."""

    kind = JobKind.FOLLOW_UP
    format = 2

    retries_compensation: bool | None = None


@dataclass(frozen=True, kw_only=True)
class SignalDetails(JobDetails):
    """The handler of ``on_signal``."""

    kind = JobKind.SIGNAL
    format = 2

    step: str
    number: int


@dataclass(frozen=True, kw_only=True)
class ReminderDetails(JobDetails):
    kind = JobKind.REMINDER
    format = 2

    step: str


@dataclass(frozen=True, kw_only=True)
class StartDetails(JobDetails):
    """The end of a run's wait for its debounce, or for its limits."""

    kind = JobKind.START
    format = 2

    replaces: bool | None = None
    """The run that it replaces has yet to be chosen."""


@dataclass(frozen=True, kw_only=True)
class NewerDetails(JobDetails):
    """Enough of a later release's job for a relay to publish it."""

    kind = JobKind.NEWER


_TYPES = {kind.kind.value: kind for kind in JobDetails.__subclasses__() if kind is not NewerDetails}
_FIELD_TYPES: dict[type[JobDetails], dict[str, Any]] = {
    kind: {field.name: field.type for field in fields(kind)} for kind in JobDetails.__subclasses__()
}
_RECORDS: dict[str, tuple[Any, list[type]]] = {
    "chord": (Chord, [str] * 4),
    "ticket": (Ticket, [int, dict, int]),
}


def parse(kind: str, document: Any) -> JobDetails:
    """Keys that this release does not know are left out: within one format, they are only hints."""
    try:
        _, values = formats.read_number(document, "the job")
        of_kind = _TYPES.get(kind)
    except NewerFormat:
        values, of_kind = {key: document.get(key) for key in ("activation", "label")}, NewerDetails
    if of_kind is None:
        raise Damaged(f"the job has the unknown kind {kind!r:.20}")
    for name, (record, shape) in _RECORDS.items():
        if isinstance(parts := values.get(name), list) and [type(part) for part in parts] == shape:
            values[name] = record(*parts)
    known = {}
    for name, expected in _FIELD_TYPES[of_kind].items():
        if not isinstance(value := values.get(name), expected):
            raise Damaged(f"the job has {value!r:.40} as its {name}")
        known[name] = value
    return of_kind(**known)
