"""Whether the deployment is healthy, and what needs a person. Every read has a bound, but for the chart's."""

from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from itertools import pairwise
from typing import Any, NamedTuple

from ..engine.core import Engine
from ..failure import IN_DOUBT
from ..model import FailureCount, LimitStatus, StepTime, WorkflowStatus, WorkflowSummary
from ..store.db.database import read_clock
from ..store.queries import (
    activity,
    browsing,
    handler_jobs,
    held_signals,
    relays,
    schedules,
    troubles,
    workers,
)
from ..store.queries.workers import Worker
from ..values.clock import micros, to_datetime
from ..values.formats import Damaged, Unreadable
from . import filters, limits, reading, step_figures
from .counts import MOST_COUNTED, Count
from .explaining.deployment import Deployment

PERIODS = {"hour": (12, 300), "day": (24, 3600), "week": (28, 21600)}
"""How many intervals the chart has, and the seconds of each."""
GATES = ("approval", "decision", "input")
MOST_FAILURES = 20_000
_MOST_READ, _MOST_WAITING, _SAMPLED_RUNS, _STEPS_SHOWN = 200, 2000, 200, 6


class Queue(NamedTuple):
    name: str
    workers: int
    due: Count
    is_unserved: bool
    """It has work, and nobody to do it."""


class Gate(NamedTuple):
    workflow: str
    step: str
    title: str
    runs: Count


class Interval(NamedTuple):
    start: datetime
    end: datetime
    started: int
    completed: int
    failed: int


@dataclass(frozen=True)
class Overview:
    since: datetime
    workers: list[Worker]
    lacks_workers: bool
    relays: int
    lacks_relay: bool
    queues: list[Queue]
    in_doubt: Count
    failed_compensations: Count
    """Those in doubt are among them."""
    failed: Count
    gates: list[Gate]
    limits: list[LimitStatus]
    schedules_behind: int
    unconsumed_signals: Count
    expired_signals: Count
    troubles: dict[str, int]
    missing_handlers: Counter[str]
    chart: list[Interval]
    failures: list[FailureCount]
    has_more_failures: bool
    slowest: list[StepTime]


def read(engine: Engine, deployment: Deployment, period: str) -> Overview:
    query = engine.database.run
    now, (intervals, seconds) = query(read_clock).reading, PERIODS[period]
    width = micros(seconds)
    edges = [(now // width + 1 - back) * width for back in reversed(range(intervals + 1))]
    since, alive = edges[0], query(workers.alive)

    def runs(**wanted: Any) -> list[WorkflowSummary]:
        return reading.summaries(engine, filters.checked(**wanted), _MOST_READ + 1, None)

    def count(**equal: str) -> Count:
        return Count.up_to(query(lambda db: browsing.count_runs(db, MOST_COUNTED + 1, **equal)), MOST_COUNTED)

    unsettled = runs(compensation="failed")
    in_doubt = sum((run.error or "").startswith(IN_DOUBT) for run in unsettled)
    unconsumed = runs(unconsumed_signals=True, finished_after=to_datetime(since))
    expired = query(lambda db: held_signals.expired(db, since, None, _MOST_READ + 1))
    failures = step_figures.failures(engine, since, None, MOST_FAILURES)
    republish = micros(engine.context.settings.republish_seconds)
    return Overview(
        since=to_datetime(since),
        workers=alive,
        lacks_workers=not (alive or deployment.simulated),
        relays=len(query(lambda db: relays.alive_and_gone(db, now))[0]),
        lacks_relay=not deployment.has_relay,
        queues=_queues(engine, deployment, alive),
        in_doubt=Count(in_doubt, bool(in_doubt) and len(unsettled) > _MOST_READ),
        failed_compensations=count(compensation="failed"),
        failed=count(status=WorkflowStatus.FAILED.value),
        gates=_gates(engine),
        limits=limits.statuses(engine),
        schedules_behind=query(schedules.count_behind),
        unconsumed_signals=Count.up_to(len(unconsumed), _MOST_READ),
        expired_signals=Count.up_to(len(expired), _MOST_READ),
        troubles=query(lambda db: {one: troubles.count_runs(db, one) for one in troubles.TROUBLES}),
        missing_handlers=query(lambda db: handler_jobs.missing(db, now, republish)),
        chart=_chart(engine, edges),
        failures=failures[:_STEPS_SHOWN],
        has_more_failures=sum(one.attempts for one in failures) == MOST_FAILURES,
        slowest=_slowest(engine, since),
    )


def _queues(engine: Engine, deployment: Deployment, alive: list[Worker]) -> list[Queue]:
    due, consumers = engine.database.run(troubles.due_by_queue), Counter[str]()
    is_sample = due.total() == troubles.MOST_COUNTED
    if "" in due:
        due[deployment.default_queue] += due.pop("")
    for worker in alive:
        consumers.update(worker.queues)
    return [
        Queue(
            name,
            consumers[name],
            Count(due[name], is_sample),
            name in due and deployment.lacks_consumer(name),
        )
        for name in sorted({*due, *consumers})
    ]


def _gates(engine: Engine) -> list[Gate]:
    rows = engine.database.run(lambda db: activity.waiting_for_signals(db, _MOST_WAITING))
    waiting, is_sample = Counter[tuple[str, str, str]](), sum(row[2] for row in rows) == _MOST_WAITING
    for digest, index, count in rows:
        definition = step_figures.definition_of(engine, digest)
        for step in definition.steps[index : index + 1] if definition else ():
            if definition and step.kind in GATES:
                waiting[definition.plan.name, step.name, step.title] += count
    return [Gate(*gate, Count(count, is_sample)) for gate, count in waiting.most_common(_STEPS_SHOWN)]


def _chart(engine: Engine, edges: list[int]) -> list[Interval]:
    started, completed, failed = engine.database.run(
        lambda db: (
            activity.started(db, edges),
            activity.ended(db, edges, WorkflowStatus.COMPLETED),
            activity.ended(db, edges, WorkflowStatus.FAILED),
        )
    )
    spans = pairwise(map(to_datetime, edges))
    return [
        Interval(*span, *counts)
        for span, counts in zip(spans, zip(started, completed, failed, strict=True), strict=True)
    ]


def _slowest(engine: Engine, since: int) -> list[StepTime]:
    with suppress(Damaged, Unreadable):  # one such run must not hide the warnings
        return step_figures.times(engine, since, None, _SAMPLED_RUNS)[:_STEPS_SHOWN]
    return []
