"""The held signals that no run got."""

from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from functools import partial

from ..engine.core import Engine
from ..store.queries import held_signals
from ..values.clock import to_datetime
from ..values.formats import Damaged, Unreadable
from . import previews


@dataclass(frozen=True)
class ExpiredSignal:
    number: int
    workflow: str
    name: str | None
    """None if it cannot be read here."""
    signal_id: str | None
    data: str | None
    held_at: datetime


def page(engine: Engine, most: int, before: int | None) -> list[ExpiredSignal]:
    """The newest first."""
    found, redactor = [], engine.context.settings.redactor
    for row in engine.database.run(lambda db: held_signals.expired(db, 0, before, most)):
        shown = None
        with suppress(Damaged, Unreadable):
            data = engine.database.run(partial(held_signals.data_of, held_id=row.id))
            shown = data and previews.brief(redactor.encoded(data, row.name))
        found.append(
            ExpiredSignal(row.id, row.workflow, row.name, row.signal_id, shown, to_datetime(row.held_at))
        )
    return found
