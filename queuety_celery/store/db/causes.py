"""Telling one database error from another."""

from enum import Enum
from typing import Any

from sqlalchemy.exc import DBAPIError, InternalError, OperationalError


class Cause(Enum):
    CONTENTION = "another transaction holds a lock"
    OUTAGE = "no server that takes writes answers"
    REFUSAL = "the server answers, but will not do this now"
    STATEMENT = "the statement itself is wrong"


# A changed snapshot, a lock wait time-out, a deadlock, and NOWAIT.
_CONTENTION = {1020, 1205, 1213, 3572}
# Shut down, killed, unreachable or cut off. mysqlclient says 2026 for a cut TLS connection.
_CUT_OFF = {1053, 1927, 2002, 2003, 2006, 2013, 2026, 2055, 4031}
# A member that loses its cluster fails the commit, which the others may have received all the same.
_CUT_OFF |= {1180, 3100, 3101}
# A demoted primary keeps its connections open, and so does a Galera node that has lost its cluster (1047).
_READ_ONLY = {1047, 1290, 1792, 1836}
# A member of a group that is changing its primary, or has left it and gone offline (3032), or a schema
# that is frozen for a move (3989).
_READ_ONLY |= {3032, 3781, 3782, 3783, 3796, 3797, 3798, 3799, 3989, 4094}
_NO_SPACE = {3, 1021, 1026, 1030, 1114, 1197, 1637}
_NO_GRANT = {1044, 1142, 1143}
# A commit's logging failed, or the account is past a quota.
_NOT_NOW = {1226, 1598, 1665}
# Percona XtraDB Cluster in strict mode, and MariaDB with Galera.
_NO_NAMED_LOCKS = {1105, 1235}
_NO_TABLE = 1146
_PACKET_TOO_LARGE = 1153


def _code(error: DBAPIError) -> Any:
    return error.orig.args[0] if error.orig is not None and error.orig.args else None


def of_any_statement(error: DBAPIError) -> Cause:
    """For a handler's statement, which may be wrong in any way: only known codes clear it."""
    code = _code(error)
    if code in _CONTENTION or str(code).startswith("database is locked"):
        return Cause.CONTENTION
    if is_cut_off(error) or code in _READ_ONLY:
        return Cause.OUTAGE
    if code in _NO_SPACE | _NO_GRANT | _NOT_NOW or str(code).startswith("database or disk is full"):
        return Cause.REFUSAL
    return Cause.STATEMENT


def of_our_statement(error: DBAPIError) -> Cause:
    """Ours work on a healthy server, so what the driver does not blame on the statement is the server's."""
    cause = of_any_statement(error)
    if cause is Cause.STATEMENT and isinstance(error, OperationalError | InternalError):
        return Cause.REFUSAL
    return cause


def is_cut_off(error: DBAPIError) -> bool:
    """The statement may or may not have been carried out."""
    return error.connection_invalidated or _code(error) in _CUT_OFF


def is_missing_table(error: DBAPIError) -> bool:
    missing = _code(error) == _NO_TABLE or str(_code(error)).startswith("no such table")
    return missing and "queuety_" in str(error.orig)


def is_named_lock_denied(error: DBAPIError) -> bool:
    return _code(error) in _NO_NAMED_LOCKS and "GET_LOCK" in str(error.orig)


def is_packet_too_large(error: DBAPIError) -> bool:
    return bool(_code(error) == _PACKET_TOO_LARGE)
