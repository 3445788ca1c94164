"""A run that waits to start: for its debounce, and then for the slots of ``with_limit``.

It waits as a job does, and so has one. The run takes over that job's ticket, and keeps it to its end.
"""

import secrets
from collections.abc import Sequence

from sqlalchemy import Connection

from ...steps.outcomes import Fail
from ...store.queries import jobs, runs, tickets
from ...store.queries.tickets import TicketStatus
from ...store.tables.job_details import STEP_JOBS, StartDetails
from ...store.tables.records import Job
from ..limits import admission
from ..limits.locked import LockedAllowances
from ..transaction import needs
from ..transaction.change import Change
from . import failure, owed

_PREFIX = "start."


def request(change: Change, *, replaces: bool = False) -> None:
    """``replaces`` is for a dispatch. A run that is retried, forked or replayed only waits."""
    ledger = change.run.ledger
    details = StartDetails(activation=change.activation, label=change.label("start"))
    job = change.new_job(_PREFIX + secrets.token_hex(8), details)
    if ledger.starts_at is None:
        wanted = needs.of_run(change)
        if isinstance(wanted, Fail):
            failure.fail(change, wanted, by_step=False)
            return
        if replaces and not change.tx.borrowed:
            _replace(change, job, wanted)
            replaces = False
    if change.run.live:
        ledger.start_job = job.id
        change.enqueue(job.with_details(replaces=replaces or None), ledger.starts_at or 0)


def finish(change: Change, job: Job[StartDetails]) -> bool:
    """True if the run has started."""
    ledger, ticket = change.run.ledger, job.details.ticket
    if ledger.starts_at is not None and ledger.starts_at <= change.now:
        ledger.starts_at = ledger.first_dispatch_at = None
    if ticket:
        del change.tx.slots.freed[ticket.number]
        ledger.ticket = ticket
    if change.waits_to_start:
        request(change, replaces=bool(job.details.replaces))
        return False
    ledger.start_job = None
    change.record("started")
    return True


def free_slots_if_over(change: Change) -> None:
    run, ledger = change.run, change.run.ledger
    if ledger.ticket is None or run.live or run.compensation == owed.RUNNING or change.tx.borrowed:
        return
    # Its replacement must not start on top of what could not be undone.
    if (ledger.is_replaced and owed.is_stuck(change)) or jobs.ids(change.db, run.id, STEP_JOBS, limit=1):
        return
    change.tx.slots.freed[ledger.ticket.number] = (run.id, ledger.ticket)
    ledger.ticket, ledger.is_replaced = None, False


def holders(db: Connection, allowance: str, most: int | None = None) -> list[int]:
    """The runs that hold a slot as a whole, oldest first."""
    rows = [
        row
        for status in (TicketStatus.HELD, TicketStatus.UNSENT)
        for row in tickets.having(db, allowance, status, most)
    ]
    return sorted(row.run_id for row in rows if row.job_id.startswith(_PREFIX))


def _replace(new: Change, job: Job, wanted: Sequence[needs.Need]) -> None:
    """The oldest holder that is not making way already goes, or else the oldest run that waits for one."""
    locked, db = LockedAllowances.of(new.tx), new.tx.db
    locked.lock(wanted, {})
    (allowance,) = (
        locked[need.allowance] for need in wanted if need.limit.name == new.definition.when_full["replace"]
    )
    if locked.has_free_slot(allowance) or not (holding := holders(db, allowance.id)):
        return
    staying = [
        run_id for run_id, ledger in sorted(runs.ledgers(db, holding).items()) if not ledger.is_replaced
    ]
    if not staying and allowance.waiting >= len(holding):
        staying = [row.run_id for row in tickets.first_in_line(db, admission.line_of(job, wanted, True))]
    if not staying:
        return
    # A dispatch in a caller's transaction is first seen by a worker, perhaps after a later one.
    old, by = (new.tx.try_lock(staying[0]), new.run.id) if staying[0] < new.run.id else (new, staying[0])
    if old is not None:
        old.run.ledger.is_replaced = True
        old.record("replaced", note=f"by workflow {by}")
        if old.run.live:
            owed.cancel(old)
