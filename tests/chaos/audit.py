"""What must hold once the load has ended, beyond the invariants of any history."""

import multiprocessing
import re
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from functools import cache, partial

from celery import Celery

from queuety_celery import DatabaseUnavailable, Queuety, WorkflowNotFound
from tests.chaos.recipes import may_fail
from tests.proof import history, internals
from tests.proof.invariants import Evidence
from tests.proof.workload import LIMITS

_MOST_RUNS_KEPT = 500
_READERS = 2


@cache
def _client(url):
    return Queuety(Celery("audit", broker="memory://", set_as_current=False), url)


def _reading(url, run_id):
    return history.reading(_client(url), run_id)


def _read_all(url, ids):
    """Three calls for each run are most of an audit's time, and most of theirs is spent in Python."""
    with ProcessPoolExecutor(_READERS, multiprocessing.get_context("spawn")) as readers:
        return list(readers.map(partial(_reading, url), ids, chunksize=50))


def audit(cluster, driver):
    """Figures by name, and a line for each violation."""
    effects, calls = cluster.outside.effects(), cluster.outside.calls()
    cluster.supervise()
    read_all = partial(_read_all, cluster.administrator.url)  # past the proxy, which is slow
    evidence = Evidence(cluster.queuety, effects, calls, driver.expected_states(), cluster.halts, read_all)
    runs = list(evidence.runs.values())
    found = [*evidence.violations(), *cluster.unknown_exits, *driver.excesses]
    found += outcomes(runs, driver.orders, driver.recipes, driver.cancelled)
    # The relay mends a leaked slot, and says so.
    logs = (path.read_text(errors="replace") for path in cluster.site.directory.glob("*.log"))
    found += [f"leak: {line}" for log in logs for line in re.findall(r".*for a job that is gone.*", log)]
    if held := internals.connected(cluster.queuety, internals.held_signals):
        found.append(f"held signals: {held} never reached their runs")

    top = [run for run in runs if run.now.parent_workflow_id is None]
    errors = [event.error for run in runs for event in run.having("attempt_failed")]
    figures = {
        "runs": len(top),
        "child runs": len(runs) - len(top),
        "outcomes": Counter(str(run.now.status) for run in top),
        "steps": sum(len(run.having("step_completed")) for run in runs),
        "handler calls": len(effects),
        "limited calls": sum(call.handler in LIMITS and call.stage == "entered" for call in calls),
        "steps undone": len({effect.key for effect in effects if effect.action == "undo"}),
        "failed attempts": Counter(error.partition(":")[0] for error in errors),
        "operations": driver.operations,
        "exits": cluster.known_exits or 0,
    }
    if cashier := driver.cashier:
        account = cluster.outside.account()
        found += cashier.violations(account)
        figures["runs with money"] = len(cashier.runs)
        figures["entries"] = Counter(entry.kind for entry in {entry.key: entry for entry in account}.values())
        figures["operations on money"] = +cashier.done
    if canvasser := driver.canvasser:
        found += canvasser.violations(notes := cluster.outside.notes_of_canvases())
        figures["canvases"], figures["calls of their tasks"] = len(canvasser.runs), len(notes)
    if keeper := driver.keeper:
        found += keeper.violations(cluster.outside.notes_of_lasting_work())
        figures |= keeper.figures()
    return figures, found


def outcomes(runs, dispatched, recipes, cancelled):
    """``recipes`` has the runs that the driver dispatched, and ``cancelled`` those that it cancelled."""
    if (top := sum(run.now.parent_workflow_id is None for run in runs)) != dispatched:
        yield f"dispatch: {dispatched} idempotency keys made {top} runs"
    for run in runs:
        now, recipe = run.now, recipes.get(run.id)
        if not run.has_ended or now.compensation not in (None, "completed"):
            yield f"unfinished: run {run.id} is {now.status}, with compensation {now.compensation}"
        if recipe and not may_fail(recipe.parts):
            if run.has_ended and now.status != "completed" and run.id not in cancelled:
                yield f"outcome: run {run.id} is {now.status} for no reason of its own: {now.error}"
            # The driver retries a failed run, which would hide that it had no reason to fail.
            for event in run.having("failed"):
                yield f"outcome: run {run.id} failed for no reason of its own: {event.error}"
        if recipe and recipe.listens and all(signal.signal_id != "early" for signal in run.signals):
            yield f"held signals: run {run.id} never got the one that was sent before its dispatch"


def report(cluster, figures, found):
    lines = [f"{name:<24}{_show(value)}" for name, value in {**figures, "violations": len(found)}.items()]
    if found:
        kept = cluster.keep_logs()
        (kept / "violations.txt").write_text("\n".join([*lines, *found, ""]))
        numbers = re.findall(r": run (\d+) ", "\n".join(found[:_MOST_RUNS_KEPT]))
        # A round that ran out of time may have left the database down.
        with (kept / "events.txt").open("w") as file, suppress(DatabaseUnavailable):
            for run_id in sorted(set(map(int, numbers))):
                with suppress(WorkflowNotFound):
                    for number, event in enumerate(cluster.queuety.workflow_timeline(run_id), 1):
                        print(run_id, number, event, file=file)
        lines += [*found[:50], f"The logs, and the events of those runs, are in {kept}"]
    return "\n".join(lines)


def _show(value):
    if isinstance(value, dict):
        return ", ".join(f"{count} {name.replace('_', ' ')}" for name, count in sorted(value.items()))
    return f"{value:.1f}" if isinstance(value, float) else str(value)
