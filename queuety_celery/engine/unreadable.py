"""Runs that nobody can read, because their row is damaged or their encryption key is lost."""

from sqlalchemy import Connection

from ..store.queries import runs, workers
from ..values.formats import Damaged, MissingKey, Unreadable
from .view import Context, View


def is_lost(db: Connection, context: Context, error: Exception) -> bool:
    """Whether no process gets past this error. One without any keys cannot tell while no worker runs."""
    if not isinstance(error, MissingKey):
        return isinstance(error, Damaged)
    alive = workers.alive(db)
    can_tell = bool(alive or context.database.keys)
    return can_tell and not any(error.key_name in (worker.key_names or ()) for worker in alive)


def why(db: Connection, context: Context, run_id: int) -> Exception | None:
    """None if some process can read the run, or if it is gone."""
    try:
        if found := runs.read(db, run_id):
            View(context, *found, lambda work: work(db))
    except (Damaged, Unreadable) as error:
        return error if is_lost(db, context, error) else None
    return None
