"""Jobs: one type for each kind of work that a worker can claim."""

from enum import Enum
from typing import Any, ClassVar, NamedTuple
from uuid import UUID

from msgspec import Struct, structs
from typing_extensions import Self

from ...failure import Failure
from ...handlers.job_options import JobOptions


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


class Ticket(NamedTuple):
    """A job that has one is published only once it holds a slot of each of these allowances."""

    number: int
    allowances: dict[str, str]
    """By the limit's name."""
    claims: int
    """How many of them count its claim against a rate."""


class Job(Struct, kw_only=True, omit_defaults=True):
    """The base class itself stands for a job of a newer release, which a relay can still publish."""

    kind: ClassVar[str] = "newer"

    # These are columns of its row.
    run_id: int = 0
    id: str = ""
    """Unique within its run. The idempotency key is derived from it, so it stays the same after a retry."""
    queue: str = ""
    """Empty for the app's default queue."""
    priority: str = ""
    task_number: int = 0
    due_at: int = 0
    """Zero for at once."""
    attempt: int = 0
    status: JobStatus = JobStatus.PENDING
    check_at: int = 0
    claim: int | None = None
    worker: str | None = None
    task_id: str | None = None

    # The rest is one document, in the column ``details``.
    label: str
    """Its name in logs and, unless it has options, in Flower."""
    visit: int = 0
    step: str | None = None
    """The name of its step, signal or hook."""
    handler: str | None = None
    headers: str | None = None
    """Its run's, so that no publisher has to read the run."""
    options: JobOptions | None = None
    ticket: Ticket | None = None
    lost: int = 0
    """How many of its attempts lost their workers."""
    checkpoint_digest: str | None = None
    """Of the checkpoint that it had when it last lost its worker."""
    failure: Failure | None = None
    """Of the attempt before."""
    missing_since: int | None = None
    """Since when the workers that took the job have lacked the code for it."""
    lacks_key: str | None = None
    """What the last worker said that left the job to others because it could not decrypt it."""
    overran: float | None = None
    """The ``timeout`` for which its worker gave the lease up."""
    is_still_running: bool = False
    """Its handler could not be stopped then."""
    unrecorded: str | None = None
    """Why its worker, which is holding the result, cannot commit that yet."""
    interruption: str | None = None
    """The error of the environment for which it was last given back, with no attempt used."""
    interruptions: int = 0
    interrupted_since: int | None = None
    conflicts: int = 0
    """How many of the interruptions were deadlocks or lock time-outs in the handler's own statements."""
    encrypted: str | None = None
    """Its values, in a process that lacks their key."""

    def changed(self, **fields: Any) -> Self:
        return structs.replace(self, **fields)

    @property
    def next_task_id(self) -> str:
        """The Celery task id of this job's message."""
        return str(UUID(int=self.task_number << 64 | self.run_id, version=4))


class StepJob(Job, kw_only=True):
    """Calls a step's handler."""

    kind = "step"


class DelayJob(Job, kw_only=True):
    """Completes a delay."""

    kind = "delay"


class BranchJob(Job, kw_only=True):
    kind = "branch"

    position: int
    item: str | None = None
    """Encoded."""
    is_in_chord: bool = True
    """False in a canvas's group, which does not depend on the result backend in any way."""


class BatchJob(Job, kw_only=True):
    """Runs items that follow each other, in one task. It reads them from their branches' rows."""

    kind = "batch"

    position: int
    last_position: int

    @property
    def positions(self) -> range:
        return range(self.position, self.last_position + 1)


class JoinJob(Job, kw_only=True):
    """Calls a fan-out's reducer, if it has one, and completes the step."""

    kind = "join"

    follows: int = 0
    """How many branches had ended when it was queued, if every branch is a ``BranchJob``."""


class SignalJob(Job, kw_only=True):
    """Calls the handler of ``on_signal``."""

    kind = "signal"

    number: int
    is_request: bool = False


class ReminderJob(Job, kw_only=True):
    kind = "reminder"


class CompensationJob(Job, kw_only=True):
    kind = "compensation"

    snapshot: int
    """The position of its snapshot."""


class HookJob(CompensationJob, kw_only=True):
    """Calls ``on_cancel``, ``on_deadline``, ``on_failure`` or ``on_complete``."""

    kind = "hook"


class StartJob(Job, kw_only=True):
    """Ends a run's wait for its debounce, or for its limits."""

    kind = "start"

    replaces: bool = False
    """The run that it replaces has yet to be chosen."""


class WakeJob(Job, kw_only=True):
    """Has a worker look at the run again."""

    kind = "wake"


class DeadlineJob(Job, kw_only=True):
    kind = "deadline"


class TimeoutJob(Job, kw_only=True):
    """Ends a wait."""

    kind = "timeout"


class FollowUpJob(Job, kw_only=True):
    """Does the part of an operation that could not be done in the caller's transaction."""

    kind = "follow_up"

    retries_compensation: bool = False
    runs_held: bool = False


class SkipJob(Job, kw_only=True):
    """Records a dispatch that gave way to the run, and could not lock it."""

    kind = "skip"

    key: str | None = None


def branch_id(visit: int, position: int) -> str:
    return f"{visit}.{position}"


def join_id(visit: int) -> str:
    return f"{visit}.join"


JobTypes = tuple[type[Job], ...]

BRANCH_JOBS = (BranchJob, BatchJob)
ATTEMPT_JOBS = (StepJob, *BRANCH_JOBS)
"""The jobs that ``on_signal`` can come before."""
VISIT_JOBS = (StepJob, DelayJob, JoinJob, *BRANCH_JOBS)
"""The jobs that do a step's own work."""
FORWARD_JOBS = (*VISIT_JOBS, SignalJob)
"""The jobs that move a run forward. Compensation waits for them."""
PAUSED_JOBS = (*FORWARD_JOBS, ReminderJob, StartJob)
"""The jobs that do not start while their run is paused."""
TIME_LIMITS = (DeadlineJob, TimeoutJob, ReminderJob)
"""Most of them never come due."""
_KINDS: list[type[Job]] = [*Job.__subclasses__(), HookJob]
BY_KIND = {one.kind: one for one in _KINDS}
