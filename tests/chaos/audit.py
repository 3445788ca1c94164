"""What must hold once the load has ended, beyond the invariants of any history."""

import re
from collections import Counter

import sqlalchemy

from queuety_celery.store.tables import schema
from tests.proof.invariants import violations

_CONTENTION = re.compile(r"deadlock|lock wait|DatabaseBusy", re.IGNORECASE)
_ENDED = ("completed", "failed", "cancelled")


def audit(cluster, driver):
    """Figures by name, and a line for each violation."""
    effects = cluster.outside.effects()
    found = violations(cluster.queuety, effects, driver.expected_states())
    cluster.supervise()
    found += cluster.unknown_exits
    runs = cluster.rows("SELECT id, status, compensation, parent_id, error FROM queuety_runs")
    top = [run for run in runs if run.parent_id is None]
    if len(top) != driver.dispatched:
        found.append(f"dispatch: {driver.dispatched} idempotency keys made {len(top)} runs")
    for run in runs:
        if run.status not in _ENDED or run.compensation not in (None, "completed"):
            found.append(f"unfinished: run {run.id} is {run.status}, with compensation {run.compensation}")
        elif run.id in driver.recipes and driver.must_complete(run.id) and run.status != "completed":
            found.append(f"outcome: run {run.id} is {run.status} for no reason of its own: {run.error}")
    if jobs := cluster.rows("SELECT run_id, id, status FROM queuety_outbox"):
        found.append(f"outbox: {len(jobs)} jobs are left, such as {jobs[:3]}")

    events = schema.events.c
    failures = cluster.rows(
        sqlalchemy.select(events.run_id, events.details).where(events.kind == "attempt_failed")
    )
    errors = [(run_id, details["error"]) for run_id, details in failures]
    found += [
        f"contention: run {run} used an attempt on {text}" for run, text in errors if _CONTENTION.search(text)
    ]
    figures = {
        "runs": len(top),
        "child runs": len(runs) - len(top),
        "outcomes": Counter(run.status for run in top),
        "steps": steps_completed(cluster),
        "handler calls": len(effects),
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
        with (kept / "timelines.txt").open("w") as file:
            for run_id in {
                int(number) for number in re.findall(r": run (\d+) (?!does not)", "\n".join(found[:50]))
            }:
                print(run_id, *cluster.queuety.workflow_timeline(run_id), sep="\n", file=file)
        lines += [*found[:50], f"Logs and timelines are in {kept}"]
    return "\n".join(lines)


def _show(value):
    if isinstance(value, dict):
        return ", ".join(f"{count} {name.replace('_', ' ')}" for name, count in sorted(value.items()))
    return f"{value:.1f}" if isinstance(value, float) else str(value)
