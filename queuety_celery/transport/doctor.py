"""Checks of a deployment, each with its remedy."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from sqlalchemy.exc import DBAPIError

from ..errors import QueuetyError
from ..store.db.database import read_clock
from ..store.queries import outbox, relays, runs
from .publisher import BrokerDown
from .services import GetServices, Services

OK, WARNING, PROBLEM = "ok", "warning", "problem"
CHECKS = ("settings", "database", "schema", "broker", "chords", "horizon", "relay", "consumers", "handlers")
_REDIS_VISIBILITY_SECONDS = 3600
_RABBITMQ_CONSUMER_SECONDS = 1800
_INSPECT_SECONDS = 2

Result = tuple[str, str]


@dataclass(frozen=True)
class Finding:
    check: str
    level: str
    message: str


def examine(get_services: GetServices, queues: Collection[str], skip: Collection[str]) -> Iterator[Finding]:
    """``queues`` are those that this code's templates name. A check whose ground has failed is left out."""
    try:
        services = get_services()
    except Exception as error:
        yield Finding("settings", PROBLEM, _explain(error))
        return
    checks: dict[str, tuple[Callable[[Services], Result], set[str]]] = {
        "settings": (_settings, set()),
        "database": (_database, set()),
        "schema": (_schema, {"database"}),
        "broker": (_broker, set()),
        "chords": (_chords, set()),
        "horizon": (_horizon, set()),
        "relay": (_relay, {"database", "schema"}),
        "consumers": (partial(_consumers, named=queues), {"database", "schema", "broker"}),
        "handlers": (_handlers, {"database", "schema"}),
    }
    failed: set[str] = set()
    for name, (check, needs) in checks.items():
        if name in skip or needs & failed:
            continue
        try:
            level, message = check(services)
        except Exception as error:
            level, message = PROBLEM, _explain(error)
        if level == PROBLEM:
            failed.add(name)
        yield Finding(name, level, message)


def _explain(error: Exception) -> str:
    if isinstance(error, QueuetyError):
        return str(error)
    if isinstance(error, DBAPIError):
        return f"The database refused a query: {error.orig}. Check queuety_url and its user's privileges."
    # Only the type, because other libraries quote URLs with their passwords.
    return f"The check raised {type(error).__name__}. Check broker_url, result_backend and their options."


def _settings(services: Services) -> Result:
    services.relay.host.refuse_eager()
    return OK, f"The lease is {services.settings.lease_seconds:g} s."


def _database(services: Services) -> Result:
    database = services.database
    with database.connect(database.pools.single) as db:
        read_clock(db)
        dialect: Any = db.dialect
    if database.is_sqlite:
        return (
            WARNING,
            f"{database} is SQLite, which suits development only. Use MySQL or MariaDB in production.",
        )
    product, oldest = ("MariaDB", (10, 6)) if dialect.is_mariadb else ("MySQL", (8, 0, 1))
    version = f"{product} {'.'.join(map(str, dialect.server_version_info[:3]))}"
    if dialect.server_version_info < oldest:
        return PROBLEM, f"{version} has no SKIP LOCKED. Upgrade to MySQL 8 or MariaDB 10.6."
    return OK, f"{version} answers at {database}."


def _schema(services: Services) -> Result:
    services.database.check_schema()
    return OK, "The tables are up to date."


def _broker(services: Services) -> Result:
    driver = services.relay.host.driver
    try:
        waiting = services.relay.publisher.depth("")
    except BrokerDown as down:
        cause = type(down.__cause__).__name__ if down.__cause__ else "still reconnecting"
        return (
            PROBLEM,
            f"Cannot reach the {driver} broker ({cause}). Check that it is running, and broker_url.",
        )
    return OK, f"The {driver} broker answers, with {waiting} messages in the default queue."


def _chords(services: Services) -> Result:
    host = services.relay.host
    if not host.counts_chords:
        return OK, "The result backend is not Redis, so the last branch of a fan-out queues its join."
    try:
        backend: Any = host.app.backend
        backend.client.ping()
    except Exception as error:
        return PROBLEM, (
            f"Cannot reach the Redis result backend ({type(error).__name__}), which slows every fan-out. "
            "Check that it is running, and result_backend."
        )
    return OK, "The Redis result backend runs chords."


def _horizon(services: Services) -> Result:
    host, horizon = services.relay.host, services.settings.countdown_horizon_seconds
    if host.has_quorum_queues:
        return OK, "With quorum queues, timers are published when they are due."
    if host.driver == "redis":
        options = host.app.conf.broker_transport_options or {}
        limit = float(options.get("visibility_timeout") or _REDIS_VISIBILITY_SECONDS)
        effect = f"Redis's visibility_timeout of {limit:g} s, so countdowns are delivered more than once"
    elif host.driver == "amqp":
        limit = _RABBITMQ_CONSUMER_SECONDS
        effect = f"RabbitMQ's default consumer_timeout of {limit} s, so a countdown can stop a worker"
    else:
        return OK, f"Countdowns go out {horizon:g} s ahead."
    if horizon >= limit:
        remedy = f"Set queuety_countdown_horizon_seconds to {limit / 2:g} or less."
        return PROBLEM, f"The countdown horizon of {horizon:g} s is not below {effect}. {remedy}"
    return OK, f"Countdowns go out {horizon:g} s ahead, within the broker's limit of {limit:g} s."


def _relay(services: Services) -> Result:
    age = services.database.run(relays.seconds_since_last_beat)
    if not relays.is_alive(age, services.settings.poll_seconds):
        seen = "" if age is None else f" (the last was seen {age:.0f} s ago)"
        return (
            PROBLEM,
            f"No relay is running{seen}. Start a worker with queuety_embedded_relay, or `queuety relay`.",
        )
    return OK, f"A relay was alive {age:.0f} s ago."


def _consumers(services: Services, named: Collection[str]) -> Result:
    host = services.relay.host
    handlers = services.engine.context.registry.all()
    used = {*named, *services.database.run(outbox.queues), *(h.queue for h in handlers if h.queue)}
    if not used or (not named and not all(handler.queue for handler in handlers)):
        used.add("")
    needed = {host.queue(name).name for name in used}
    if not host.app.conf.worker_enable_remote_control or host.driver not in ("redis", "amqp"):
        return (
            WARNING,
            f"Workers cannot be asked here. Check by hand that they consume {', '.join(sorted(needed))}.",
        )
    replies = host.app.control.inspect(timeout=_INSPECT_SECONDS).active_queues() or {}
    idle = sorted(needed - {queue["name"] for queues in replies.values() for queue in queues})
    if idle:
        return PROBLEM, f"No worker consumes {', '.join(idle)}. Start one with `worker -Q {','.join(idle)}`."
    return OK, f"Workers consume {', '.join(sorted(needed))}."


def _handlers(services: Services) -> Result:
    registry, lacking = services.engine.context.registry, dict[str, int]()
    for run_id in services.database.run(runs.one_per_unfinished_definition):
        needed = services.engine.view(run_id).definition.handlers
        lacking.update((name, run_id) for name in needed if registry.get(name) is None)
    if lacking:
        listed = ", ".join(f"{name} (run {run_id})" for name, run_id in sorted(lacking.items()))
        return PROBLEM, (
            f"Live runs need handlers that this code lacks: {listed}. Keep each registered under its old "
            "name, with @queuety.handler(name=...), until those runs have ended."
        )
    return OK, "This code has every handler that live runs need."
