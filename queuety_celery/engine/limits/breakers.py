"""Circuit breakers: counting failures in a row, and keeping jobs from starting while one is open.

An open allowance has room for one ticket at a time, its probe, and for that only once in a while.
"""

from sqlalchemy import Connection

from ...failure import Failure, FailureKind
from ...limit import Limit
from ...steps import targets
from ...store.queries import allowances
from ...store.queries.limits import Numbers
from ...store.tables.job import Job, Ticket
from ..transaction import Change, Transaction
from ..view import View
from .admission import Admission


def _of_job(view: View, job: Job) -> dict[str, Limit]:
    """Its handler's breakers, by the allowance that its ticket has of each."""
    held = job.ticket.allowances if job.ticket else {}
    handler = view.context.registry.get(job.handler) if job.handler else None
    declared = handler.limits if handler else ()
    return {held[limit.name]: limit for limit in declared if limit.opens_on and limit.name in held}


def is_shut_out(view: View, job: Job) -> bool:
    """Whether a breaker has opened since the job was published."""

    def keeps_out(db: Connection, allowance_id: str, limit: Limit) -> bool:
        found = allowances.read(db, allowance_id, limit.name)
        is_open = found is not None and Numbers(limit, {}).is_open(found.failures)
        return bool(is_open and found and job.ticket and found.probe != job.ticket.number)

    breakers = _of_job(view, job)
    # In a transaction, since a replica that lags would not know that this job is the probe.
    return bool(breakers) and view.context.database.run(
        lambda db: any(keeps_out(db, *one) for one in breakers.items())
    )


def note_success(tx: Transaction, ticket: Ticket) -> None:
    Admission.of(tx).succeeded.update(ticket.allowances.values())


def note_failure(change: Change, job: Job, failure: Failure, *, counts: bool) -> str | None:
    """Returns a breaker that counts this failure, and is open now. Any failed probe delays the next."""
    if not (breakers := _of_job(change, job)) or job.ticket is None:
        return None
    admission, opened = Admission.of(change.tx), None
    change.unsent_rows().send()  # which locks the run before the allowances
    admission.locked.lock([], {one: name for name, one in job.ticket.allowances.items()})
    for allowance_id, limit in breakers.items():
        allowance = admission.locked[allowance_id]
        if allowance.probe == job.ticket.number:
            allowance.failed_at = admission.locked.now
        if not (counts and failure.undo):
            continue
        if not targets.catches({"classes": limit.opens_on, "names": limit.opens_on}, failure):
            if failure.kind is FailureKind.EXCEPTION:
                admission.answered.add(allowance_id)
            continue
        if not admission.locked.is_open(allowance):
            allowance.failures, allowance.failed_at = (allowance.failures or 0) + 1, admission.locked.now
        if admission.locked.is_open(allowance):
            opened = limit.name
    return opened
