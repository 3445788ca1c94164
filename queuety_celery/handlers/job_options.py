"""Options that are chosen for each job, as Celery chooses them for each message. Tasks have them."""

from typing import NamedTuple

from msgspec import Struct

from ..values.state import State

NO_PRIORITY = "none"
"""For a message that goes out without one, as a task's does by default."""


class JobOptions(Struct, frozen=True, omit_defaults=True):
    """They outrank the handler's and the workflow's."""

    name: str
    """In Flower."""
    queue: str | None = None
    priority: str | None = None
    """The broker's own number, or ``NO_PRIORITY``."""
    due_at: int = 0
    expires_at: int | None = None
    time_limit: float | None = None
    soft_time_limit: float | None = None
    has_no_route: bool = False
    """Choosing them raised an error, which is left for the attempt to meet."""


class NewJob(NamedTuple):
    """What the options are chosen from."""

    step: str
    state: State
    """As the handler will get it, with a branch's item under ``"item"``."""
    is_compensation: bool
    now: int
