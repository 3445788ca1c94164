"""Why an attempt, a step or a run failed, as a value that can be stored."""

from collections.abc import Sequence
from enum import Enum
from typing import Any

from msgspec import Struct

from .errors import StepTimeout, message_of


class FailureKind(str, Enum):
    """The values are the names that users see, and that ``on_error`` takes."""

    EXCEPTION = "Exception"
    """Users see the name of its class instead."""
    STEP_TIMEOUT = "StepTimeout"
    WORKER_LOST = "WorkerLost"
    INVALID_STATE = "InvalidState"
    INVALID_PAYLOAD = "InvalidPayload"
    DEFINITION_ERROR = "DefinitionError"
    BUDGET_EXCEEDED = "BudgetExceeded"
    DEADLINE_EXCEEDED = "DeadlineExceeded"
    WAIT_TIMEOUT = "WaitTimeout"
    REJECTED = "Rejected"
    OUT_OF_REACH = "OutOfReach"
    WORKFLOW_NOT_FOUND = "WorkflowNotFound"
    CHILD_FAILED = "ChildFailed"
    COMPENSATION_FAILED = "CompensationFailed"
    IN_DOUBT = "InDoubt"


class Doubt(str, Enum):
    """Why a step that did not complete may have had its effect all the same."""

    TIMED_OUT = "timed_out"
    WORKER_LOST = "worker_lost"
    NO_ANSWER = "no_answer"
    OUTPUT_REFUSED = "output_refused"
    COMMITTED = "committed"
    CUT_SHORT = "cut_short"
    CHECKPOINTED = "checkpointed"
    PARTLY_DONE = "partly_done"
    HALF_DONE = "half_done"
    STILL_RUNNING = "still_running"
    CLASH = "clash"

    @property
    def words(self) -> str:
        """They follow the step's name in a sentence."""
        return _DOUBTS[self]

    @property
    def defeats_partial(self) -> bool:
        """Whether even a compensation that copes with an unfinished step could miss something."""
        return self in (Doubt.STILL_RUNNING, Doubt.CLASH)


_DOUBTS = {
    Doubt.TIMED_OUT: "timed out",
    Doubt.WORKER_LOST: "lost its worker",
    Doubt.NO_ANSWER: "got no answer to a call",
    Doubt.OUTPUT_REFUSED: "returned an output that was refused",
    Doubt.COMMITTED: "ended its transaction by itself",
    Doubt.CUT_SHORT: "was stopped part-way",
    Doubt.CHECKPOINTED: "stopped after it had saved a checkpoint",
    Doubt.PARTLY_DONE: "stopped after a branch had succeeded",
    Doubt.HALF_DONE: "stopped after work that its workflow has no compensation for",
    Doubt.STILL_RUNNING: "was still running long after its timeout",
    Doubt.CLASH: "has branches that gave one key different values",
}

IN_DOUBT = "InDoubt: "
"""The start of the error of a compensation that waits for a person's decision."""


class Failure(Struct, frozen=True, omit_defaults=True):
    kind: FailureKind
    message: str
    undo: bool = True
    """False for a fault of the deployed code, which is no reason to compensate."""
    exception: str | None = None
    """The name of the exception's class, if there was one."""
    raised: Sequence[str] = ()
    """If a handler raised it: the qualified names of its class and that class's bases."""
    step: str | None = None
    """Set once it has failed a step or a run."""
    is_passed_on: bool = False
    """It has failed a leg or a child already."""
    in_signal: bool = False
    """The handler of the oldest signal that waits for ``on_signal`` has failed."""
    details: str | None = None
    """If a canvas's task raised it: what it takes to raise it again in another process."""

    @classmethod
    def of(cls, error: BaseException, *, undo: bool = True, raised: Sequence[str] = ()) -> "Failure":
        kind = FailureKind.STEP_TIMEOUT if isinstance(error, StepTimeout) else FailureKind.EXCEPTION
        return cls(kind, message_of(error), undo, type(error).__name__, raised)

    @property
    def name(self) -> str:
        return self.exception or self.kind.value

    def __str__(self) -> str:
        return f"{self.name}: {self.message}" if self.message else self.name

    def to_event(self) -> dict[str, Any]:
        """What a canvas's result needs besides the text, to give the error of each member of a group."""
        return {"raised": self.raised, "raised_with": self.details} if self.raised else {}

    def to_dict(self) -> dict[str, Any]:
        """The form that handlers get."""
        return {"type": self.name, "message": self.message, "step": self.step}
