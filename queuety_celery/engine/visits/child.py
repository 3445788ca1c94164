"""``RunChild`` and ``Replacement``: the step waits for one child, and completes or fails with it."""

from ...definition import Definition
from ...failure import Failure, FailureKind
from ...model import ACTIVE, LIVE, WorkflowStatus
from ...steps.outcomes import Advance, Replacement, RunChild
from ...store.queries import runs
from .. import budgets, children, retrying
from ..transaction import Change
from . import wait


def start(change: Change, outcome: RunChild) -> Advance | Failure | None:
    """After a retry, a failed child is retried too, and one that was undone gives way to a new one."""
    run, visit = change.run, change.run.visit
    if visit.child:
        if resumes(change):
            return look_again(change)
        visit.is_paid = False  # retries are free, but this one starts another workflow
        if over_budget := budgets.pay(change, outcome):
            return over_budget
    definition = change.definition.children[change.step.name]
    children.check_payload(change, definition, run.entries, 0)
    visit.child = children.start(change, definition, run.entries, is_part=outcome.is_part).run.id
    visit.began_with = None
    return _wait(change)


def start_replacement(change: Change, replacement: Replacement) -> None:
    definition = Definition.from_document(replacement.document)
    change.run.visit.child = children.start(change, definition, replacement.payload, is_part=True).run.id
    _wait(change)


def resumes(change: Change) -> bool:
    """After a retry. False if the step's child has been undone, so that the step must begin again."""
    old = change.tx.lock(change.run.visit.child or 0)
    retrying.require_undo_ended(change, old)
    return retrying.resume_child(children.link_of_step(change), old)


def look_again(change: Change) -> Advance | Failure | None:
    return check(change) or _wait(change)


def _wait(change: Change) -> Advance | None:
    if change.run.status in ACTIVE:
        change.run.status = WorkflowStatus.WAITING_FOR_WORKFLOWS
    change.record("waiting", note=f"for workflow {change.run.visit.child}")
    return None


def check(change: Change) -> Advance | Failure | None:
    """The step's outcome, if the child has ended."""
    child_id, name = change.run.visit.child or 0, change.step.title
    # A child that is live is not locked, since a caller's transaction may be holding it.
    if child_id not in change.tx.changes and runs.statuses(change.db, [child_id]).get(child_id) in LIVE:
        return None
    child = change.tx.lock(child_id)
    if child.run.live:
        return None
    if child.run.status is WorkflowStatus.COMPLETED:
        return children.outcome_of(change, child)
    children.inherit_doubt(change, children.link_of_step(change), child)
    if child.definition.plan.returns and (failure := children.failure_passed_on(child.run)):
        return failure
    return wait.failure_for_lost([child.run], FailureKind.CHILD_FAILED, f"step {name!r} ran a child")
