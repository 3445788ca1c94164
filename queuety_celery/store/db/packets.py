"""Keeping statements under the server's ``max_allowed_packet``.

The server answers a longer one by closing the connection, which looks like an outage that never ends.
So it is refused before it is sent.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from sqlalchemy import Connection

from ...errors import InvalidPayload

T = TypeVar("T")

ALWAYS_FITS = 8192
"""Bytes of values. Only above this is the server asked for its limit, once for each connection."""
_MARGIN = 1024
_LARGEST_WORTH_JOINING = 1024 * 1024
_LONGEST_NUMBER = 24
_TEXTS = frozenset([bytes, str])
_KEY = "queuety_max_packet"


class PacketTooLarge(InvalidPayload):
    @classmethod
    def because(cls, problem: str) -> "PacketTooLarge":
        return cls(
            f"A value is too large for the database: {problem}. Raise max_allowed_packet to 16 MB or more, "
            "or keep large data elsewhere and store a reference to it."
        )


def limit(db: Connection) -> int:
    if db.dialect.name == "sqlite":
        return 10**9
    if _KEY not in db.info:
        db.info[_KEY] = db.exec_driver_sql("SELECT @@max_allowed_packet").scalar_one()
    return int(db.info[_KEY])


def largest_value(db: Connection) -> int:
    """That fits in a statement of its own, even if escaping doubles it."""
    return limit(db) // 2 - _MARGIN


def size_of(values: Iterable[Any]) -> int:
    """At least their length in a statement."""
    return sum([2 * len(one) + 12 if type(one) in _TEXTS else _LONGEST_NUMBER for one in values])


def split(db: Connection, parts: Sequence[T], size: Callable[[T], int], most: int) -> Iterator[list[T]]:
    """Runs of up to ``most`` parts that fit in a packet. A part that is too large comes alone."""
    taken: list[T] = []
    total = 0
    for part in parts:
        total += (own := size(part))
        is_full = total > ALWAYS_FITS and total > min(limit(db) - _MARGIN, _LARGEST_WORTH_JOINING)
        if taken and (is_full or len(taken) == most):
            yield taken
            taken, total = [], own
        taken.append(part)
    if taken:
        yield taken


def check(db: Connection, cursor: Any, sql: str, parameters: Any, context: Any, many: bool) -> None:
    """Takes the arguments of SQLAlchemy's ``before_cursor_execute``."""
    rows = [_values(row) for row in (parameters if many else [parameters])]
    sizes = [sum(len(value) for value in row if isinstance(value, bytes | str)) for row in rows]
    if sum(sizes) <= ALWAYS_FITS or db.dialect.name == "sqlite":
        return
    most = limit(db)
    if many and not db.dialect.is_async:  # the driver joins rows into statements of up to this length
        cursor.max_stmt_length = min(cursor.max_stmt_length, most - _MARGIN)
    for row, size in zip(rows, sizes, strict=True):
        if 2 * size + len(sql) + _MARGIN > most:
            raw: Any = db.connection.driver_connection
            as_sent = raw.literal if db.dialect.driver == "mysqldb" else raw.escape
            if (length := len(sql) + sum(len(as_sent(value)) for value in row)) >= most:
                problem = f"its statement takes {length:,} bytes, and max_allowed_packet is {most:,}"
                raise PacketTooLarge.because(problem)


def _values(row: Any) -> Sequence[Any]:
    return list(row.values()) if isinstance(row, Mapping) else row or ()
