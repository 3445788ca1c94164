"""Checks of a deployment, each with its remedy."""

from collections.abc import Callable, Collection, Iterator

from sqlalchemy.exc import DBAPIError

from ...errors import QueuetyError
from ..runtime import GetRuntime, Runtime
from . import broker, connections, database, encryption, workers
from .findings import OK, PROBLEM, WARNING, Code, Finding, Result

__all__ = ["CHECKS", "OK", "PROBLEM", "WARNING", "Code", "Finding", "examine"]


def _settings(runtime: Runtime) -> Result:
    runtime.relay.host.refuse_eager()
    return OK, f"The lease is {runtime.settings.lease_seconds:g} s."


def _workflows(runtime: Runtime, code: Code) -> Result:
    if problems := code.check():
        return PROBLEM, " ".join(map(str, problems))
    return OK, f"Found no mistake in {len(code.definitions)} registered workflow(s)."


_ABOUT_THE_CODE = ("consumers", "handlers", "workflows")
_TABLES = {"database", "schema"}
_CHECKS: dict[str, tuple[Callable[..., Result], set[str]]] = {
    "settings": (_settings, set()),
    "database": (database.check_database, set()),
    "schema": (database.check_schema, {"database"}),
    "writes": (database.check_writes, _TABLES),
    "packets": (database.check_packets, _TABLES),
    "connections": (connections.check_connections, _TABLES),
    "broker": (broker.check_broker, set()),
    "chords": (broker.check_chords, set()),
    "horizon": (broker.check_horizon, set()),
    "relay": (workers.check_relay, _TABLES),
    "consumers": (workers.check_consumers, {*_TABLES, "broker"}),
    "sharing": (workers.check_sharing, _TABLES),
    "versions": (workers.check_versions, _TABLES),
    "encryption": (encryption.check_encryption, _TABLES),
    "handlers": (workers.check_handlers, {*_TABLES, "encryption"}),
    "workflows": (_workflows, set()),
}
"""Each with the checks that must have passed before it."""
CHECKS = tuple(_CHECKS)


def examine(get_runtime: GetRuntime, code: Code, skip: Collection[str]) -> Iterator[Finding]:
    """A check whose ground has failed is left out."""
    try:
        runtime = get_runtime()
    except Exception as error:
        yield Finding("settings", PROBLEM, _explain(error))
        return
    failed: set[str] = set()
    for name, (check, needs) in _CHECKS.items():
        if name in skip or needs & failed:
            continue
        try:
            level, message = check(runtime, code) if name in _ABOUT_THE_CODE else check(runtime)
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
