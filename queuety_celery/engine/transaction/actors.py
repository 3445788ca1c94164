"""Who is acting on runs, for their timelines."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

current: ContextVar[str | None] = ContextVar("queuety_actor", default=None)


@contextmanager
def acting_as(actor: str) -> Iterator[None]:
    token = current.set(actor[:200])
    try:
        yield
    finally:
        current.reset(token)
