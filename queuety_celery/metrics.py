"""Prometheus metrics, read from the database at each scrape."""

import math
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait

from . import log_context
from .admin import Admin
from .client import Queuety
from .errors import DatabaseUnavailable, QueuetyError, SetupError, describe
from .inspection.attempt_ages import AttemptAges, Longest
from .inspection.health import Report
from .limit import parse_rate
from .model import WorkflowStatus
from .process import PerProcess
from .values import checks

try:
    from prometheus_client.core import GaugeMetricFamily
except ImportError as missing:
    raise ImportError("Metrics need prometheus_client: pip install 'queuety_celery[metrics]'") from missing

__all__ = ["QueuetyCollector"]

log = log_context.get_logger(__name__)

_GAUGES = {
    "queuety_database_up": ("1 if the workflow tables could be read for this scrape, else 0.", []),
    "queuety_runs": ("Runs in the database.", ["name", "status"]),
    "queuety_unfinished_runs": ("Runs that have not ended, by the cause that explains them.", ["cause"]),
    "queuety_failed_compensations": ("Runs with a compensation or hook that is out of attempts.", ["name"]),
    "queuety_outbox_oldest_due_age_seconds": (
        "How long the oldest due job has waited for a relay (unpublished) or a worker (unclaimed).",
        ["stage"],
    ),
    "queuety_overdue_timers": ("Timers that are late by more than the republish interval.", []),
    "queuety_expired_leases": ("Jobs whose worker went silent, and that no relay has taken back.", []),
    "queuety_longest_attempt_seconds": (
        "How long the handler's oldest attempt has been seen running, with its lease renewed.",
        ["handler"],
    ),
    "queuety_longest_attempt_run_id": ("The run of the handler's oldest attempt.", ["handler"]),
    "queuety_missing_handler_jobs": (
        "Jobs that workers put back because they lack the handler.",
        ["handler"],
    ),
    "queuety_limit_running": ("Jobs and runs that hold a slot of the limit.", ["limit"]),
    "queuety_limit_waiting": ("Jobs and runs that wait for the limit.", ["limit"]),
    "queuety_limit_longest_wait_seconds": (
        "How long the oldest job or run that the limit holds back has waited.",
        ["limit"],
    ),
    "queuety_limit_concurrency": ("How many the limit allows at once, for each of its keys.", ["limit"]),
    "queuety_limit_rate_per_second": ("How many the limit lets start, for each of its keys.", ["limit"]),
    "queuety_relay_heartbeat_age_seconds": (
        "Time since any relay was last alive; +Inf if none ever was.",
        [],
    ),
}

_Sample = tuple[str, list[str], float]


class QueuetyCollector:
    """For ``registry.register()``. A scrape waits at most ``timeout`` seconds for the database."""

    def __init__(self, queuety: Queuety, *, timeout: checks.Seconds = 5) -> None:
        if not isinstance(queuety, Queuety):
            raise checks.wrong("QueuetyCollector's first argument", "your Queuety", type(queuety), SetupError)
        self._admin = Admin(queuety)
        self._timeout = checks.seconds("timeout", timeout, positive=True, error=SetupError)
        self._reader = PerProcess(lambda: _SharedRead(self._read))
        self._ages = AttemptAges()
        self._was_up = True

    def describe(self) -> list[GaugeMetricFamily]:
        """Without this, registering would query the database."""
        return list(_empty_gauges().values())

    def collect(self) -> list[GaugeMetricFamily]:
        gauges = _empty_gauges()
        found = self._try_read()
        gauges["queuety_database_up"].add_metric([], int(found is not None))
        # In an outage the others are left out: a zero or an old value would say that all is well.
        for name, labels, value in found or ():
            gauges[name].add_metric(labels, value)
        return list(gauges.values())

    def _try_read(self) -> list[_Sample] | None:
        found = None
        try:
            found = self._reader.get().result(self._timeout)
        except Exception as error:  # raising would take the host's own metrics down too
            if self._was_up:
                reason = error if isinstance(error, QueuetyError) else describe(error)
                log.error("Workflow metrics cannot be read. %s", reason)
        else:
            if not self._was_up:
                log.warning("Workflow metrics can be read again.")
        self._was_up = found is not None
        return found

    def _read(self) -> list[_Sample]:
        found = self._admin.inspector.health()
        return list(_samples(found, self._ages.longest(found.running, found.read_at)))


class _SharedRead:
    """One read at a time, in a thread: a frozen database holds up no scrape, and gets no pile of queries."""

    def __init__(self, read: Callable[[], list[_Sample]]) -> None:
        self._read = read
        self._lock = threading.Lock()
        self._latest: Future[list[_Sample]] | None = None

    def result(self, timeout: float) -> list[_Sample]:
        with self._lock:
            future = self._latest
            if future is None or future.done():
                future = Future()
                threading.Thread(
                    target=self._fill, args=[future], name="queuety-metrics", daemon=True
                ).start()
                self._latest = future
        if not wait([future], timeout).done:
            raise DatabaseUnavailable(f"The database did not answer within the timeout of {timeout:g} s.")
        return future.result()

    def _fill(self, future: Future[list[_Sample]]) -> None:
        try:
            future.set_result(self._read())
        except Exception as error:
            future.set_exception(error)


def _empty_gauges() -> dict[str, GaugeMetricFamily]:
    return {name: GaugeMetricFamily(name, text, labels=labels) for name, (text, labels) in _GAUGES.items()}


def _samples(found: Report, longest: dict[str, Longest]) -> Iterator[_Sample]:
    # Zeros too: Prometheus sees no rise in a series that starts at its first failure.
    for name in sorted({name for name, _ in found.runs}):
        for status in WorkflowStatus:
            yield "queuety_runs", [name, status.value], found.runs[name, status.value]
        yield "queuety_failed_compensations", [name], found.failed_compensations[name,]
    for cause, count in found.unfinished.items():
        yield "queuety_unfinished_runs", [cause], count
    yield "queuety_outbox_oldest_due_age_seconds", ["unpublished"], found.unpublished_seconds
    yield "queuety_outbox_oldest_due_age_seconds", ["unclaimed"], found.unclaimed_seconds
    yield "queuety_overdue_timers", [], found.overdue_timers
    yield "queuety_expired_leases", [], found.expired_leases
    for handler, attempt in longest.items():
        yield "queuety_longest_attempt_seconds", [handler], attempt.seconds
        yield "queuety_longest_attempt_run_id", [handler], attempt.run_id
    for handler, count in found.missing_handlers.items():
        yield "queuety_missing_handler_jobs", [handler], count
    for limit in found.limits:
        yield "queuety_limit_running", [limit.name], limit.running
        yield "queuety_limit_waiting", [limit.name], limit.waiting
        yield "queuety_limit_longest_wait_seconds", [limit.name], found.limit_wait_seconds.get(limit.name, 0)
        if limit.concurrency is not None:
            yield "queuety_limit_concurrency", [limit.name], limit.concurrency
        if rate := limit.rate and parse_rate(limit.rate):
            yield "queuety_limit_rate_per_second", [limit.name], rate.claims / rate.seconds
    heartbeat = found.heartbeat_seconds
    yield "queuety_relay_heartbeat_age_seconds", [], math.inf if heartbeat is None else heartbeat
