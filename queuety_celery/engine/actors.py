"""Who is acting on runs, for their timelines."""

import getpass
import os
import socket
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


def of_this_process() -> str:
    try:
        user = os.environ.get("SUDO_USER") or getpass.getuser()
    except (KeyError, OSError):  # a container's user often has no name
        user = "unknown"
    return os.environ.get("QUEUETY_ACTOR") or f"{user}@{socket.gethostname()}"
