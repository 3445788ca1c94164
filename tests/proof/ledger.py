"""What must hold between the account and what the runs that used it say of themselves."""

from collections import defaultdict
from typing import NamedTuple

from tests.proof import history, money


class Statement(NamedTuple):
    """What a run says of itself through the public API."""

    summary: object
    dismissed: set
    completed: set
    """The steps that it completed by itself."""
    lost_workers: set
    """The steps with an attempt that may have gone on in a frozen worker, which nobody could know."""
    can_go_on: bool
    """It has failed and can be retried, so the compensations of its own steps are not due."""
    is_purged: bool = False


def statement(queuety, summary):
    events = queuety.workflow_timeline(summary.workflow_id)
    dismissed = {
        name for one in events if one.kind == "compensation_dismissed" for name in one.output["dismissed"]
    }
    completed = {one.step_name for one in events if one.kind == "step_completed"}
    lost = {one.step_name for one in events if (one.error or one.note or "").startswith("WorkerLost")}
    actions = (
        queuety.explain_workflow(summary.workflow_id).actions if summary.compensation == "failed" else ()
    )
    return Statement(summary, dismissed, completed, lost, "retry_workflow" in actions)


def statements(queuety):
    found = (one for one in history.all_runs(queuety) if one.name.startswith(money.PREFIX))
    return {one.workflow_id: statement(queuety, one) for one in found}


def violations(entries, runs):
    """``entries`` are in the order of posting, and ``runs`` has a statement for each run by its id."""
    charges, refunds = defaultdict(list), defaultdict(list)
    for order, entry in enumerate(_firsts(entries)):
        (refunds if entry.kind == "refund" else charges)[entry.subject].append((order, entry))
    for run_id, run in runs.items():
        if run.summary.status not in history.ENDED or run.summary.compensation == "running":
            yield f"ledger: run {run_id} has not ended: {run.summary}"
        charging = (step for step in run.completed if "charge" in step or step == money.UNDO_ADDED_LATER)
        yield from (
            f"ledger: run {run_id} completed {step}, and charged nothing"
            for step in charging
            if (run_id, step, None) not in charges
        )
    for subject, made in [*charges.items(), *refunds.items()]:
        if len(made) > 1:
            yield f"ledger: run {subject[0]} made a {made[0][1].kind} in {subject[1:]} under {len(made)} keys"
    for subject, ((order, charge), *_) in charges.items():
        if charge.run_id not in runs:
            yield f"ledger: run {charge.run_id} made a charge, and is gone"
        elif problem := _problem(runs, order, charge, refunds.get(subject)):
            yield f"ledger: run {charge.run_id} {problem}: {charge}"


def _firsts(entries):
    seen = set()
    for entry in entries:
        if entry.key not in seen:
            seen.add(entry.key)
            yield entry


def _line(runs, run_id):
    """The run and those above it."""
    run = runs[run_id]
    return [run, *(_line(runs, run.summary.parent_workflow_id) if run.summary.parent_workflow_id else ())]


def _problem(runs, order, charge, refunds):
    line = _line(runs, charge.run_id)
    own = line[0]
    if refunds:
        refunded_at, refund = refunds[0]
        if own.summary.status == "completed":
            return "completed, and refunded"
        if (refund.amount, refund.payee) != (charge.amount, charge.payee):
            return f"refunded {refund.amount} to {refund.payee} for"
        is_in_order = refunded_at > order or charge.kind == "by hand" or charge.step in own.lost_workers
        return None if is_in_order else "refunded before its charge"
    has_undo = charge.step != money.UNDO_ADDED_LATER or own.summary.definition_version == "2"
    if not has_undo or charge.step in own.dismissed or all(run.summary.status == "completed" for run in line):
        return None
    for run in line:
        now = run.summary
        if now.compensation == "completed" or (now.status == "cancelled" and now.compensation is None):
            return f"is owed a refund, while run {now.workflow_id} says that nothing is owed"
        if run.is_purged and now.status != "completed":
            return f"is owed a refund, and run {now.workflow_id} was purged"
        if now.compensation == "failed" and not run.can_go_on and repr(charge.step) not in now.error:
            return f"is owed a refund, which the error of run {now.workflow_id} does not name"
    return None
