"""What must hold of limits: none is ever exceeded, and no slot is lost."""

from collections import Counter, defaultdict
from typing import NamedTuple

import sqlalchemy

from queuety_celery.limit import Limit, parse_rate
from queuety_celery.store.tables import schema
from tests.proof import workload

_HOOKS = ("hook", "tell")
_RUNNING = sqlalchemy.select(schema.outbox.c.details).where(schema.outbox.c.status == "running")


def _slots(handler, item):
    return [(limit, limit.per and item) for limit in workload.LIMITS.get(handler, ()) if limit.concurrency]


def leases_over_a_limit(db):
    """At this moment, and so with the jobs of dead and frozen workers, whose handlers log no end.

    A job that comes without a ticket is claimed only to be put in line, and the log shows if one ran.
    """
    leased = [details for details in db.scalars(_RUNNING) if details.get("ticket")]
    held = Counter(slot for details in leased for slot in _slots(details.get("handler"), details.get("item")))
    return [
        f"limit: {count} jobs held a lease under {limit.name}"
        for (limit, _), count in held.items()
        if count > limit.concurrency
    ]


class LimitedRun(NamedTuple):
    limit: Limit
    has_started: bool
    held_throughout: bool
    """One that was retried or undone after it had ended may have given its slot up between two calls."""

    @classmethod
    def of(cls, limit, events):
        kinds = Counter(event.kind for event in events)
        endings = sum(kinds[kind] for kind in ("completed", "failed", "cancelled", "retried"))
        return cls(limit, bool(kinds["started"]), bool(kinds["started"]) and endings == 1)


def violations(db, calls, lost_claims, limited_runs):
    kept = [call for call in calls if call.claim not in lost_claims]
    return [
        *_overlapping_calls(kept),
        *_overlapping_runs(kept, limited_runs),
        *_too_frequent(calls),
        *_leaks(db),
    ]


def _overlapping_calls(calls):
    inside = defaultdict(set)
    for call in calls:
        for limit, key in _slots(call.handler, call.item):
            (inside[limit, key].add if call.stage == "entered" else inside[limit, key].discard)(call.claim)
            if len(inside[limit, key]) > limit.concurrency:
                yield f"limit: run {call.run_id} was one too many under {limit.name}"


def _overlapping_runs(calls, limited_runs):
    """A run that ends while it waits for a slot calls its hooks without one."""
    last_calls, inside = {call.run_id: call for call in calls}, defaultdict(set)
    for call in calls:
        run = limited_runs.get(call.run_id)
        if run is None or (call.handler in _HOOKS and not run.held_throughout):
            continue
        if not run.has_started:
            yield f"limit: run {call.run_id} called {call.handler}, and never had a slot"
        holders = inside[run.limit]
        holders.add(call.run_id)
        if len(holders) > run.limit.concurrency:
            yield f"limit: run {call.run_id} overlapped {sorted(holders)} under {run.limit.name}"
        if call is last_calls[call.run_id] or not run.held_throughout:
            holders.remove(call.run_id)


def _too_frequent(calls):
    rate = parse_rate(workload.METER.rate)
    moments = sorted(
        call.claimed_at for call in calls if call.handler == "metered" and call.stage == "entered"
    )
    for first, last in zip(moments, moments[rate.claims :], strict=False):
        if last - first < rate.seconds * 1e6:
            yield f"limit: {rate.claims + 1} claims came within {last - first} microseconds"


def _leaks(db):
    tickets, claims = db.execute(schema.tickets.select()).all(), db.execute(schema.claims.select()).all()
    in_use = {
        details["ticket"][0]
        for details in db.scalars(sqlalchemy.select(schema.outbox.c.details))
        if "ticket" in details
    }
    runs = schema.runs.c
    unfinished = runs.status.not_in(["completed", "failed", "cancelled"]) | (runs.compensation == "running")
    holding = set(db.scalars(sqlalchemy.select(runs.id).where(unfinished)))
    parents = sqlalchemy.select(runs.parent_id).where(runs.parent_id.is_not(None))
    while above := set(db.scalars(parents.where(runs.id.in_(holding)))) - holding:
        holding |= above  # a failed run keeps its slot while its legs go on
    for ticket in tickets:
        if ticket.number not in in_use and not (
            ticket.job_id.startswith("start.") and ticket.run_id in holding
        ):
            yield f"leak: run {ticket.run_id} keeps a place in {ticket.limit_name}"
    for claim in claims:
        if claim.claimed_at is None and claim.ticket not in in_use:
            yield "leak: a claim is reserved for a job that is gone"
    for allowance in db.execute(schema.allowances.select()):
        rows = Counter(ticket.status for ticket in tickets if ticket.allowance == allowance.id)
        counted = (allowance.running, allowance.waiting, allowance.queued, allowance.claims)
        found = (
            *(rows["held"] + rows["unsent"], rows["waiting"] + rows["queued"], rows["queued"]),
            sum(claim.allowance == allowance.id for claim in claims),
        )
        if counted != found:
            yield f"leak: {allowance.limit_name} counts {counted}, and has the rows {found}"
