"""Writing a run's events. A step's event holds what it changed, never the whole state."""

from dataclasses import dataclass
from typing import Any

from sqlalchemy import Connection, bindparam

from ..db.prepared import Prepared
from ..tables.schema import events

VISIT = "activation"
"""The key under which the event that ends a visit has the visit's number."""

INSERT = Prepared(events.insert())
_REWRITE = Prepared(
    events.update().where(events.c.run_id == bindparam("of_run"), events.c.number == bindparam("at"))
)


@dataclass(frozen=True)
class Event:
    number: int
    kind: str
    created_at: int
    details: dict[str, Any]


def rewrite(db: Connection, run_id: int, event: Event) -> None:
    _REWRITE.write(db, {"of_run": run_id, "at": event.number, "details": event.details})
