"""What must hold of limits: none is ever exceeded, and no slot is lost."""

from collections import Counter, defaultdict
from typing import NamedTuple

from queuety_celery import Limit
from tests.proof import internals, workload

_HOOKS = ("hook", "tell")
_SECONDS_IN = {"s": 1, "h": 3600}


def _slots(handler, item):
    return [(limit, limit.per and item) for limit in workload.LIMITS.get(handler, ()) if limit.concurrency]


def leases_over_a_limit(db):
    """At this moment, and so with the jobs of dead and frozen workers, whose handlers log no end.

    A job that comes without a ticket is claimed only to be put in line, and the log shows if one ran.
    """
    leases = internals.leases_with_slots(db)
    held = Counter(slot for handler, item in leases for slot in _slots(handler, item))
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
    def of(cls, run):
        has_started = bool(run.having("started"))
        endings = run.having("completed", "failed", "cancelled", "retried")
        return cls(run.outline.limit, has_started, has_started and len(endings) == 1)


def violations(db, calls, lost_calls, limited_runs):
    """For a test that has a connection, and perhaps runs that are under way."""
    return [*_excesses(calls, lost_calls, limited_runs), *internals.leaked_slots(db)]


def of_history(runs, calls, limits):
    """``limits`` is what ``list_limits`` gave."""
    lost = {one.call.id for run in runs.values() for one in run.endings if one.call and one.is_lost_lease}
    yield from _excesses(
        calls, lost, {run.id: LimitedRun.of(run) for run in runs.values() if run.outline.limit}
    )
    if all(run.has_ended and run.now.compensation != "running" for run in runs.values()):
        for limit in limits:
            if limit.running or limit.waiting:
                yield f"leak: {limit.name} has {limit.running} running and {limit.waiting} waiting, of no run"


def _excesses(calls, lost_calls, limited_runs):
    kept = [call for call in calls if call.id not in lost_calls]
    return [*_overlapping_calls(kept), *_overlapping_runs(kept, limited_runs), *_too_frequent(calls)]


def _overlapping_calls(calls):
    inside = defaultdict(set)
    for call in calls:
        for limit, key in _slots(call.handler, call.item):
            (inside[limit, key].add if call.stage == "entered" else inside[limit, key].discard)(call.id)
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
    count, _, unit = workload.METER.rate.partition("/")
    moments = sorted(
        call.claimed_at for call in calls if call.handler == "metered" and call.stage == "entered"
    )
    for first, last in zip(moments, moments[int(count) :], strict=False):
        if round(last - first, 6) < _SECONDS_IN[unit]:
            yield f"limit: {int(count) + 1} claims came within {last - first:.6f} seconds"
