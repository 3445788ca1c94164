"""A run's status as text, with the commands that an operator can try next."""

import shlex
from collections.abc import Iterator, Sequence
from dataclasses import fields
from itertools import islice
from typing import Any

from rich.text import Text

from ..inspection.following import expected_data
from ..inspection.jobs import JobSummary
from ..inspection.run_reader import RunReader
from ..model import Explanation, WorkflowState, WorkflowSummary
from . import output

MOST_JOBS = 5
_JOB_KEYS = ("name", "branch", "status", "attempts", "queue", "task_id", "worker", "due_at", "error")
_CAUSES_FOR_DOCTOR = ("queued", "no_consumer", "no_relay", "worker_lost", "handler_missing")
_MOST_KEYS, _MOST_NAMES, _MOST_CHARACTERS = 15, 10, 200
_JOB_WORDS = {
    "running": "running on {worker}",
    "lost": "its worker {worker} stopped answering",
    "queued": "in queue {queue}, and no worker has taken it yet",
    "unpublished": "not yet sent to the broker",
    "scheduled": "due {due}",
    "limited": "waits for a limit",
    "parked": "held back until the run is resumed",
}


def summary(run: WorkflowSummary) -> dict[str, Any]:
    return {field.name: getattr(run, field.name) for field in fields(WorkflowSummary)}


def job_fields(job: JobSummary) -> dict[str, Any]:
    return {key: getattr(job, key) for key in (*_JOB_KEYS, "progress")}


def sentence(run: WorkflowSummary) -> str:
    step = f" at step {run.current_step_name}" if run.current_step_name else ""
    undoing = f"; compensation {run.compensation}" if run.compensation else ""
    return output.one_line(f"Workflow {run.workflow_id} ({run.name}) is {run.status}{step}{undoing}.")


def status_fields(run: WorkflowState, reader: RunReader, *, full: bool) -> dict[str, Any]:
    most = None if full else _MOST_CHARACTERS
    step = run.current_step_name and f"{run.current_step_name} ({run.current_step + 1} of {run.total_steps})"
    expected, jobs, explanation = expected_data(reader.view), reader.jobs(MOST_JOBS), reader.explain()
    commands = _next_commands(
        run, explanation, jobs, needs_data=bool(expected), is_in_doubt=reader.is_in_doubt
    )
    deadline = None if run.finished_at else run.budget["deadline"]
    return {
        "run": f"{run.workflow_id} ({run.name})",
        "key": output.one_line(run.idempotency_key, most),
        "parent": run.parent_workflow_id,
        "version": run.definition_version,
        "hash": run.definition_hash if full else None,
        "created": output.moment_from_now(run.created_at),
        "finished": run.finished_at and output.moment_from_now(run.finished_at),
        "deadline": deadline and output.moment_from_now(deadline),
        "state": "\n".join(_state_lines(run.state, full=full)),
        "artifacts": _some(run.artifact_keys),
        "budget": run.budget if full else None,
        # What matters most comes last, where a long state cannot push it off the screen.
        "status": _coloured(run.status),
        "step": step,
        "compensation": run.compensation and _coloured(run.compensation),
        "error": run.error and Text(output.printable(run.error), "red"),
        "waiting": waiting(run),
        "expects": expected and output.compact(expected, most),
        "progress": None if run.progress is None else output.compact(run.progress, most),
        "jobs": "\n".join(line for job in jobs for line in _job_lines(job, most)),
        "cause": _coloured(explanation.cause),
        "why": output.one_line(explanation.message),
        "next": "\n".join(f"{command:<24}  # {why}" for command, why in commands),
    }


def _coloured(word: str) -> Text:
    return Text(str(word), f"bold {output.colour_of(word)}")


def _state_lines(state: dict[str, Any], *, full: bool) -> Iterator[str]:
    most = None if full else _MOST_CHARACTERS
    for key, value in islice(state.items(), None if full else _MOST_KEYS):
        yield f"{output.one_line(key, most)}: {output.compact(value, most)}"
    if not full and len(state) > _MOST_KEYS:
        yield f"... and {output.counted(len(state) - _MOST_KEYS, 'more key')}; add --full"


