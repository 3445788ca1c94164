"""What must hold once the load has ended, beyond the invariants of any history."""

import re
from collections import Counter
from contextlib import suppress

import sqlalchemy

from queuety_celery.errors import DatabaseUnavailable
from queuety_celery.store.tables import schema
from tests.chaos.recipes import may_fail
from tests.proof.invariants import violations
from tests.proof.workload import LIMITS

_MOST_RUNS_KEPT = 500
_ENDED = ("completed", "failed", "cancelled")


def audit(cluster, driver):
    """Figures by name, and a line for each violation."""
    effects, calls = cluster.outside.effects(), cluster.outside.calls()
    cluster.supervise()
    found = violations(cluster.queuety, effects, calls, driver.expected_states(), cluster.halts)
    found += cluster.unknown_exits + driver.excesses
    # The relay mends a leaked slot, and says so.
    logs = (path.read_text(errors="replace") for path in cluster.site.directory.glob("*.log"))
    found += [f"leak: {line}" for log in logs for line in re.findall(r".*for a job that is gone.*", log)]
    runs = cluster.rows("SELECT id, status, compensation, parent_id, error FROM queuety_runs")
    top = [run for run in runs if run.parent_id is None]
    if len(top) != driver.dispatched:
        found.append(f"dispatch: {driver.dispatched} idempotency keys made {len(top)} runs")
    for run in runs:
        if run.status not in _ENDED or run.compensation not in (None, "completed"):
            found.append(f"unfinished: run {run.id} is {run.status}, with compensation {run.compensation}")
        elif run.id in driver.recipes and driver.must_complete(run.id) and run.status != "completed":
            found.append(f"outcome: run {run.id} is {run.status} for no reason of its own: {run.error}")
    if held := cluster.rows("SELECT id FROM queuety_held_signals"):
        found.append(f"held signals: {len(held)} never reached their runs")
    if jobs := cluster.rows("SELECT run_id, id, status FROM queuety_outbox"):
        found.append(f"outbox: {len(jobs)} jobs are left, such as {jobs[:3]}")

    events = schema.events.c
    failures = cluster.rows(
        sqlalchemy.select(events.run_id, events.details).where(events.kind == "attempt_failed")
    )
    errors = [(run_id, details["error"]) for run_id, details in failures]
    # The driver retries a failed run, which would hide that it had no reason to fail.
    for run_id, details in cluster.rows(
        sqlalchemy.select(events.run_id, events.details).where(events.kind == "failed")
    ):
        if run_id in driver.recipes and not may_fail(driver.recipes[run_id].parts):
            found.append(f"outcome: run {run_id} failed for no reason of its own: {details.get('error')}")
    figures = {
        "runs": len(top),
        "child runs": len(runs) - len(top),
        "outcomes": Counter(run.status for run in top),
        "steps": steps_completed(cluster),
        "handler calls": len(effects),
        "limited calls": sum(call.handler in LIMITS and call.stage == "entered" for call in calls),
        "steps undone": len({effect.key for effect in effects if effect.action == "undo"}),
        "failed attempts": Counter(text.partition(":")[0] for _, text in errors),
        "operations": driver.operations,
        "exits": cluster.known_exits or 0,
    }
    return figures, found


def steps_completed(cluster):
    return cluster.rows("SELECT COUNT(*) FROM queuety_events WHERE kind = 'step_completed'")[0][0]


def report(cluster, figures, found):
    lines = [f"{name:<24}{_show(value)}" for name, value in {**figures, "violations": len(found)}.items()]
    if found:
        kept = cluster.keep_logs()
        (kept / "violations.txt").write_text("\n".join([*lines, *found, ""]))
        numbers = re.findall(r": run (\d+) ", "\n".join(found[:_MOST_RUNS_KEPT]))
        # A round that ran out of time may have left the database down.
        with (kept / "events.txt").open("w") as file, suppress(DatabaseUnavailable):
            for run_id in sorted(set(map(int, numbers))):
                events = schema.events.select().where(schema.events.c.run_id == run_id)
                print(*cluster.rows(events.order_by(schema.events.c.number)), sep="\n", file=file)
        lines += [*found[:50], f"The logs, and the events of those runs, are in {kept}"]
    return "\n".join(lines)


def _show(value):
    if isinstance(value, dict):
        return ", ".join(f"{count} {name.replace('_', ' ')}" for name, count in sorted(value.items()))
    return f"{value:.1f}" if isinstance(value, float) else str(value)
