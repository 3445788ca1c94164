"""What a job that waits for a limit is waiting for."""

from sqlalchemy import Connection

from ...engine.view import View
from ...store.queries import allowances, limits, runs, tickets
from ...store.queries.tickets import TicketStatus
from ...store.tables.job import Job
from ...values.formats import Damaged, MissingKey
from ..wording import quoted
from .finding import Finding

_HOLDERS_NAMED = 3


def examine(view: View, job: Job, subject: str) -> Finding:
    needed = job.ticket.allowances if job.ticket else {}
    title = f"{subject} waits for the limit{'s' if len(needed) > 1 else ''} {quoted(list(needed))}"
    reasons = view.query(lambda db: [_why_full(view, db, name, one) for name, one in needed.items()])
    return Finding(view, "limit", title, " ".join([f"{title}.", *filter(None, reasons)]))


def _why_full(view: View, db: Connection, name: str, allowance_id: str) -> str | None:
    stored, allowance = limits.read(db, name), allowances.read(db, allowance_id, name)
    if stored is None or allowance is None:
        return None
    numbers, limit = stored.with_code(view.context.registry.limits), f"“{name}”"
    if numbers.concurrency == 0:
        return f"{limit} has been set to 0, and holds everything until set_limit changes that."
    for_key = " for this key" if numbers.declared.per else ""
    if numbers.is_open(allowance.failures):
        return (
            f"Its breaker is open{for_key}, after {allowance.failures} failures in a row. One job is tried "
            f"every {numbers.declared.probe_every:g} s, and a success closes it."
        )
    if not numbers.has_free_slot(allowance.running):
        holders = _holders(db, allowance_id)
        held_by = f"{'run' if len(holders) == 1 else 'runs such as'} {', '.join(map(str, holders))}"
        text = f"{limit} allows {numbers.concurrency:,} at once{for_key}, and is held by {held_by}."
        return " ".join([text, *filter(None, (_trouble(view, db, holder) for holder in holders))])
    if numbers.rate and allowance.claims >= numbers.rate.claims:
        return f"{limit} allows {numbers.rate_text}{for_key}, and has {allowance.waiting:,} waiting."
    return None


def _holders(db: Connection, allowance: str) -> list[int]:
    return sorted({row.run_id for row in tickets.having(db, allowance, TicketStatus.HELD, _HOLDERS_NAMED)})


def _trouble(view: View, db: Connection, holder: int) -> str | None:
    """Why that run may never free its slot."""
    try:
        found = runs.read(db, holder)
        run = found and View(view.context, *found, lambda work: work(db)).run
    except Damaged:
        return f"Run {holder} is damaged, so a relay will give its slot to the next in line."
    except MissingKey:
        return f"Run {holder} cannot be read here. If no worker has its key, a relay will free its slot."
    if run and run.slots.ticket and run.compensation == "failed":
        return (
            f"Run {holder} is being replaced, and could not be undone, so this waits for an operator. "
            "Mend the cause, then retry that run's compensation, or dismiss it."
        )
    return None
