"""What an operator's tools show of a run's progress."""

from typing import Any

from ..engine.view import View
from ..model import WorkflowStatus
from ..steps.signals import WaitForSignal
from ..store.queries import timeline

_STEP_MARKS = {
    "step_completed": "completed",
    "step_timed_out": "completed",
    "step_skipped": "completed",
    "step_failed": "failed",
    "compensation_completed": "undone",
    "compensation_failed": "failed",
}


def expected_data(view: View) -> dict[str, Any]:
    """What a signal must carry for the current wait to take it."""
    if view.run.live and view.run.visit.wait and isinstance(view.step, WaitForSignal):
        return dict(view.context.settings.redactor.value(view.step.expected_data(view)))
    return {}


def next_signal(view: View) -> str:
    """The first name that the current wait still lacks, if it is a wait for signals."""
    wait = view.run.visit.wait
    names = view.step.signals if wait and isinstance(view.step, WaitForSignal) else ()
    return next((name for name in names if wait and name not in wait.matched), "")


def step_marks(view: View) -> dict[int, str]:
    """The state of each step that the run has reached, by index."""
    run, precedes = view.run, view.definition.layout.precedes
    marks: dict[int, str] = {}
    for event in view.query(
        lambda db: timeline.read(db, run.id, only=[*_STEP_MARKS, "rewound"], since=run.round.first_event)
    ):
        index = event.details.get("step_index")
        if index is None:
            continue
        if event.kind == "rewound":
            marks = {step: mark for step, mark in marks.items() if not precedes(index, step)}
        else:
            marks[index] = _STEP_MARKS[event.kind]
    if run.live and not view.past_last_step:
        marks[run.step] = "running" if run.status is WorkflowStatus.RUNNING else "waiting"
    elif run.status is WorkflowStatus.FAILED and not view.past_last_step:
        marks[run.step] = "failed"
    return marks
