"""Asking for slots and giving them up. ``admission`` settles what is noted here."""

import secrets
from collections.abc import Mapping

from ...failure import Failure
from ...store.queries import tickets
from ...store.queries.tickets import TicketStatus
from ...store.tables.job import Job, StartJob, Ticket
from ..transaction import Change, Transaction
from . import needs
from .admission import Admission


def acquire(change: Change, job: Job) -> bool:
    """Give a job that is being queued a ticket, if it needs slots. It is published once it has them.

    A job that goes out without its slots is dealt with by the worker that claims it.
    """
    tx = change.tx
    if tx.borrowed and not (isinstance(job, StartJob) and Admission.of(tx).has_locked_for_run):
        return False  # the caller would hold the allowance's lock for as long as it likes
    wanted = needs.of_job(change, job)
    if not wanted or isinstance(wanted, Failure):
        return False
    by_name = {need.limit.name: need.allowance for need in wanted}
    job.ticket = Ticket(secrets.randbits(62), by_name, sum(bool(need.limit.rate) for need in wanted))
    change.run.slots.has_tickets = True
    Admission.of(tx).asked.append((job, wanted))
    return True


def release(tx: Transaction, run_id: int, ticket: Ticket) -> None:
    """Free the slots of a job whose claim ends, or of a run that is over."""
    Admission.of(tx).freed[ticket.number] = (run_id, ticket)


def keep_for_run(change: Change, ticket: Ticket) -> None:
    """Have the run keep the slots that its start job has just released."""
    del Admission.of(change.tx).freed[ticket.number]
    change.run.slots.ticket = ticket
    if isinstance(held := needs.of_run(change), list):
        change.run.slots.allowances = {need.limit.name: (need.allowance, need.fair_value) for need in held}


def release_dropped(tx: Transaction, run_id: int) -> None:
    """Free the slots, and the places in line, of the run's jobs that have been deleted."""
    Admission.of(tx).to_check.add(run_id)


def release_due(tx: Transaction, due: Mapping[str, str]) -> list[int] | None:
    """Look at the allowances whose timers are due. ``due`` has the limit's name for each.

    Returns the runs that hold slots for unpublished jobs, or None if others have all the locks.
    """
    admission = Admission.of(tx)
    locked = admission.locked
    locked.try_lock(due)
    for allowance in locked.by_id.values():
        allowance.check_at = None
        locked.expire_claims(allowance)
        if allowance.running:
            admission.unsent += tickets.having(tx.db, allowance.id, TicketStatus.UNSENT)
    return [row.run_id for row in admission.unsent] if locked.by_id else None