def _some(names: Sequence[str]) -> str:
    more = f" and {len(names) - _MOST_NAMES:,} more" if len(names) > _MOST_NAMES else ""
    return output.one_line(", ".join(names[:_MOST_NAMES]) + more)


def waiting(run: WorkflowState) -> str | None:
    details = run.wait_details or {}
    if run.wait_type is None:
        return None
    if run.wait_type == "delay":
        return f"until {output.moment(details['until'])}"
    if run.wait_type == "handler":
        return f"for a worker that has the handler {_some(run.waiting_for)}"
    if run.wait_type == "limit":
        return f"for the limit {_some(run.waiting_for)}"
    remaining = details["remaining"]
    words = f"for {run.wait_type} {_some(remaining or run.waiting_for)}"
    if len(run.waiting_for) > 1:
        failed = f"; {len(details['failed']):,} failed" if details.get("failed") else ""
        words += f" ({run.wait_mode}; {len(details['matched']):,} of {len(run.waiting_for):,} so far{failed})"
    if details["timeout_at"]:
        words += f", until {output.moment(details['timeout_at'])}"
    return words


def job_words(job: JobSummary) -> str:
    due = job.due_at and output.moment(job.due_at)
    words = _JOB_WORDS[job.status].format(worker=job.worker, queue=job.queue, due=due)
    return output.one_line(f"{job.name}{'' if job.branch is None else f'[{job.branch}]'}: {words}")


def _job_lines(job: JobSummary, most: int | None) -> Iterator[str]:
    yield job_words(job)
    yield f"  task {job.task_id}" + (f", {output.counted(job.attempts, 'attempt')}" if job.attempts else "")
    if job.error:
        yield f"  last error: {output.one_line(job.error, most)}"


def _next_commands(
    run: WorkflowState,
    explanation: Explanation,
    jobs: Sequence[JobSummary],
    *,
    needs_data: bool,
    is_in_doubt: bool,
) -> Iterator[tuple[str, str]]:
    run_id, actions = run.workflow_id, explanation.actions
    remaining = (run.wait_details or {}).get("remaining")
    if run.error or any(job.error for job in jobs):
        yield f"timeline {run_id} --full", "see the tracebacks"
    gate = f" --gate {run.wait_details['gate_id']}" if run.wait_type == "signal" and run.wait_details else ""
    if "retry_compensation" in actions and is_in_doubt:
        yield f"retry-compensation {run_id} --held", "if the step did have its effect"
    elif "retry_compensation" in actions:
        yield f"retry-compensation {run_id}", "once the cause is mended"
    if "dismiss_compensation" in actions:
        yield f"dismiss-compensation {run_id} --reason TEXT", "once nothing is owed"
    if "retry_workflow" in actions:
        yield f"retry {run_id}", "go on from this step"
    if "cancel_workflow" in actions and run.finished_at:
        yield f"cancel {run_id}", "undo the completed steps"
    elif "resume_workflow" in actions:
        yield f"resume {run_id}", "let it go on"
    elif "approve_workflow" in actions:
        yield f"approve {run_id}{gate}", f"or: reject {run_id}{gate}"
    elif "submit_workflow_input" in actions:
        yield f"input {run_id}{gate} --data JSON", "give it the answer"
    elif "signal" in actions and remaining:
        name = shlex.quote(remaining[0])
        # Unlike `signal`, `input` fills in the expected data, even a UUID, which JSON cannot spell.
        command = f"input {run_id}{gate} --signal {name}" if needs_data else f"signal {run_id} {name}"
        yield command, "if it really happened"
    elif run.wait_type == "workflow" and remaining:
        yield f"status {remaining[0]}", "see the run that it waits for"
    if explanation.cause == "limit":
        yield "limits", "see what is allowed, and how many wait"
    if explanation.cause in _CAUSES_FOR_DOCTOR:
        yield "doctor", "if it stays like this"
