"""``Call``: a job runs the step's handler."""

from ...steps.outcomes import Call
from ...store.queries import jobs
from ...store.tables.job import StepJob
from .. import queueing
from ..transaction import Change


def start(change: Change, outcome: Call) -> None:
    run, name = change.run, change.step.name
    run.visit.child = None  # a replacement that has been undone
    # After a deadline and a retry, the first job may still be running.
    if not (run.visit.is_retried and jobs.of_visit(change.db, run.id, run.visit.number, (StepJob,))):
        job = StepJob(id=str(run.visit.number), label=change.step.title, step=name, handler=outcome.handler)
        queueing.add(change, job)
