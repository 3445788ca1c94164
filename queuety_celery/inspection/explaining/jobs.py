"""What a run's jobs say about it."""

from ...engine.view import View
from ...model import Cause
from ...store.queries import identity
from ...store.queries.troubles import RELAY_PATIENCE
from ...store.tables.job import BRANCH_JOBS, FORWARD_JOBS, TIME_LIMITS, Job, JobStatus, ReminderJob, StartJob
from ...values.clock import to_datetime
from ..jobs import JobSummary, representative, summarize
from ..wording import moment, with_error
from . import limits
from .deployment import Deployment
from .finding import STALLED, Finding

_WORST_FIRST: tuple[Cause, ...] = (*STALLED, "limit", "running", "queued", "backing_off", "sleeping")
_START_RELAY = "No relay is running: start a worker, or “queuety relay”."


def worst(view: View, deployment: Deployment) -> Finding | None:
    """Of the job that holds the run up most. None if the run waits for no job."""
    found = [examine(view, job, deployment) for job in representative(view) if _is_awaited(view, job)]
    return min(found, key=lambda one: (_WORST_FIRST.index(one.cause), not one.error), default=None)


def _is_awaited(view: View, job: Job) -> bool:
    run = view.run
    is_early = isinstance(job, TIME_LIMITS) and job.due_at > view.now
    if isinstance(job, ReminderJob) or job.status is JobStatus.PARKED or is_early:
        return False
    if isinstance(job, StartJob):
        return job.id == run.start.job_id
    if not isinstance(job, FORWARD_JOBS):
        return True
    if not run.live:
        return run.undo.has_begun  # compensation waits for the steps in flight, and a hook does not
    is_spare_branch = isinstance(job, BRANCH_JOBS) and run.visit.fan and run.visit.fan.has_settled()
    return job.visit == run.visit.number and not is_spare_branch


def examine(view: View, job: Job, deployment: Deployment) -> Finding:
    summary = summarize(view, job, deployment.default_queue)
    if job.status is JobStatus.RUNNING:
        return _claimed(view, job, summary, deployment)
    if job.status is JobStatus.LIMITED:
        return limits.examine(view, job, _subject(view, summary))
    if summary.role == "start" and (starts_at := view.run.start.at or 0) > view.now:
        due = moment(to_datetime(starts_at))
        text = f"The run is debounced. It starts at {due}, unless it is dispatched again."
        return Finding(view, "sleeping", "Waiting for its debounce", text)
    if summary.status != "scheduled":
        finding = _unclaimed(view, job, summary, deployment)
        if finding.cause in STALLED or not (summary.handler_missing or job.interruption):
            return finding
    subject = _subject(view, summary)
    if reason := job.lacks_key:
        text = f"{subject} waits for a worker that has the run's encryption key. {reason}"
        return Finding(view, "handler_missing", "A worker lacks the encryption key", text)
    if summary.handler_missing:
        text = (
            f"{subject} needs the handler “{summary.handler}”, and no worker that took the job has it. "
            "Deploy a worker that registers it."
        )
        return Finding(view, "handler_missing", f"No worker has the handler “{summary.handler}”", text)
    if reason := job.interruption:
        text = with_error(f"{subject} was interrupted", reason) + " It will run again, with no attempt used."
        return Finding(view, "backing_off", f"{subject} was interrupted", text, reason)
    due = moment(to_datetime(job.due_at))
    if summary.error:
        text = with_error(f"{subject} failed", summary.error) + f" Attempt {job.attempt + 1} is due at {due}."
        return Finding(view, "backing_off", f"{subject} failed, and will be tried again", text, summary.error)
    title = f"Sleeping at step “{view.definition.title_of(summary.step)}”"
    return Finding(view, "sleeping", title, f"{subject} sleeps until {due}.")


def _subject(view: View, job: JobSummary) -> str:
    step = view.definition.title_of(job.step or view.definition.step_name(view.run.step))
    if job.role in ("compensation", "hook"):
        return f"The {job.role} “{job.handler}”"
    if job.role == "signal":
        return f"The handler of the signal “{job.step}”"
    if job.role == "start":
        return "The start of the run"
    if job.branch is not None:
        return f"Branch {job.branch} of step “{step}”"
    return "The run" if step is None else f"Step “{step}”"


def _claimed(view: View, job: Job, summary: JobSummary, deployment: Deployment) -> Finding:
    subject, lease_end = _subject(view, summary), moment(to_datetime(job.check_at))
    if summary.status == "running" and not deployment.has_lost_worker(job, view.now):
        if reason := job.unrecorded:
            text = with_error(f"{subject} has ended, and {job.worker} cannot record that yet", reason)
            return Finding(view, "running", f"{subject} waits to be recorded", text, reason)
        text = f"{subject} is running on {job.worker}, in attempt {job.attempt}."
        return Finding(view, "running", f"{subject} is running", text, summary.error)
    if summary.status == "running":
        when = f"when its lease ends, at {lease_end}"
    else:
        soon = "within seconds" if deployment.has_relay else "as soon as a relay runs"
        when = f"{soon}, since its lease ended at {lease_end}"
    text = f"{subject} has lost its worker, {job.worker}. It will be taken over {when}."
    if not deployment.has_relay:
        text += f" {_START_RELAY}"
    return Finding(view, "worker_lost", f"{subject} has lost its worker", text)


def _unclaimed(view: View, job: Job, summary: JobSummary, deployment: Deployment) -> Finding:
    subject, queue = _subject(view, summary), summary.queue

    def found(cause: Cause, title: str, rest: str) -> Finding:
        return Finding(view, cause, f"{subject} {title}", f"{subject} {rest}", summary.error)

    if summary.status == "unpublished" and not deployment.simulated:
        unsent = "has not reached the broker"
        if not deployment.has_relay:
            return found("no_relay", unsent, f"{unsent}. {_START_RELAY}")
        if view.now - job.check_at > RELAY_PATIENCE:
            advice = "A relay is running, so check its log and the broker."
            return found("no_relay", unsent, f"{unsent} since {moment(to_datetime(job.check_at))}. {advice}")
    if deployment.lacks_consumer(queue):
        advice = f"Start one with “worker -Q {queue}”."
        rest = f"is on the queue “{queue}”, which no worker consumes. {advice}"
        return found("no_consumer", "has no worker", rest)
    if job.check_at <= view.now and not deployment.has_relay and not deployment.is_working_on(queue):
        rest = f"is overdue on the queue “{queue}”, and only a relay can replace a lost message."
        rest += f" {_START_RELAY}"
        return found("no_relay", "may have lost its message", rest)
    shared = f" {identity.describe_sharing(queue)}" if deployment.shared_queue == queue else ""
    return found("queued", "is queued", f"is on the queue “{queue}”, and waits for a free worker.{shared}")
