"""Celery's options for a task, as the options of a job and as limits."""

from collections.abc import Mapping
from datetime import datetime, timedelta, timezone
from functools import lru_cache
from math import floor
from typing import Any

from celery import Celery
from celery.utils.time import maybe_iso8601, rate

from ...handlers.job_options import JobOptions
from ...limit import Limit, parse_rate
from ...values import checks
from ...values.clock import from_datetime, micros
from .routes import queue_in

_HIGHEST_PRIORITY = 255


@lru_cache(maxsize=8)
def default_queue(app: Celery) -> str:
    """Reading one of Celery's settings takes as long as a whole empty task."""
    return str(app.conf.task_default_queue)


def for_job(app: Celery, name: str, options: Mapping[str, Any], now: int) -> JobOptions:
    """The queue and the priority are None unless the options have them."""
    when = "countdown" if options.get("countdown") else "eta"
    queue, priority = queue_in(app, name, options), options.get("priority")
    if priority is not None and (type(priority) is not int or not 0 <= priority <= _HIGHEST_PRIORITY):
        raise checks.wrong(
            f"The priority of {name}", f"a whole number from 0 to {_HIGHEST_PRIORITY}", priority
        )
    return JobOptions(
        name=options.get("shadow") or name,
        queue=queue and checks.name("queue", queue),
        priority=None if priority is None else str(priority),
        due_at=_moment(name, when, options, now) or 0,
        expires_at=_moment(name, "expires", options, now),
        time_limit=_seconds(name, "time_limit", options),
        soft_time_limit=_seconds(name, "soft_time_limit", options),
    )


def _seconds(name: str, option: str, options: Mapping[str, Any]) -> float | None:
    return checks.seconds(f"The {option} of {name}", options[option]) if options.get(option) else None


def _moment(name: str, option: str, options: Mapping[str, Any], now: int) -> int | None:
    if not (value := options.get(option)):
        return None
    if option != "eta" and isinstance(value, int | float | timedelta):
        seconds = value.total_seconds() if isinstance(value, timedelta) else value
        return now + micros(checks.seconds(f"The {option} of {name}", max(seconds, 0)))
    try:
        moment = maybe_iso8601(value)
    except (TypeError, ValueError):
        moment = None
    if option == "countdown" or not isinstance(moment, datetime):
        expected = {"countdown": "a number", "eta": "a datetime", "expires": "a number or a datetime"}[option]
        raise checks.wrong(f"The {option} of {name}", expected, value)
    return max(from_datetime(moment if moment.tzinfo else moment.replace(tzinfo=timezone.utc)), 1)


def limits_of(task: Any) -> tuple[Limit, ...]:
    """Its ``rate_limit``, which then counts all workers together."""
    if not (per_second := rate(task.rate_limit)) or task.app.conf.worker_disable_rate_limits:
        return ()
    text = str(task.rate_limit)
    if parse_rate(text) is None:  # a fraction above 1, such as "2.5/s"
        text = f"{floor(per_second * 1e9) / 1e9:.9f}/s" if per_second < 1 else f"{int(per_second * 60)}/m"
    return (Limit(f"task:{task.name}"[: checks.MAX_NAME_LENGTH], rate=text),)
