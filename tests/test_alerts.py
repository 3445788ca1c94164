"""The alert rules, as Prometheus's own promtool evaluates them."""

import json
import re
import subprocess
from typing import NamedTuple

import pytest

from tests.support.programs import find_promtool
from tests.support.site import PROJECT_ROOT

RULES = PROJECT_ROOT / "docker" / "alerts.yml"
TARGET = {"job": "queuety", "instance": "exporter"}
AGE = "queuety_outbox_oldest_due_age_seconds"
UNPUBLISHED, UNCLAIMED = f'{AGE}{{stage="unpublished"}}', f'{AGE}{{stage="unclaimed"}}'
NO_CONSUMER, NO_HANDLER, SLEEPING = (
    f'queuety_unfinished_runs{{cause="{cause}"}}' for cause in ("no_consumer", "handler_missing", "sleeping")
)
MISSING, RUNNING_FOR, RUNNING_IN = (
    f'queuety_{name}{{handler="charge"}}'
    for name in ("missing_handler_jobs", "longest_attempt_seconds", "longest_attempt_run_id")
)
WAITING, ALLOWED, WAITED = (
    f'queuety_limit_{name}{{limit="bank"}}' for name in ("waiting", "concurrency", "longest_wait_seconds")
)
FAILED, COMPLETED = (f'queuety_runs{{name="pay",status="{status}"}}' for status in ("failed", "completed"))
UNDOING = 'queuety_failed_compensations{name="pay"}'
DATABASE, HEARTBEAT = "queuety_database_up", "queuety_relay_heartbeat_age_seconds"
TIMERS, LEASES = "queuety_overdue_timers", "queuety_expired_leases"


class Case(NamedTuple):
    """The series have a value a minute, where "3x30" is 31 threes. The rule is judged at minute 30."""

    series: dict
    alerts: list


def fires(series, severity, summary, target=TARGET, **labels):
    labels = {**target, **labels, "severity": severity}
    return Case(series, [{"exp_labels": labels, "exp_annotations": {"summary": summary}}])


def quiet(series):
    return Case(series, [])


