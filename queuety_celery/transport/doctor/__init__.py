"""Checks of a deployment, each with its remedy."""

from collections.abc import Callable, Collection, Iterator
from functools import partial

from sqlalchemy.exc import DBAPIError

from ...errors import QueuetyError
from ..services import GetServices, Services
from . import broker, connections, database, encryption, workers
from .findings import OK, PROBLEM, WARNING, Finding, Result

__all__ = ["CHECKS", "OK", "PROBLEM", "WARNING", "Finding", "examine"]

CHECKS = (
    "settings",
    "database",
    "schema",
    "writes",
    "packets",
    "connections",
    "broker",
    "chords",
    "horizon",
    "relay",
    "consumers",
    "sharing",
    "versions",
    "encryption",
    "handlers",
)


def examine(get_services: GetServices, queues: Collection[str], skip: Collection[str]) -> Iterator[Finding]:
    """``queues`` are those that this code's templates name. A check whose ground has failed is left out."""
    try:
        services = get_services()
    except Exception as error:
        yield Finding("settings", PROBLEM, _explain(error))
        return
    checks: dict[str, tuple[Callable[[Services], Result], set[str]]] = {
        "settings": (_settings, set()),
        "database": (database.check_database, set()),
        "schema": (database.check_schema, {"database"}),
        "writes": (database.check_writes, {"database", "schema"}),
        "packets": (database.check_packets, {"database", "schema"}),
        "connections": (connections.check_connections, {"database", "schema"}),
        "broker": (broker.check_broker, set()),
        "chords": (broker.check_chords, set()),
        "horizon": (broker.check_horizon, set()),
        "relay": (workers.check_relay, {"database", "schema"}),
        "consumers": (partial(workers.check_consumers, named=queues), {"database", "schema", "broker"}),
        "sharing": (workers.check_sharing, {"database", "schema"}),
        "versions": (workers.check_versions, {"database", "schema"}),
        "encryption": (encryption.check_encryption, {"database", "schema"}),
        "handlers": (workers.check_handlers, {"database", "schema", "encryption"}),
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