UNSCRAPED = "Workflow metrics are not being scraped, so no other workflow alert can fire."
NO_RELAY = "No relay is alive, so timers do not fire and lost work is not recovered."
LACKING = "2 jobs wait for a worker that has charge, and fail after an hour."
STALLED = "2 runs have no worker that can take their step ({})."
BACKLOG = "A job or run has waited 20m 0s for the limit bank."
FAILING = "2 more runs of pay have failed in the last 15 minutes."
CASES = {
    "QueuetyMetricsMissing": [
        fires({"up": "0x30"}, "warning", UNSCRAPED),
        fires({DATABASE: "1x30"}, "warning", UNSCRAPED, target={"job": "queuety"}),
        quiet({"up": "1x30"}),
        quiet({"up": "1x27 0x2"}),
    ],
    "QueuetyDatabaseDown": [
        fires({DATABASE: "1x27 0x2"}, "critical", "The workflow tables cannot be read."),
        quiet({DATABASE: "1x30"}),
        quiet({DATABASE: "1x29 0"}),
    ],
    "QueuetyRelayDown": [
        fires({HEARTBEAT: "0+60x30"}, "critical", NO_RELAY),
        fires({HEARTBEAT: "Inf " * 31}, "critical", NO_RELAY),
        quiet({HEARTBEAT: "5x30"}),
        quiet({HEARTBEAT: "5x29 65"}),
    ],
    "QueuetyJobsUnpublished": [
        fires(
            {UNPUBLISHED: "90x30"},
            "critical",
            "A due job has waited 1m 30s to reach the broker.",
            stage="unpublished",
        ),
        quiet({UNPUBLISHED: "60x30", UNCLAIMED: "900x30"}),
        quiet({UNPUBLISHED: "0x29 90"}),
    ],
    "QueuetyJobsUnclaimed": [
        fires(
            {UNCLAIMED: "360x30"},
            "critical",
            "A published job has waited 6m 0s for a worker.",
            stage="unclaimed",
        ),
        quiet({UNCLAIMED: "300x30", UNPUBLISHED: "900x30"}),
        quiet({UNCLAIMED: "0x27 360x2"}),
    ],
    "QueuetyHandlerMissing": [
        fires({MISSING: "2x30"}, "critical", LACKING, handler="charge"),
        fires({MISSING: "2x27 stale 2 2"}, "critical", LACKING, handler="charge"),
        quiet({MISSING: "_x28 2x2"}),
        quiet({MISSING: "2x25 stale"}),
    ],
    "QueuetyRunsStalled": [
        fires({NO_CONSUMER: "2x30"}, "critical", STALLED.format("no_consumer"), cause="no_consumer"),
        fires({NO_HANDLER: "2x30"}, "critical", STALLED.format("handler_missing"), cause="handler_missing"),
        quiet({NO_CONSUMER: "0x30", NO_HANDLER: "0x30", SLEEPING: "9x30"}),
        quiet({NO_CONSUMER: "0x27 2x2"}),
    ],
    "QueuetyTimersOverdue": [
        fires({TIMERS: "2x30"}, "warning", "2 delays, back-offs, time-outs or deadlines are late."),
        quiet({TIMERS: "0x30"}),
        quiet({TIMERS: "0x22 2x7"}),
    ],
    "QueuetyLeasesExpired": [
        fires({LEASES: "2x30"}, "warning", "2 jobs lost their worker and have not been taken back."),
        quiet({LEASES: "0x30"}),
        quiet({LEASES: "0x27 2x2"}),
    ],
    "QueuetyHandlerHung": [
        fires(
            {RUNNING_FOR: "60+60x30", RUNNING_IN: "123456789x30"},
            "warning",
            "charge has been running for over 30 minutes in run 123456789.",
            handler="charge",
        ),
        quiet({RUNNING_FOR: "0+60x30", RUNNING_IN: "123456789x30"}),
        quiet({RUNNING_FOR: "1800+60x29 stale", RUNNING_IN: "42x29 stale"}),
    ],
    "QueuetyLimitClosed": [
        fires(
            {WAITING: "2x30", ALLOWED: "0x30"},
            "warning",
            "The limit bank is set to 0, and 2 jobs or runs wait for it.",
            limit="bank",
        ),
        quiet({WAITING: "0x30", ALLOWED: "0x30"}),
        quiet({WAITING: "2x30", ALLOWED: "5x20 0x9"}),
    ],
    "QueuetyLimitBacklog": [
        fires({WAITED: "1200x30", ALLOWED: "5x30"}, "warning", BACKLOG, limit="bank"),
        fires({WAITED: "1200x30"}, "warning", BACKLOG, limit="bank"),
        quiet({WAITED: "900x30", ALLOWED: "5x30"}),
        quiet({WAITED: "1200x30", ALLOWED: "0x30"}),
    ],
    "QueuetyCompensationFailed": [
        fires({UNDOING: "0x29 2"}, "critical", "2 runs of pay could not be undone.", name="pay"),
        quiet({UNDOING: "2x29 0"}),
    ],
    "QueuetyRunsFailing": [
        fires({FAILED: "7x25 9x4", DATABASE: "1x30"}, "warning", FAILING, name="pay", status="failed"),
        fires({FAILED: "_x26 2x4", DATABASE: "1x30"}, "warning", FAILING, name="pay", status="failed"),
        quiet({FAILED: "7x10 9x19", COMPLETED: "0+9x30", DATABASE: "1x30"}),
        quiet({FAILED: "7x25 3x4", DATABASE: "1x30"}),
        # Old failures that an exporter sees as it starts, or as the database comes back.
        quiet({FAILED: "_x26 7x4", DATABASE: "_x26 1x4"}),
        quiet({FAILED: "_x26 7x4", DATABASE: "0x25 1x4"}),
    ],
}


def as_scraped(series):
    name, _, labels = series.rstrip("}").partition("{")
    target = ",".join(f'{label}="{value}"' for label, value in TARGET.items())
    return f"{name}{{{target},{labels}}}"


@pytest.mark.parametrize("alert", re.findall(r"alert: (\w+)", RULES.read_text(encoding="utf-8")))
def test_the_alert_fires_and_stays_quiet(alert, tmp_path):
    assert {bool(case.alerts) for case in CASES[alert]} == {True, False}
    tests = [
        {
            "name": str(case.series),
            "interval": "1m",
            "input_series": [
                {"series": as_scraped(name), "values": values.strip()} for name, values in case.series.items()
            ],
            "alert_rule_test": [{"eval_time": "30m", "alertname": alert, "exp_alerts": case.alerts}],
        }
        for case in CASES[alert]
    ]
    cases = tmp_path / "cases.yml"
    cases.write_text(json.dumps({"rule_files": [str(RULES)], "tests": tests}), encoding="utf-8")

    result = subprocess.run(
        [find_promtool(), "test", "rules", cases], capture_output=True, text=True, timeout=60, check=False
    )

    assert result.returncode == 0, result.stdout + result.stderr
